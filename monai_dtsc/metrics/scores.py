"""Scores of predictions, with intervals from resampling patients.

`marks` is (cases, classes): 1 present, 0 absent, -1 not known. Each score is computed for many weightings of the cases
at once, (resamples, cases); the score itself is the weighting of all ones.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

RESAMPLES, BINS = 1000, 10
_MEANS = ("auc", "auprc", "precision", "recall", "f1", "specificity")


def decide(probabilities: np.ndarray, thresholds: Sequence[float] | None) -> np.ndarray:
    """(cases, classes) of bool: the likeliest class or, with thresholds, every finding that reaches its own."""
    if thresholds is not None:
        return probabilities >= np.asarray(thresholds)
    return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])


def _ranking(scores: np.ndarray, marks: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """AUC and average precision of one class."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # tied scores are one threshold
    weights = weights[:, order]
    hits, alarms = (np.cumsum(weights * (marks[order] == mark), axis=1)[:, ends] for mark in (1, 0))
    gained = np.diff(hits, axis=1, prepend=0)
    auc = (np.diff(alarms, axis=1, prepend=0) * (hits - gained / 2)).sum(axis=1) / (hits[:, -1] * alarms[:, -1])
    precision = (gained * hits / np.maximum(hits + alarms, 1)).sum(axis=1) / hits[:, -1]
    return auc, np.where(np.isnan(auc), np.nan, precision)


def _calibration_error(confidence: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> np.ndarray:
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)[:, None] == np.arange(BINS)
    return np.abs(weights @ (bins * (correct - confidence)[:, None])).sum(axis=1) / weights.sum(axis=1)


def _weighted(
    probabilities: np.ndarray, said: np.ndarray, marks: np.ndarray, exclusive: bool, weights: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The overall scores, (resamples,), and each class's, (resamples, classes). NaN is undefined."""
    tp, fn, fp, tn = (weights @ ((marks == mark) & (said == yes)) for mark in (1, 0) for yes in (True, False))
    present = np.where(tp + fn > 0, 1, np.nan)
    rankings = np.array([_ranking(*pair, weights) for pair in zip(probabilities.T, marks.T, strict=True)])
    each = {
        "auc": rankings[:, 0].T,
        "auprc": rankings[:, 1].T,
        "precision": present * tp / np.maximum(tp + fp, 1),
        "recall": tp / (tp + fn),
        "f1": present * 2 * tp / (2 * tp + fp + fn),
        "specificity": present * tn / (tn + fp),
    }
    overall = {name: np.nanmean(each[name], axis=1) for name in _MEANS}
    each["sensitivity"], overall["sensitivity"] = each["recall"], overall["recall"]
    if exclusive:
        accuracy, balanced = tp.sum(axis=1) / weights.sum(axis=1), overall["recall"]
        error = _calibration_error(probabilities.max(axis=1), marks[decide(probabilities, None)], weights)
    else:
        accuracy = (tp + tn).sum(axis=1) / (tp + tn + fp + fn).sum(axis=1)
        balanced = np.nanmean((each["recall"] + each["specificity"]) / 2, axis=1)
        columns = zip(probabilities.T, marks.T, strict=True)
        error = np.nanmean([_calibration_error(p, mark, weights * (mark >= 0)) for p, mark in columns], axis=0)
    return {"accuracy": accuracy, "balanced_accuracy": balanced, **overall, "calibration_error": error}, each


def mean_auc(probabilities: np.ndarray, marks: np.ndarray) -> float:
    """Over the classes for which it is defined; NaN if there are none."""
    with warnings.catch_warnings(action="ignore"):
        ones = np.ones((1, len(marks)))
        return float(np.nanmean([_ranking(*pair, ones)[0] for pair in zip(probabilities.T, marks.T, strict=True)]))


def _number(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _interval(draws: np.ndarray) -> list[float] | None:
    return None if np.isnan(draws).all() else np.nanpercentile(draws, [2.5, 97.5]).tolist()


def score(
    probabilities: np.ndarray,
    decisions: np.ndarray,
    marks: np.ndarray,
    patients: np.ndarray,
    classes: Sequence[str],
    exclusive: bool,
    resamples: int = RESAMPLES,
) -> dict[str, Any]:
    """Means are over the classes that occur in `marks`; the rest are listed as `undefined`."""
    codes, names = pd.factorize(patients, sort=True)
    random, count = np.random.default_rng(0), len(names)
    with warnings.catch_warnings(action="ignore"):
        overall, each = _weighted(probabilities, decisions, marks, exclusive, np.ones((1, len(marks))))
        drawn = [
            _weighted(
                probabilities,
                decisions,
                marks,
                exclusive,
                random.multinomial(count, [1 / count] * count, 50)[:, codes] * 1.0,
            )
            for _ in range(resamples // 50 * (count > 1))
        ]
    draws = [
        {name: np.concatenate([part[k][name] for part in drawn]) for name in drawn[0][k]} if drawn else {}
        for k in (0, 1)
    ]
    result: dict[str, Any] = {name: _number(value[0]) for name, value in overall.items()}
    result |= {"cases": len(marks), "patients": count}
    result["intervals"] = {name: _interval(values) for name, values in draws[0].items()}
    result["undefined"] = [name for name, auc in zip(classes, each["auc"][0], strict=True) if np.isnan(auc)]
    result["per_class"] = {
        name: {
            **{metric: _number(values[0, k]) for metric, values in each.items()},
            "cases": int((marks[:, k] == 1).sum()),
            "intervals": {metric: _interval(values[:, k]) for metric, values in draws[1].items()},
        }
        for k, name in enumerate(classes)
    }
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
