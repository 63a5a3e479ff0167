"""SimPLE: Hu, Yang, Hu and Nevatia, CVPR 2021."""

from dataclasses import dataclass

import torch
from torch import Tensor

from monai_dtsc.arguments import Count, Positive, Share, Weight
from monai_dtsc.handlers import Step, WithStrongViews, WithTeacher
from monai_dtsc.losses.consistency import confident, sharpened_mean
from monai_dtsc.tasks import MultiClass


def pair_loss(guess: Tensor, student: Tensor, kept: Tensor, threshold: float) -> Tensor:
    """A kept row's guess also teaches the rows whose guesses are like it. Both are log-probabilities."""
    roots, rows = (guess / 2).exp(), len(guess)
    alike = (roots @ roots.T).fill_diagonal_(0)  # Bhattacharyya coefficients
    distance = 1 - roots @ (student / 2).exp().T
    return (kept * alike * (alike > threshold) * distance).sum() / max(1, rows * (rows - 1) / 2)


@dataclass(kw_only=True, eq=False)
class SimPLEHandler(WithTeacher, WithStrongViews):
    """A teacher's sharpened guess teaches strong views of its own case, and of cases with a similar guess.

    Args:
        weight, pair_weight: the paper's 75 for CIFAR-10 collapses a short run on few classes.
    """

    tasks = (MultiClass,)

    weak_views: Count = 2
    strong_views: Count = 7
    temperature: Positive = 0.5
    threshold: Share = 0.95
    similarity_threshold: Share = 0.9
    weight: Weight = 7.5
    pair_weight: Weight = 7.5

    def student_input(self, step: Step) -> Tensor:
        return torch.cat([step.labeled_view(0), *(self.strong_view(step, n) for n in range(self.strong_views))])

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        views = (step.unlabeled_view(self.strong_views + n) for n in range(self.weak_views))
        weak = torch.stack([self.teach(step, view).logits.log_softmax(dim=1) for view in views])
        guess = sharpened_mean(weak, self.temperature).repeat(self.strong_views, 1)
        kept, student = confident(guess, self.threshold), step.student.logits[step.labeled :].log_softmax(dim=1)
        return {
            "consistency": self.weight * (kept * (student.exp() - guess.exp()).square()).mean(),
            "pairs": self.pair_weight * pair_loss(guess, student, kept, self.similarity_threshold),
        }
