"""The difference between one class a case and several findings a case, written once.

Both are sets of categorical choices: one choice among C classes, or C choices between present and absent. A method
that works on `choices`, shaped (rows, choices, options), serves both.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Task(nn.Module, ABC):
    """Called with logits and labels, a task is its supervised loss."""

    multi_label: bool

    @abstractmethod
    def choices(self, logits: Tensor) -> Tensor:
        """Log-probabilities, (rows, choices, options)."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """(rows, classes)"""

    @abstractmethod
    def targets(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """The wanted probabilities, and 1 where they are known. Both are (rows, classes)."""

    def known_or(self, labels: Tensor, guess: Tensor) -> Tensor:
        """Labels as probabilities shaped like `choices`, with those of `guess` where a finding is not known."""
        wanted, known = self.targets(labels, guess.shape[1 if self.multi_label else 2])
        if not self.multi_label:
            return wanted[:, None]
        return torch.where(known[..., None] > 0, torch.stack([1 - wanted, wanted], dim=2), guess)

    @staticmethod
    def of(multi_label: bool) -> "Task":
        return MultiLabel() if multi_label else MultiClass()


class MultiClass(Task):
    """Labels are class indices, or one-hot rows."""

    multi_label = False

    def choices(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=1)[:, None]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def targets(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        if labels.numel() == len(labels):
            labels = labels.reshape(-1, 1) == torch.arange(classes, device=labels.device)
        return labels.float(), torch.ones_like(labels, dtype=torch.float)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.targets(labels, logits.shape[1])[0])


class MultiLabel(Task):
    """Labels are rows of 1 (present), 0 (absent) and -1 (not known)."""

    multi_label = True

    def choices(self, logits: Tensor) -> Tensor:
        return F.logsigmoid(torch.stack([-logits, logits], dim=2))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def targets(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        labels = labels.reshape(-1, classes).float()
        return labels.clamp(min=0), (labels >= 0).float()

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        wanted, known = self.targets(labels, logits.shape[1])
        return F.binary_cross_entropy_with_logits(logits, wanted, known, reduction="sum") / known.sum().clamp(min=1)
