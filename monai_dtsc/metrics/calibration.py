"""What held-out scores say about the scores of new cases."""

import math
from typing import Self

import numpy as np
from pydantic import BaseModel
from scipy import stats

MAX_VALUES = 400


def patients_needed(rate: float) -> int:
    """How many patients it takes to place a cut that the share `rate` of new cases reaches."""
    return math.ceil(round(rate / (1 - rate), 9))


class ScoreSample(BaseModel):
    """The scores of some held-out cases: sorted, thinned to at most MAX_VALUES, and without any name."""

    values: list[float]
    patients: int

    @classmethod
    def of(cls, scores: np.ndarray, patients: np.ndarray) -> Self:
        stride = max(1, math.ceil(len(scores) / MAX_VALUES))
        values = np.sort(scores)[stride - 1 :: stride]
        return cls(values=values.tolist(), patients=min(len(set(patients)), len(values)))

    def conformal_cut(self, rate: float) -> float:
        """A score that the share `rate` of new cases reaches, whatever their distribution. -inf if patients are few."""
        missed = math.floor(round((self.patients + 1) * (1 - rate), 9))  # cases of one patient count as one
        rank = missed * (len(self.values) + 1) // (self.patients + 1)
        return self.values[rank - 1] if rank else -math.inf

    def cut(self, rate: float) -> float:
        """A score that the share `rate` of new cases reaches on average, rather than at least.

        With too few patients for that, it is the bound that holds if the scores are normally distributed.
        """
        if self.patients < 2:
            return -math.inf
        if self.patients >= patients_needed(rate):
            return float(np.quantile(self.values, 1 - rate, method="weibull"))
        reach = stats.t.ppf(rate, self.patients - 1) * math.sqrt(1 + 1 / self.patients)
        return min(self.values[0], float(np.mean(self.values) - reach * np.std(self.values, ddof=1)))
