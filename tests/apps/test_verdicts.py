import json

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from monai_dtsc.apps.study.plan import Arm, Study, arms_of, runs_of
from monai_dtsc.apps.study.summary import collapsed, compare_scores, summarize
from monai_dtsc.metrics import score
from monai_dtsc.metrics.paired import cross_validated_test, paired_test
from monai_dtsc.storage import FORMAT
from tests.making import table

METHOD = Arm("dtsc", 0.1)


def share_of_verdicts(seeds, folds, by_fold, by_seed, effect=0.0, studies=400):
    """Simulate gains with noise of each run, of each fold, and of each seed. Folds correlate, as they share data."""
    random, verdicts, count = np.random.default_rng(0), [], folds or 1
    overlap = 1 / (folds - 1) if folds else 0
    for _ in range(studies):
        gains = effect + random.normal(size=(seeds, count)) + by_seed * random.normal(size=(seeds, 1))
        gains += by_fold * (random.normal(size=count) + np.sqrt(overlap) * random.normal())
        own = {(seed, fold if folds else None): gain for (seed, fold), gain in np.ndenumerate(gains)}
        results = compare_scores({METHOD.baseline(): dict.fromkeys(own, 0.0), METHOD: own}, overlap)
        verdicts.append(results[METHOD]["verdict"] in ("helped", "hurt"))
    return np.mean(verdicts)


@pytest.mark.parametrize(
    ("seeds", "folds", "by_fold", "by_seed"),
    [(3, None, 0, 0), (3, 5, 3, 0), (10, 3, 3, 0), (3, 5, 0.5, 2), (1, 5, 3, 0)],
)
def test_no_true_effect_seldom_gets_a_verdict(seeds, folds, by_fold, by_seed):
    assert share_of_verdicts(seeds, folds, by_fold, by_seed) <= 0.075  # 5%, and two standard errors of the simulation


def test_a_true_effect_gets_its_verdict():
    assert share_of_verdicts(3, 5, 1, 0, effect=3, studies=50) > 0.7


def test_repeating_the_folds_adds_no_certainty():
    repeated = {(seed, fold): gain for seed in range(10) for fold, gain in enumerate([1, 2, 3])}
    assert cross_validated_test(repeated, 0.5) == approx(paired_test([1, 2, 3], 0.5))
    # The folds' means are 2, 3 and 4, and the seeds' are 2 and 4.
    shifted = {(seed, fold): 1 + fold + 2 * seed for seed in range(2) for fold in range(3)}
    assert cross_validated_test(shifted, 0.5).p == approx(2 * stats.t.sf(3 / np.sqrt(1 / 3 + 0.5 + 1), 2))


def scores_of(said, exclusive=True):
    marks, decisions = np.eye(2, dtype=int)[[0, 0, 1, 1]], np.array(said, bool)
    return score(0.1 + 0.8 * decisions, decisions, marks, np.arange(4), "ab", exclusive, resamples=10)


ONE_CLASS, RIGHT = [[1, 0]] * 4, [[1, 0], [1, 0], [0, 1], [0, 1]]


def test_one_answer_for_every_case_is_a_collapse():
    assert collapsed(scores_of(ONE_CLASS)) and collapsed(scores_of([[0, 0]] * 4, exclusive=False))
    assert not collapsed(scores_of(RIGHT)) and not collapsed(scores_of(RIGHT[::-1])) and not collapsed({})


def summary(folder, unlabeled=10, **keys):
    """Summarise a study whose first baseline run collapsed."""
    study = Study(**keys)
    runs = runs_of(arms_of(study), study.seeds, None)
    for run in runs:
        metrics = {
            "format": FORMAT,
            "method": run.keys["method"],
            "val": scores_of(ONE_CLASS if run is runs[0] else RIGHT),
            "counts": {"labeled_train": 4, "labeled_val": 4, "unlabeled_train": unlabeled},
            "warnings": [],
        } | dict.fromkeys(["training_seconds", "peak_memory_mb", "demonstration", "leaky"], 0)
        (folder / "runs" / run.name).mkdir(parents=True)
        (folder / "runs" / run.name / "metrics.json").write_text(json.dumps(metrics))
    return summarize(study, runs, folder, "val", 0)[0]


@pytest.mark.parametrize("keys", [{"methods": ["supervised"]}, {"seeds": [0]}, {"unlabeled": 0}])
def test_there_is_no_verdict_without_a_comparison(keys, tmp_path):
    assert summary(tmp_path, **keys).startswith("There is no verdict")


def test_collapsed_runs_are_counted_and_named(tmp_path):
    text = summary(tmp_path)
    assert "cannot be told apart" in text and "3 (1 collapsed)" in text and "same answer: supervised-1-" in text
    assert list(table(tmp_path / "results.csv")["collapsed"]) == [1, 0]
