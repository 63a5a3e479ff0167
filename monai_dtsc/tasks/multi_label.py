"""Multi-label classification: each case has any number of findings."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, logit
from torch import Tensor

from monai_dtsc.errors import InputError
from monai_dtsc.tasks.task import DecisionRule, Task

NO_FINDING = "No Finding"
UNKNOWN = "?"  # before a finding that was not looked for
MIN_CASES, MIN_POSITIVES = 20, 3  # held out, to set a finding's threshold by


class MultiLabel(Task):
    """As text, a label is its findings joined by "|". In a batch it is a row of 1, 0 and -1 (not known)."""

    name = "multi_label"
    description = "several findings a case"
    activation = "sigmoid"
    exclusive = False
    min_classes = 1
    separator = "|"

    def names_in(self, label: str) -> list[str]:
        return [name for name in label.split("|") if name and name != NO_FINDING and name[0] != UNKNOWN]

    def marks_of(self, label: str, classes: Sequence[str]) -> list[int]:
        names = label.split("|")
        return [-1 if not label or UNKNOWN + name in names else int(name in names) for name in classes]

    def label_of(self, names: Sequence[str]) -> str:
        return "|".join(names) or NO_FINDING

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

    def case_losses(self, logits: Tensor, marks: Tensor) -> Tensor:
        wanted, known = (part.to(logits) for part in self.targets(marks, logits.shape[1]))
        return F.binary_cross_entropy_with_logits(logits, wanted, known, reduction="none").sum(dim=1)

    def prevalence(self, marks: np.ndarray) -> np.ndarray:
        present, absent = (np.maximum((marks == mark).sum(axis=0), 0.5) for mark in (1, 0))
        return present / (present + absent)

    def with_shares(self, prevalence: np.ndarray, shares: dict[int, float]) -> np.ndarray:
        if max(shares.values()) >= 1:
            raise InputError("The prevalence of a finding must be under 1. Give fractions, such as 0.05.")
        return np.array([shares.get(place, share) for place, share in enumerate(prevalence)])

    def logits_for(self, probabilities: np.ndarray) -> np.ndarray:
        return logit(probabilities)

    def default_rule(self, prevalence: np.ndarray, probabilities: np.ndarray, marks: np.ndarray) -> DecisionRule:
        """Each finding is predicted about as often as it occurs."""
        thresholds: list[float | None] = []
        for share, scores, mark in zip(prevalence, probabilities.T, marks.T, strict=True):
            known = mark >= 0
            if known.sum() < MIN_CASES:
                thresholds.append(float(expit(logit(share) / 2)))  # what the rule for two classes comes to
            else:
                occurs = mark[known].mean() if (mark == 1).sum() >= MIN_POSITIVES else share
                thresholds.append(float(np.quantile(scores[known], 1 - occurs)))
        return DecisionRule(weights=[1.0] * len(prevalence), thresholds=thresholds)

    def decide(self, probabilities: np.ndarray, rule: DecisionRule) -> np.ndarray:
        return probabilities >= np.array(rule.thresholds)

    def doubt(self, probabilities: np.ndarray, decisions: np.ndarray, rule: DecisionRule) -> np.ndarray:
        """That of the most doubtful finding."""
        return np.where(decisions, 1 - probabilities, probabilities).max(axis=1)
