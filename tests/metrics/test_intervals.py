import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

from monai_dtsc.metrics import score
from tests.making import decide

SCORES = ("auc", "auprc", "accuracy", "balanced_accuracy", "precision", "recall", "f1", "specificity")


def scored(random, counts, separation, shots=1, findings=False, resamples=300):
    """Score a model on `counts` patients of each class, whose `shots` cases are much alike."""
    marks = np.eye(len(counts), dtype=int).repeat(counts, axis=0)
    logits = (separation * marks + random.normal(size=marks.shape)).repeat(shots, axis=0)
    logits = separation * (logits + 0.3 * random.normal(size=logits.shape))
    probabilities = special.expit(logits - separation**2 / 2) if findings else special.softmax(logits, axis=1)
    decisions = decide(probabilities, [0.5] * len(counts) if findings else None)
    patients, classes = np.arange(len(marks)).repeat(shots), "abc"[: len(counts)]
    return score(probabilities, decisions, marks.repeat(shots, axis=0), patients, classes, not findings, resamples)


def test_twelve_right_answers_give_clopper_and_pearsons_interval():
    result = scored(np.random.default_rng(0), [6, 6], 20, resamples=20_000)
    assert result["accuracy"] == result["auc"] == 1
    assert result["intervals"]["accuracy"] == approx([0.025 ** (1 / 12), 1], abs=0.01)
    assert result["per_class"]["a"]["intervals"]["sensitivity"] == approx([0.025 ** (1 / 6), 1], abs=0.01)
    assert all(result["intervals"][name][0] < 0.85 for name in SCORES)
    assert result["intervals"]["auc"] == approx(result["per_class"]["a"]["intervals"]["auc"])


def test_many_patients_give_the_usual_interval_of_auc():
    result = scored(np.random.default_rng(0), [500, 500], 1, resamples=1000)
    auc = result["auc"]
    error = np.sqrt((auc / (2 - auc) + 2 * auc**2 / (1 + auc) - 2 * auc**2) / 500)  # Hanley and McNeil
    assert np.ptp(result["intervals"]["auc"]) == approx(2 * stats.norm.ppf(0.975) * error, rel=0.1)


def test_the_decisions_are_scored_as_they_are_given():
    probabilities, marks = np.array([[0.9, 0.1], [0.7, 0.3], [0.6, 0.4]]), np.eye(2, dtype=int)[[0, 0, 1]]
    result = score(probabilities, marks == 1, marks, np.arange(3), "ab", exclusive=True)
    assert result["accuracy"] == 1 and result["confusion"] == [[2, 0], [0, 1]]
    assert result["calibration_error"] == approx((0.1 + 0.3 + 0.6) / 3)


@pytest.mark.parametrize(
    ("counts", "separation", "options", "widest"),
    [
        ([6, 6], 2.3, {}, 0.4),
        ([50, 50], 1, {}, 0.2),
        ([50, 50], 2.6, {}, 0.07),
        ([20, 20, 2], 1.5, {}, 0.3),
        ([6, 6], 1.3, {"shots": 5}, 0.5),
        ([20, 8, 3], 2.5, {"findings": True}, 0.25),
    ],
)
def test_intervals_hold_the_true_scores(counts, separation, options, widest):
    random = np.random.default_rng(0)
    truth = scored(random, np.array(counts) * (30_000 // sum(counts)), separation, **options, resamples=2)
    samples = [scored(random, counts, separation, **options)["intervals"] for _ in range(120)]
    for name in (*SCORES, "calibration_error"):
        assert np.mean([sample[name][0] <= truth[name] <= sample[name][1] for sample in samples]) >= 0.9, name
    assert np.mean([np.ptp(sample["auc"]) for sample in samples]) < widest
