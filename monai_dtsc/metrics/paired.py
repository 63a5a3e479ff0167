"""Paired comparisons of two methods' scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

ALPHA = 0.05


class Paired(NamedTuple):
    difference: float
    low: float  # of its 95% interval
    high: float
    p: float


def paired_test(differences: Sequence[float], overlap: float = 0.0) -> Paired:
    """A two-sided paired t-test. With fewer than two pairs, all but the mean is NaN.

    `overlap` is the scored cases over the training cases, for folds that share training data (Nadeau and Bengio).
    """
    count, mean = len(differences), float(np.mean(differences)) if len(differences) else math.nan
    if count < 2:
        return Paired(mean, math.nan, math.nan, math.nan)
    error = math.sqrt(np.var(differences, ddof=1) * (1 / count + overlap))
    if error < 1e-12:  # equal differences, as on a tiny set, say nothing of their spread
        return Paired(mean, math.nan, math.nan, 1.0 if mean == 0 else math.nan)
    reach = float(stats.t.ppf(1 - ALPHA / 2, count - 1)) * error
    return Paired(mean, mean - reach, mean + reach, float(2 * stats.t.sf(abs(mean) / error, count - 1)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them stays at the level. NaN stays NaN."""
    values = np.array(p_values, float)
    order = np.argsort(values)[: (~np.isnan(values)).sum()]
    values[order] = np.minimum(1, np.maximum.accumulate(values[order] * np.arange(len(order), 0, -1)))
    return values.tolist()


def verdict(difference: float, adjusted_p: float) -> str:
    return ("helped" if difference > 0 else "hurt") if adjusted_p < ALPHA else "cannot be told apart"
