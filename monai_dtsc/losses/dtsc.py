"""The three losses of DT-SC (Zhang et al., "Judge Like a Real Doctor")."""

from typing import Literal

import torch
import torch.nn.functional as F
from monai.utils import look_up_option
from torch import Tensor, nn


class AbsoluteLocationLoss(nn.Module):
    """AL-c (eq. 2): two views of a case should lie at the same place on the unit sphere."""

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (F.normalize(student) - F.normalize(teacher.detach())).square().sum(dim=1).mean()


class RelativeLocationLoss(nn.Module):
    """RL-c (eq. 6): two views of a case should stand at the same angles to the references.

    Args:
        reduction: over the references. The equation is a sum; the text calls it a mean squared error.
    """

    def __init__(self, reduction: Literal["sum", "mean"] = "sum") -> None:
        super().__init__()
        self.reduction = look_up_option(reduction, ("sum", "mean"))

    def forward(self, student: Tensor, teacher: Tensor, references: Tensor, filled: Tensor | None = None) -> Tensor:
        """`references` is (slots, features), and `filled` marks the slots that count."""
        filled = references.new_ones(len(references)) if filled is None else filled
        drift = F.normalize(student) - F.normalize(teacher.detach())  # (batch, features)
        loss = ((drift @ references.detach().T).square() * filled).sum(dim=1).mean()
        return loss if self.reduction == "sum" else loss / filled.sum().clamp(min=1)


class SampleScatterLoss(nn.Module):
    """InfoNCE (eq. 9): a query should be nearer to its own key than to the keys in the bank.

    Args:
        temperature: τ.
        reduction: over the batch. The equation is printed as a sum.
        include_positive: whether the row's own key is in the denominator.
    """

    def __init__(
        self, temperature: float = 0.7, reduction: Literal["mean", "sum"] = "mean", include_positive: bool = True
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.reduction = look_up_option(reduction, ("mean", "sum"))
        self.include_positive = include_positive

    def forward(self, query: Tensor, key: Tensor, bank: Tensor, filled: Tensor | None = None) -> Tensor:
        """`bank` is (slots, features), of unit rows, and `filled` marks the slots that count."""
        filled = bank.new_ones(len(bank), dtype=torch.bool) if filled is None else filled
        query = F.normalize(query) / self.temperature
        positive = (query * F.normalize(key.detach())).sum(dim=1)  # (batch,)
        logits = torch.cat([positive[:, None], query @ bank.detach().T], dim=1)  # (batch, 1 + slots)
        counted = torch.cat([(~filled.any() | self.include_positive)[None], filled])  # an empty bank costs 0
        losses = logits.masked_fill(~counted, -torch.inf).logsumexp(dim=1) - positive
        return losses.mean() if self.reduction == "mean" else losses.sum()
