"""Scores of predictions, with 95% intervals by patient.

`marks` is (cases, classes): 1 present, 0 absent, -1 not known.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from monai_dtsc.metrics.intervals import accuracy_interval, calibration_interval, class_draws, mean_interval
from monai_dtsc.metrics.weighted import calibration_gaps, decision_scores, ranking_scores

RESAMPLES = 1000
_PER_CLASS = ("auc", "auprc", "precision", "recall", "f1", "specificity", "sensitivity")

Estimate = tuple[float, np.ndarray] | None  # a score and its interval; None if it is undefined


def mean_auc(probabilities: np.ndarray, marks: np.ndarray) -> float:
    """Return the mean AUC of the classes for which it is defined, or NaN if there are none."""
    with warnings.catch_warnings(action="ignore"):
        ones, columns = np.ones((1, len(marks))), zip(probabilities.T, marks.T, strict=True)
        return float(np.nanmean([ranking_scores(*column, ones)["auc"] for column in columns]))


def _mean(values: np.ndarray, draws: np.ndarray) -> Estimate:
    """Average a score over the classes for which it is defined."""
    defined = ~np.isnan(values)
    if not defined.any():
        return None
    return values[defined].mean(), mean_interval(values[defined], draws[defined])


def _by_class(
    probabilities: np.ndarray,
    decisions: np.ndarray,
    marks: np.ndarray,
    patients: np.ndarray,
    exclusive: bool,
    resamples: int,
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each score's values, (classes,), and its draws, (classes, 2, resamples)."""
    ones, values, draws = np.ones((1, len(marks))), [], []
    occurring = np.flatnonzero((marks == 1).any(axis=0)).tolist()
    for k in range(marks.shape[1]):
        values.append(
            ranking_scores(probabilities[:, k], marks[:, k], ones) | decision_scores(decisions[:, k], marks[:, k], ones)
        )
        # Of two classes, the imagined patient who lacks one is the imagined patient who has the other.
        other = sum(occurring) - k if exclusive and len(occurring) == 2 and k in occurring else marks.shape[1] + k
        draws.append(class_draws(probabilities[:, k], decisions[:, k], marks[:, k], patients, resamples, (k, other)))
    return {
        name: (np.concatenate([each[name] for each in values]), np.stack([each[name] for each in draws]))
        for name in values[0]
    }


def _accuracy(
    decisions: np.ndarray, marks: np.ndarray, patients: np.ndarray, exclusive: bool, resamples: int
) -> Estimate:
    judged = marks == 1 if exclusive else marks >= 0
    right = judged & (decisions == marks)
    return right.sum() / judged.sum(), accuracy_interval(right.sum(axis=1), judged.sum(axis=1), patients, resamples)


def _calibration_error(
    probabilities: np.ndarray, marks: np.ndarray, patients: np.ndarray, exclusive: bool, resamples: int
) -> Estimate:
    """Measure it for each case's likeliest class, or else for each finding."""
    if exclusive:
        likeliest = (np.arange(len(marks)), probabilities.argmax(axis=1))
        confidence, marks = probabilities[likeliest][:, None], marks[likeliest][:, None]
    else:
        known = (marks >= 0).any(axis=0)
        confidence, marks = probabilities[:, known], marks[:, known]
    ones = np.ones((1, len(marks)))
    errors = [np.abs(calibration_gaps(*column, ones)).sum() for column in zip(confidence.T, marks.T, strict=True)]
    return float(np.mean(errors)), calibration_interval(confidence, marks, patients, resamples)


def _written(estimates: dict[str, Estimate], **counts: int) -> dict[str, Any]:
    """Lay out scores as metrics.json holds them. An interval lies within 0 and 1, and holds its score."""
    values: dict[str, float | None] = dict.fromkeys(estimates)
    intervals: dict[str, list[float] | None] = dict.fromkeys(estimates)
    for name, estimate in estimates.items():
        if estimate is not None and not np.isnan(estimate[0]):
            value, (low, high) = estimate
            values[name] = float(value)
            intervals[name] = [float(np.clip(low, 0, value)), float(np.clip(high, value, 1))]
    return {**values, **counts, "intervals": intervals}


def score(
    probabilities: np.ndarray,
    decisions: np.ndarray,
    marks: np.ndarray,
    patients: np.ndarray,
    classes: Sequence[str],
    exclusive: bool,
    resamples: int = RESAMPLES,
) -> dict[str, Any]:
    """Score predictions, overall and for each class.

    Means are over the classes that occur in `marks`, and the others are listed as `undefined`.

    Args:
        probabilities: (cases, classes).
        decisions: (cases, classes) of bool, which says what was predicted.
        marks: the truth.
        patients: any value that the cases of one patient share.
        classes: the names of the columns.
        exclusive: whether each case has exactly one class, and not any number of findings.
        resamples: how many draws an interval rests on.
    """
    patients, names = pd.factorize(patients, sort=True)
    decisions = decisions.astype(bool)
    with warnings.catch_warnings(action="ignore"):  # 0 / 0 marks a score as undefined
        each = _by_class(probabilities, decisions, marks, patients, exclusive, resamples)
        overall = {
            "accuracy": _accuracy(decisions, marks, patients, exclusive, resamples),
            "balanced_accuracy": _mean(*each["recall" if exclusive else "balanced_accuracy"]),
            **{name: _mean(*each[name]) for name in _PER_CLASS},
            "calibration_error": _calibration_error(probabilities, marks, patients, exclusive, resamples),
        }
        per_class = {
            label: _written(
                {name: _mean(*(part[[k]] for part in each[name])) for name in _PER_CLASS},
                cases=int((marks[:, k] == 1).sum()),
            )
            for k, label in enumerate(classes)
        }
    result = _written(overall, cases=len(marks), patients=len(names))
    result["undefined"] = [label for label, row in per_class.items() if row["auc"] is None]
    result["per_class"] = per_class
    if exclusive:
        result["confusion"] = ((marks == 1).T.astype(int) @ decisions).tolist()
    return result


def by_patient(
    probabilities: np.ndarray, marks: np.ndarray, patients: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Average each patient's cases. A patient whose cases have different labels counts once for each label."""
    units = pd.DataFrame(marks).assign(patient=patients)
    unit = units.groupby(list(units.columns), sort=False).ngroup().to_numpy()
    first = np.unique(unit, return_index=True)[1]
    return pd.DataFrame(probabilities).groupby(unit).mean().to_numpy(), marks[first], patients[first]
