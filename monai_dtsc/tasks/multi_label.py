"""Multi-label classification: each case has any number of findings."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.tasks.task import Task

NO_FINDING = "No Finding"
UNKNOWN = "?"  # before a finding that was not looked for


class MultiLabel(Task):
    """As text, a label is its findings joined by "|". In a batch it is a row of 1, 0 and -1 (not known)."""

    name = "multi_label"
    min_classes = 1
    separator = "|"

    def names_in(self, label: str) -> list[str]:
        return [name for name in label.split("|") if name and name != NO_FINDING and name[0] != UNKNOWN]

    def marks_of(self, label: str, classes: Sequence[str]) -> list[int]:
        names = label.split("|")
        return [-1 if not label or UNKNOWN + name in names else int(name in names) for name in classes]

    def as_labels(self, marks: np.ndarray) -> Tensor:
        return torch.tensor(marks, dtype=torch.float32)

    def choices(self, logits: Tensor) -> Tensor:
        return F.logsigmoid(torch.stack([-logits, logits], dim=2))

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def targets(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        labels = labels.reshape(-1, classes).float()
        return labels.clamp(min=0), (labels >= 0).float()

    def known_or(self, labels: Tensor, guess: Tensor) -> Tensor:
        wanted, known = self.targets(labels, guess.shape[1])
        return torch.where(known[..., None] > 0, torch.stack([1 - wanted, wanted], dim=2), guess)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        wanted, known = self.targets(labels, logits.shape[1])
        return F.binary_cross_entropy_with_logits(logits, wanted, known, reduction="sum") / known.sum().clamp(min=1)
