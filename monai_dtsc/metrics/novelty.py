"""How unlike the training cases a case is, from aggregate statistics alone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

CASES_PER_AXIS = 10  # fewer would let the axes describe single cases
USUAL = 0.98


@dataclass
class Novelty:
    """The Mahalanobis distance of unit features, under their main axes and one variance for the rest."""

    mean: Tensor
    axes: Tensor  # (width, axes)
    variances: Tensor  # (axes + 1,)
    limit: Tensor

    @classmethod
    def fit(cls, training: Tensor, held_out: Tensor) -> "Novelty":
        """The limit is what USUAL of the held-out cases stay under."""
        units = F.normalize(training).double()
        variances, axes = torch.linalg.eigh(torch.cov(units.T).nan_to_num())
        rest = units.shape[1] - min(len(units) // CASES_PER_AXIS, units.shape[1] // 2)
        variances = torch.cat([variances[rest:], variances[:rest].mean()[None]]).clamp(min=1e-10)
        novelty = cls(units.mean(dim=0), axes[:, rest:].clone(), variances, torch.zeros(()))
        novelty.limit = novelty.distance(held_out).quantile(USUAL, interpolation="higher") * 1.001
        return novelty

    def distance(self, features: Tensor) -> Tensor:
        offsets = F.normalize(features).double() - self.mean
        along = (offsets @ self.axes).square()
        across = offsets.square().sum(dim=1, keepdim=True) - along.sum(dim=1, keepdim=True)
        return (torch.cat([along, across], dim=1) / self.variances).sum(dim=1)
