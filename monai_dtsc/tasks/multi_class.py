"""Classification with one class for each case."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.tasks.task import Task


class MultiClass(Task):
    """In a batch, labels are class indices or one-hot rows."""

    name = "classification"
    min_classes = 2
    separator = None

    def names_in(self, label: str) -> list[str]:
        return [label] if label else []

    def marks_of(self, label: str, classes: Sequence[str]) -> list[int]:
        """A class that is not in `classes` is no label."""
        return [int(name == label) if label in classes else -1 for name in classes]

    def as_labels(self, marks: np.ndarray) -> Tensor:
        return torch.tensor(marks.argmax(axis=1))

    def choices(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=1)[:, None]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def targets(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        if labels.numel() == len(labels):
            labels = labels.reshape(-1, 1) == torch.arange(classes, device=labels.device)
        return labels.float(), torch.ones_like(labels, dtype=torch.float)

    def known_or(self, labels: Tensor, guess: Tensor) -> Tensor:
        return self.targets(labels, guess.shape[2])[0][:, None]

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.targets(labels, logits.shape[1])[0])
