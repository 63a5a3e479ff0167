"""Classification with one class for each case."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.errors import InputError
from monai_dtsc.tasks.task import DecisionRule, Task


class MultiClass(Task):
    """In a batch, labels are class indices or one-hot rows."""

    name = "classification"
    description = "one class a case"
    activation = "softmax"
    exclusive = True
    min_classes = 2
    separator = None

    def names_in(self, label: str) -> list[str]:
        return [label] if label else []

    def marks_of(self, label: str, classes: Sequence[str]) -> list[int]:
        """A class that is not in `classes` is no label."""
        return [int(name == label) if label in classes else -1 for name in classes]

    def label_of(self, names: Sequence[str]) -> str:
        return names[0]

    def as_labels(self, marks: np.ndarray) -> Tensor:
        return torch.tensor(marks.argmax(axis=1))

    def choices(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=1)[:, None]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)

    def targets(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        if labels.numel() == len(labels):
            labels = labels.reshape(-1, 1) == torch.arange(classes, device=labels.device)
        wanted = labels.float()
        return wanted, (wanted > 0).any(dim=1, keepdim=True).float().expand_as(wanted)  # an ignored index has no class

    def known_or(self, labels: Tensor, guess: Tensor) -> Tensor:
        return self.targets(labels, guess.shape[2])[0][:, None]

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.targets(labels, logits.shape[1])[0])

    def case_losses(self, logits: Tensor, marks: Tensor) -> Tensor:
        return F.cross_entropy(logits, marks.argmax(dim=1), reduction="none")

    def prevalence(self, marks: np.ndarray) -> np.ndarray:
        counts = np.maximum((marks == 1).sum(axis=0), 0.5)
        return counts / counts.sum()

    def with_shares(self, prevalence: np.ndarray, shares: dict[int, float]) -> np.ndarray:
        """Shares for all classes are a ratio. Otherwise the remaining classes divide the rest as they did."""
        rest = np.array([place not in shares for place in range(len(prevalence))])
        changed = prevalence.copy()
        changed[list(shares)] = list(shares.values())
        if rest.any():
            if sum(shares.values()) >= 1:
                raise InputError("prevalence leaves nothing for the other classes. Give fractions, such as 0.05.")
            changed[rest] *= (1 - sum(shares.values())) / changed[rest].sum()
        return changed / changed.sum()

    def logits_for(self, probabilities: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(probabilities, np.finfo(float).tiny))

    def centered(self, logits: Tensor) -> Tensor:
        return logits - logits.mean(dim=-1, keepdim=True)

    def drawn_shares(self, prevalence: np.ndarray, balance: float) -> np.ndarray:
        shares = prevalence ** (1 - balance)
        return shares / shares.sum()

    def case_weights(self, marks: np.ndarray, prevalence: np.ndarray) -> np.ndarray:
        weights = (prevalence / self.prevalence(marks))[marks.argmax(axis=1)]
        return weights / weights.mean()

    def default_rule(self, prevalence: np.ndarray, probabilities: np.ndarray, marks: np.ndarray) -> DecisionRule:
        """Halfway between the rule of the best accuracy and that of the best balanced accuracy."""
        return DecisionRule(weights=(prevalence**-0.5).tolist(), thresholds=[None] * len(prevalence))

    def decide(self, probabilities: np.ndarray, rule: DecisionRule) -> np.ndarray:
        votes = probabilities * rule.weights
        for place, threshold in enumerate(rule.thresholds):
            if threshold is not None:
                votes[:, place] = np.where(probabilities[:, place] >= threshold, np.inf, -np.inf)
        return votes.argmax(axis=1)[:, None] == np.arange(votes.shape[1])

    def doubt(self, probabilities: np.ndarray, decisions: np.ndarray, rule: DecisionRule) -> np.ndarray:
        """Under the rule's weights, so that missing a rare class counts for more."""
        votes = probabilities * rule.weights
        return 1 - votes[decisions] / votes.sum(axis=1)

    def possible(self, probabilities: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Where no class reaches its level, the two likeliest are kept."""
        sets = probabilities >= levels
        two_likeliest = probabilities >= np.sort(probabilities, axis=1)[:, [-2]]
        return np.where(sets.any(axis=1, keepdims=True), sets, two_likeliest)
