import numpy as np
import pytest
import torch
from pytest import approx
from scipy import special, stats
from sklearn import metrics as reference

from monai_dtsc.apps.study.plan import Arm
from monai_dtsc.apps.study.summary import compare_scores, first_line
from monai_dtsc.metrics import by_patient, scores
from monai_dtsc.metrics.novelty import Novelty
from monai_dtsc.metrics.paired import holm, paired_test
from tests.making import decide


def score(probabilities, marks, patients, classes, thresholds=None):
    return scores.score(probabilities, decide(probabilities, thresholds), marks, patients, classes, thresholds is None)


def simulated(count, seed=0):
    """Probabilities that are true: the labels are drawn from them."""
    random = np.random.default_rng(seed)
    probabilities = special.softmax(1.5 * random.normal(size=(count, 3)), axis=1)
    return probabilities, random.multinomial(1, probabilities)


def test_scores_agree_with_scikit_learn_even_with_ties():
    probabilities, marks = simulated(200)
    probabilities = probabilities.round(1)
    result, truth, said = score(probabilities, marks, np.arange(200), "abc"), marks.argmax(1), probabilities.argmax(1)
    precision, recall, f1, _ = reference.precision_recall_fscore_support(truth, said, average="macro")
    expected = {"precision": precision, "recall": recall, "f1": f1, "accuracy": reference.accuracy_score(truth, said)}
    expected |= {
        "auc": reference.roc_auc_score(marks, probabilities),
        "auprc": reference.average_precision_score(marks, probabilities),
    }
    expected["balanced_accuracy"] = reference.balanced_accuracy_score(truth, said)
    assert {name: result[name] for name in expected} == approx(expected)
    assert result["confusion"] == reference.confusion_matrix(truth, said).tolist()
    assert result["per_class"]["a"]["specificity"] == approx(reference.recall_score(truth != 0, said != 0))


def test_calibration_error_by_hand():
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]])
    assert score(probabilities, np.eye(2)[[0, 1, 1, 1]], np.arange(4), "ab")["calibration_error"] == approx(
        (0.45 + 0.35) / 2
    )


def test_findings_are_scored_only_where_known():
    probabilities, marks = (
        np.array([[0.9, 0.1], [0.4, 0.8], [0.6, 0.3], [0.99, 0.5]]),
        np.array([[1, 0], [1, 1], [0, -1], [-1, 1]]),
    )
    result = score(probabilities, marks, np.arange(4), "ab", [0.5, 0.6])
    assert (result["auc"], result["accuracy"], result["sensitivity"], result["specificity"]) == approx(
        (0.75, 0.5, 0.5, 0.5)
    )


def test_an_absent_class_is_undefined_and_left_out_of_the_mean():
    probabilities, marks = simulated(100)
    kept = marks[:, 2] == 0
    result = score(probabilities[kept], marks[kept], np.arange(kept.sum()), "abc")
    assert result["undefined"] == ["c"] and result["per_class"]["c"]["auc"] is None
    assert result["auc"] == approx(reference.roc_auc_score(marks[kept, :2], probabilities[kept, :2]))


def test_intervals_resample_patients_and_not_cases():
    probabilities, marks = simulated(300)
    once = score(probabilities, marks, np.arange(300), "abc")
    repeated = score(*(np.repeat(rows, 4, axis=0) for rows in (probabilities, marks, np.arange(300))), "abc")
    assert repeated["intervals"]["auc"] == approx(once["intervals"]["auc"])
    assert np.ptp(once["intervals"]["accuracy"]) == approx(
        2 * 1.96 * np.sqrt(once["accuracy"] * (1 - once["accuracy"]) / 300), rel=0.1
    )


def test_scoring_by_patient_averages_their_cases():
    probabilities, marks, patients = by_patient(
        np.array([[0.9, 0.1], [0.2, 0.8], [0.5, 0.5]]), np.eye(2)[[0, 1, 0]], np.array([7, 3, 7])
    )
    assert (
        probabilities.tolist() == [approx([0.7, 0.3]), [0.2, 0.8]]
        and marks.argmax(1).tolist() == [0, 1]
        and list(patients) == [7, 3]
    )


@pytest.mark.parametrize("held_out", [True, False])
def test_novelty_flags_other_features_and_few_of_its_own(held_out):
    torch.manual_seed(0)
    mixing = torch.randn(4, 32)
    own = torch.randn(1200, 4) @ mixing + 3 + 0.1 * torch.randn(1200, 32)
    novelty = Novelty.fit(own[:400], np.arange(400), own[400:800] if held_out else None)
    assert (novelty.distance(own[800:]) > novelty.limit).float().mean() < 0.06
    assert (novelty.distance(own[800:] + torch.randn(400, 32)) > novelty.limit).all()


def test_paired_statistics_agree_with_scipy():
    first, second = np.random.default_rng(0).normal(size=(2, 6))
    expected = stats.ttest_rel(first, second)
    assert paired_test(first - second) == approx(
        (np.mean(first - second), *expected.confidence_interval(), expected.pvalue)
    )
    assert paired_test([1, 2, 3], overlap=0.5).p == approx(2 * stats.t.sf(2 / np.sqrt(1 / 3 + 0.5), 2))
    assert holm([0.01, 0.04, np.nan, 0.03]) == approx([0.03, 0.06, np.nan, 0.06], nan_ok=True)


@pytest.mark.parametrize(("pairs", "shared"), [(3, 0), (5, 0.2)])
def test_no_true_difference_is_seldom_called_help(pairs, shared):
    random, helped = np.random.default_rng(0), 0
    for _ in range(600):
        draws = {
            name: np.sqrt(shared) * random.normal() + np.sqrt(1 - shared) * random.normal(size=pairs)
            for name in ("supervised", *"abc")
        }
        results = compare_scores(
            {Arm(name, 0.1): dict(enumerate(row)) for name, row in draws.items()}, shared / (1 - shared)
        )
        helped += "helped" in first_line(results, "auc", "validation data")
    assert helped / 600 <= 0.05


def test_the_first_line_names_what_helped_and_what_hurt():
    rows = {
        "supervised": [0.70, 0.80, 0.75],
        "a": [0.75, 0.851, 0.799],
        "b": [0.60, 0.701, 0.649],
        "c": [0.8, 0.7, 0.76],
    }
    line = first_line(
        compare_scores({Arm(name, 0.1): dict(enumerate(row)) for name, row in rows.items()}, 0),
        "auc",
        "validation data",
    )
    assert line.startswith(
        "The unlabelled data helped with a at 10% of the labels (+5.0 points), and hurt with b at 10%"
    )
