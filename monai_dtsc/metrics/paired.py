"""Paired comparisons of two methods' scores."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

ALPHA = 0.05
NO_VERDICT = "no verdict"


class Paired(NamedTuple):
    difference: float
    low: float  # of its 95% interval
    high: float
    p: float


def _t_test(mean: float, variance: float, freedom: float) -> Paired:
    error = math.sqrt(variance)
    if error < 1e-12:  # equal differences, as on a tiny set, say nothing of their spread
        return Paired(mean, math.nan, math.nan, 1.0 if mean == 0 else math.nan)
    reach = float(stats.t.ppf(1 - ALPHA / 2, freedom)) * error
    return Paired(mean, mean - reach, mean + reach, float(2 * stats.t.sf(abs(mean) / error, freedom)))


def paired_test(differences: Sequence[float], overlap: float = 0.0) -> Paired:
    """Run a two-sided paired t-test. With fewer than two pairs, all but the mean is NaN.

    `overlap` is the scored cases over the training cases, for folds that share training data (Nadeau and Bengio).
    """
    count, mean = len(differences), float(np.mean(differences)) if len(differences) else math.nan
    if count < 2:
        return Paired(mean, math.nan, math.nan, math.nan)
    return _t_test(mean, float(np.var(differences, ddof=1)) * (1 / count + overlap), count - 1)


def cross_validated_test(differences: Mapping[tuple[int, int], float], overlap: float) -> Paired:
    """Run a paired test on differences by (seed, fold).

    Every seed is scored on the same folds, so more seeds are not more samples of cases: a fold counts once, with its
    mean over the seeds. The luck of a seed, which all its folds share, adds to the error.
    """
    table = pd.Series(differences, dtype=float).unstack()  # seeds by folds
    folds, seeds = table.mean(axis=0), table.mean(axis=1)
    if len(folds) < 2 or len(seeds) < 2:
        return paired_test(folds.tolist(), overlap)
    variances = np.array([folds.var() * (1 / len(folds) + overlap), seeds.var() / len(seeds)])
    freedoms = np.array([len(folds), len(seeds)]) - 1
    freedom = variances.sum() ** 2 / max((variances**2 / freedoms).sum(), 1e-300)  # Welch and Satterthwaite
    return _t_test(float(folds.mean()), variances.sum(), min(freedom, len(folds) - 1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them stays at the level. NaN stays NaN."""
    values = np.array(p_values, float)
    order = np.argsort(values)[: (~np.isnan(values)).sum()]
    values[order] = np.minimum(1, np.maximum.accumulate(values[order] * np.arange(len(order), 0, -1)))
    return values.tolist()


def verdict(difference: float, adjusted_p: float) -> str:
    if math.isnan(adjusted_p):
        return NO_VERDICT
    if adjusted_p >= ALPHA:
        return "cannot be told apart"
    return "helped" if difference > 0 else "hurt"
