"""How unlike the training cases a case is, from aggregate statistics alone."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CASES_PER_AXIS = 10  # fewer would let the axes describe single cases
USUAL, FOLDS = 0.98, 5


@dataclass
class Novelty:
    """The Mahalanobis distance of unit features, under their main axes and one variance for the rest."""

    mean: Tensor
    axes: Tensor  # (width, axes)
    variances: Tensor  # (axes + 1,)
    limit: Tensor

    @classmethod
    def _around(cls, training: Tensor) -> "Novelty":
        units = F.normalize(training).double()
        variances, axes = torch.linalg.eigh(torch.cov(units.T, correction=int(len(units) > 1)))
        rest = units.shape[1] - min(len(units) // CASES_PER_AXIS, units.shape[1] // 2)
        variances = torch.cat([variances[rest:], variances[:rest].mean()[None]]).clamp(min=1e-10)
        return cls(units.mean(dim=0), axes[:, rest:].clone(), variances, torch.tensor(torch.inf))

    @classmethod
    def fit(cls, training: Tensor, patients: np.ndarray, held_out: Tensor | None = None) -> "Novelty":
        """The limit is what USUAL of new cases from the same source stay under.

        It is read off `held_out` cases. Without those, each patient's training cases are measured against the other
        patients', since a case always lies close to statistics that it was part of.
        """
        novelty = cls._around(training)
        if held_out is not None:
            distances = novelty.distance(held_out)
        else:
            folds = torch.from_numpy(np.unique(patients, return_inverse=True)[1] % FOLDS)
            if not folds.any():
                return novelty
            distances = torch.cat(
                [cls._around(training[folds != k]).distance(training[folds == k]) for k in folds.unique()]
            )
        rank = min(len(distances), math.ceil(USUAL * (len(distances) + 1)))
        novelty.limit = distances.kthvalue(rank).values * 1.001
        return novelty

    def distance(self, features: Tensor) -> Tensor:
        offsets = F.normalize(features).double() - self.mean
        along = (offsets @ self.axes).square()
        across = offsets.square().sum(dim=1, keepdim=True) - along.sum(dim=1, keepdim=True)
        return (torch.cat([along, across], dim=1) / self.variances).sum(dim=1)
