"""95% intervals that hold for a handful of patients too.

Each draw gives every patient a random weight (the Bayesian bootstrap). Drawing alone cannot make a mistake that the
sample lacks, so twelve right answers would give the interval 1 to 1. The lower end is therefore drawn with an
imagined patient whom the model gets wrong, and the upper end with one whom it gets right. For a proportion this is
Clopper and Pearson's interval, and with many patients it is the usual bootstrap's.

`patients` numbers each case's patient from 0. An interval is an array of its two ends.
"""

from collections.abc import Iterator

import numpy as np

from monai_dtsc.metrics.weighted import calibration_gaps, decision_scores, ranking_scores

IMAGINED = 1.0  # patients
# A case at the far end of the ranking is worse than nearly any real mistake, so a fraction of a patient is enough.
# This one gives AUC a coverage of about 95% in simulation.
IMAGINED_IN_RANKING = 0.2
_BLOCK = 2**19  # weights that are held at a time


def _weightings(patients: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Yield `count` weightings of the cases, in blocks. They are the same at every call."""
    random, rows = np.random.default_rng(0), max(1, _BLOCK // len(patients))
    for start in range(0, count, rows):
        yield random.standard_exponential((min(rows, count - start), patients.max() + 1)).take(patients, axis=1)


def _imagined(patients: np.ndarray, fraction: float, count: int, seed: int) -> np.ndarray:
    """Return `count` weights of an imagined patient, who has as many cases as `patients` have on average."""
    cases = len(patients) / max(1, len(np.unique(patients)))
    return cases * np.random.default_rng([1, seed]).gamma(fraction, size=count)


def _ends(draws: np.ndarray) -> np.ndarray:
    return np.array([np.percentile(draws[0], 2.5), np.percentile(draws[1], 97.5)])


def class_draws(
    probabilities: np.ndarray,
    decisions: np.ndarray,
    marks: np.ndarray,
    patients: np.ndarray,
    count: int,
    seeds: tuple[int, int],
) -> dict[str, np.ndarray]:
    """Draw each score of one class for its lower end and for its upper end: (2, count).

    Two patients are imagined, one with the class and one without, and `seeds` seeds their weights.
    """
    with_imagined = np.append(marks, [1, 0])
    drawn: dict[str, list[np.ndarray]] = {}
    for scores, fraction, outputs in (
        (ranking_scores, IMAGINED_IN_RANKING, probabilities),
        (decision_scores, IMAGINED, decisions),
    ):
        imagined = np.stack(
            [
                _imagined(patients[marks == mark], fraction, count, seed)
                for mark, seed in zip((1, 0), seeds, strict=True)
            ],
            axis=1,
        )
        extremes = [False, True] if outputs.dtype == bool else [outputs.min() - 1, outputs.max() + 1]
        wrong, right = np.append(outputs, extremes), np.append(outputs, extremes[::-1])
        for weights in _weightings(patients, count):
            weights, imagined = np.hstack([weights, imagined[: len(weights)]]), imagined[len(weights) :]
            low, high = scores(wrong, with_imagined, weights), scores(right, with_imagined, weights)
            for name in low:
                drawn.setdefault(name, []).append(np.stack([low[name], high[name]]))
    return {name: np.concatenate(blocks, axis=1) for name, blocks in drawn.items()}


def mean_interval(values: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return the interval of the mean of some classes' `values`, from their draws: (classes, 2, count).

    The classes' own intervals are combined as standard errors would be, with their correlations (Zou and Donner's
    MOVER). Averaging the draws would instead add up the imagined mistakes of all the classes.
    """
    margins = (np.array([_ends(each) for each in draws]) - values[:, None]) * [-1, 1]
    margins = margins.clip(min=0)
    correlations = np.atleast_2d(np.nan_to_num(np.corrcoef(draws[:, 0] + draws[:, 1])))
    np.fill_diagonal(correlations, 1)
    reach = np.sqrt(np.einsum("ie,ij,je->e", margins, correlations, margins).clip(min=0)) / len(values)
    return values.mean() + reach * [-1, 1]


def accuracy_interval(right: np.ndarray, judged: np.ndarray, patients: np.ndarray, count: int) -> np.ndarray:
    """`right` and `judged` count the decisions about each case."""
    counts = np.stack([right, judged], axis=1)
    hits, total = np.concatenate([weights @ counts for weights in _weightings(patients, count)]).T
    imagined = _imagined(patients, IMAGINED, count, 0)
    return _ends(np.stack([hits, hits + imagined]) / (total + imagined))


def calibration_interval(confidence: np.ndarray, marks: np.ndarray, patients: np.ndarray, count: int) -> np.ndarray:
    """Return the interval of the mean calibration error of the columns of `confidence`.

    Noise only ever raises this error, so that even perfect probabilities measure above 0. The lower end is therefore
    the measured error less all that noise may have added.
    """

    def gaps(weights: np.ndarray) -> np.ndarray:
        return np.stack([calibration_gaps(*column, weights) for column in zip(confidence.T, marks.T, strict=True)])

    def error(each: np.ndarray) -> np.ndarray:
        return np.abs(each).sum(axis=2).mean(axis=0)

    measured = gaps(np.ones((1, len(marks))))
    drawn = np.concatenate([gaps(weights) for weights in _weightings(patients, count)], axis=1)
    imagined = _imagined(patients, IMAGINED, count, 0)
    share = imagined / (imagined + len(marks))
    return _ends(np.stack([error(measured) - error(drawn - measured) - share, error(drawn) + share]))
