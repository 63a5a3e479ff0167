"""On simulated logits, whose true probabilities are known."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

from monai_dtsc.errors import InputError
from monai_dtsc.metrics.calibration import ScoreSample, patients_needed
from monai_dtsc.model.calibration import Calibration, HeldOut, fit_calibration, fit_scaling
from monai_dtsc.model.decisions import Decider
from monai_dtsc.model.prevalence import estimate_prevalence, given_prevalence
from monai_dtsc.model.scoring import headline, score_cases
from monai_dtsc.model.settings import ScoreSettings
from monai_dtsc.tasks import MultiClass, MultiLabel

SHARES, NAMES, TASK = np.array([0.8, 0.15, 0.05]), ["common", "rare", "rarest"], MultiClass()


def simulated(count, seed, shares=SHARES):
    """From a network that saw even classes, and is three times too confident."""
    random = np.random.default_rng(seed)
    marks = np.eye(len(shares), dtype=int)[random.choice(len(shares), count, p=shares)]
    evidence = 1.5 * (1.5 * marks + random.normal(size=marks.shape))  # the log-likelihood of each class
    return HeldOut(torch.tensor(3 * evidence), marks, np.arange(count))


def decider_for(held_out, task=TASK, **keys):
    prevalence = task.prevalence(held_out.marks)
    scaling = fit_scaling(task, held_out, prevalence, task.drawn_shares(prevalence, 1))
    calibration = fit_calibration(task, held_out, scaling, prevalence, prevalence, 0.9)
    return Decider(task, NAMES[: len(prevalence)], calibration).with_keys(ScoreSettings.of(keys))


def probabilities_of(decider, cases):
    return decider.task.probabilities(decider.calibration.apply(cases.logits)).numpy()


def test_temperature_is_recovered_and_probabilities_are_at_the_datas_prevalence():
    decider = decider_for(simulated(4000, 0))
    assert decider.calibration.temperature == approx([3] * 3, rel=0.08)
    assert probabilities_of(decider, simulated(20000, 1)).mean(axis=0) == approx(SHARES, rel=0.12)


def test_balancing_is_undone_even_with_no_case_to_calibrate_on():
    none = HeldOut(torch.zeros(0, 2), np.zeros((0, 2), int), np.zeros(0))
    scaling = fit_scaling(TASK, none, np.array([0.9, 0.1]), TASK.drawn_shares(np.array([0.9, 0.1]), 0.5))
    learned = torch.tensor([[0.75, 0.25]]).log()  # 3 : 1 is the square root of 9 : 1
    assert TASK.probabilities(scaling(learned))[0].tolist() == approx([0.9, 0.1]) and not scaling.fitted


def test_each_class_is_covered_and_the_operating_point_is_reached_over_draws_of_few_labels():
    new, covered, found = simulated(4000, 0), [], []
    for seed in range(1, 41):
        decider = decider_for(simulated(200, seed), positive="Rare", sensitivity=0.9)
        probabilities = probabilities_of(decider, new)
        covered.append((decider.flags(probabilities).possible * new.marks).sum(axis=0) / new.marks.sum(axis=0))
        found.append(decider.decide(probabilities)[new.marks[:, 1] == 1, 1].mean())
    assert np.mean(covered, axis=0).min() > 0.89 and 0.89 < np.mean(found) < 0.95


def test_a_specificity_is_reached():
    decider, new = decider_for(simulated(2000, 0), specificity={"rarest": 0.99}), simulated(20000, 1)
    assert decider.decide(probabilities_of(decider, new))[new.marks[:, 2] == 0, 2].mean() == approx(0.01, abs=0.005)


def test_cuts_by_hand():
    scores = np.arange(1.0, 20.0)
    assert ScoreSample.of(scores, np.arange(19)).conformal_cut(0.9) == 2  # the second of 19, since 2 / 20 may be missed
    assert ScoreSample.of(scores, np.arange(19) // 3).conformal_cut(0.9) == -math.inf  # they are only 7 patients
    assert [patients_needed(rate) for rate in (0.9, 0.95)] == [9, 19]
    # The mean is 2 and the deviation 1, and 95% of t with 2 degrees of freedom lies under 2.92.
    assert ScoreSample.of(scores[:3], np.arange(3)).cut(0.95) == approx(2 - 2.92 * math.sqrt(4 / 3), abs=1e-3)


def test_a_class_with_too_few_labels_is_never_ruled_out_and_says_how_many_it_needs():
    held_out = simulated(100, 0)
    decider = decider_for(held_out)
    assert decider.labels_needed()["rarest"] == 9 - held_out.marks[:, 2].sum() > 0
    probabilities = probabilities_of(decider, simulated(1000, 1))
    assert (
        decider.flags(probabilities).possible[:, 2].all() and 0.1 < decider.flags(probabilities).uncertain.mean() < 0.6
    )


def test_prevalence_moves_probabilities_by_bayes_rule():
    own = np.array([0.5, 0.5])
    site = given_prevalence(0.1, own, TASK, ["a", "b"], ["b"])
    assert TASK.moved(np.array([[0.2, 0.8]]), own, site)[0] == approx([18 / 26, 8 / 26])
    assert MultiLabel().moved(np.array([[0.8, 0.8]]), own, np.array([0.1, 0.5]))[0] == approx([8 / 26, 0.8])
    assert given_prevalence({"RARE": 0.32}, SHARES, TASK, NAMES, []) == approx([0.64, 0.32, 0.04])
    assert given_prevalence([2, 1, 1], SHARES, TASK, NAMES, []) == approx([0.5, 0.25, 0.25])


def test_another_sites_prevalence_is_estimated_from_its_cases():
    decider, other = decider_for(simulated(4000, 0)), np.array([0.3, 0.3, 0.4])
    probabilities = probabilities_of(decider, simulated(4000, 1, other))
    own = np.array(decider.calibration.prevalence)
    assert estimate_prevalence(probabilities, own, TASK, NAMES) == approx(other, abs=0.04)


def test_weak_findings_are_each_predicted_about_as_often_as_they_occur():
    def findings(count, seed):
        random = np.random.default_rng(seed)
        marks = (random.random((count, 3)) < [0.3, 0.11, 0.03]).astype(int)
        return HeldOut(torch.tensor(0.3 * marks + random.normal(size=marks.shape)), marks, np.arange(count))

    decider = decider_for(findings(1000, 0), MultiLabel())
    assert decider.decide(probabilities_of(decider, findings(10000, 1))).mean(axis=0) == approx(
        [0.3, 0.11, 0.03], rel=0.4
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"sensitivity": 0.9}, "--positive"),
        ({"positive": "rar"}, "'rare'"),
        ({"positive": "rare", "sensitivity": 95}, "sensitivity"),
        ({"positive": "rare", "sensitivity": 0.9, "specificity": 0.9}, "Give one"),
        ({"sensitivity": {"rare": 0.9, "rarest": 0.9}}, "only one"),
        ({"prevalence": 0.1}, "--positive"),
        ({"prevalence": [1, 2]}, "one for each"),
        ({"prevalence": {"rare": 5}}, "fractions"),
    ],
)
def test_keys_that_cannot_be_followed_are_refused(keys, words):
    with pytest.raises(InputError, match=words):
        decider_for(simulated(200, 0), **keys)


@pytest.mark.parametrize(("positive", "wanted"), [(["ill"], [2 / 3, 1]), ([], [None, None])])
def test_with_two_classes_the_headline_is_the_positive_classs_own(positive, wanted):
    cases = pd.DataFrame({"label": ["ill"] * 6 + ["well"] * 6, "group": range(12)})
    ill = np.array([0.9] * 4 + [0.1] * 8)
    decider = Decider(TASK, ["ill", "well"], Calibration.none(TASK, 2), positive)
    scores = score_cases(np.stack([ill, 1 - ill], axis=1), cases, decider, ScoreSettings())
    assert [scores["sensitivity"], scores["specificity"]] == approx(wanted)
    text = headline("Test", scores)
    assert "ill: sensitivity 0.667" in text and ("well: sensitivity 1.000" in text) == (not positive)
