"""Scores under many weightings of the cases at once.

`weights` is (weightings, cases), and each score is (weightings,), with NaN where it is undefined. The plain score is
that of the weighting of all ones. A mark is 1 for present, 0 for absent and -1 for not known.
"""

import numpy as np

BINS = 10
_TINY = 1e-300


def _running_totals(weights: np.ndarray) -> np.ndarray:
    """Return the sums of each row's first 0, 1, 2, ... weights."""
    totals = np.zeros((len(weights), weights.shape[1] + 1))
    np.cumsum(weights, axis=1, out=totals[:, 1:])
    return totals


def ranking_scores(probabilities: np.ndarray, marks: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return the AUC and the average precision of one class."""
    places = -probabilities  # so that the likeliest case comes first
    order = np.argsort(places)
    present, absent = (order[marks[order] == mark] for mark in (1, 0))
    own = weights.take(present, axis=1)
    hits, alarms = _running_totals(own), _running_totals(weights.take(absent, axis=1))

    def ahead(totals: np.ndarray, cases: np.ndarray, ties: bool) -> np.ndarray:
        """The weight of `cases` that rank above each case with the class."""
        return totals.take(np.searchsorted(places[cases], places[present], "right" if ties else "left"), axis=1)

    found, false = ahead(hits, present, ties=True), ahead(alarms, absent, ties=True)
    outranked = np.einsum("wc,wc->w", own, false + ahead(alarms, absent, ties=False)) / 2
    auc = (1 - outranked / (hits[:, -1] * alarms[:, -1])).clip(0, 1)
    precision = np.einsum("wc,wc->w", own, found / np.maximum(found + false, _TINY)) / hits[:, -1]
    return {"auc": auc, "auprc": np.where(np.isnan(auc), np.nan, precision)}


def decision_scores(decisions: np.ndarray, marks: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return the scores of the decisions about one class. All are undefined if no case has the class."""
    outcomes = np.array([(marks == mark) & (decisions == said) for mark in (1, 0) for said in (True, False)], float)
    tp, fn, fp, tn = outcomes @ weights.T
    recall, specificity = tp / (tp + fn), tn / (tn + fp)
    scores = {
        "precision": tp / np.maximum(tp + fp, _TINY),
        "recall": recall,
        "f1": 2 * tp / (2 * tp + fp + fn),
        "specificity": specificity,
        "sensitivity": recall,
        "balanced_accuracy": (recall + specificity) / 2,
    }
    return {name: np.where(tp + fn > 0, values, np.nan) for name, values in scores.items()}


def calibration_gaps(confidence: np.ndarray, marks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return by how much each bin's outcomes exceed its confidence, as a share of all cases: (weightings, BINS).

    The sum of their absolute values is the calibration error.
    """
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)[:, None] == np.arange(BINS)
    known = marks >= 0
    return weights @ (bins * (known * (marks - confidence))[:, None]) / (weights @ known)[:, None]
