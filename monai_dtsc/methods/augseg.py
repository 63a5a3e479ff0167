"""AugSeg: Zhao, Yang, Long, Pi, Zhou and Wang, CVPR 2023. Adapted from segmentation."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.handlers import Step, WithStrongViews, WithTeacher
from monai_dtsc.losses.consistency import confident, cross_entropy, one_hot
from monai_dtsc.transforms.perturb import Draws, per_row
from monai_dtsc.transforms.strong import random_box


def reliability(guess: Tensor) -> Tensor:
    """ρ of each row, from log-probabilities shaped as choices: 0 for a uniform guess, and 1 for a certain one."""
    entropy = torch.special.entr(guess.exp()).sum(dim=2) / math.log(guess.shape[2])
    return (guess.amax(dim=2).exp() * (1 - entropy)).mean(dim=1)


@dataclass(kw_only=True, eq=False)
class AugSegHandler(WithTeacher, WithStrongViews):
    """A teacher's confident guess teaches a strong view, into which parts of other cases are pasted: more often of
    labelled ones while the teacher is unsure. Each source's label counts by its area."""

    threshold: Share = 0.95
    weight: Weight = 1.0

    def boxes(self, step: Step, view: Tensor, guess: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's partner, where the partner shows, and where a labelled case shows inside that."""
        random, draws = np.random.default_rng(step.seed_for("areas")), Draws(step.seed_for("boxes"), view)
        outer, inner = (
            random_box(view, view.new_tensor(random.beta(*shape, len(view)) ** (1 / (view.ndim - 2))), draws)
            for shape in ((4, 4), (2, 8))
        )
        partner = torch.from_numpy(random.permutation(len(view)))
        unsure = per_row(draws.uniform().abs() >= reliability(guess)[partner], view)
        return partner, outer, outer & inner & unsure

    def student_input(self, step: Step) -> Tensor:
        labeled, strong = step.labeled_view(0), self.strong_view(step, 0)
        guess = self.task.choices(self.teach(step, step.unlabeled_view(0)).logits)
        own = one_hot(guess) * confident(guess, self.threshold)
        donor = torch.arange(len(strong), device=strong.device) % step.labeled
        labels = self.task.known_or(step.labels, own.new_zeros(step.labeled, *own.shape[1:]))
        own_view, donors = step.layout.standard(strong), step.layout.standard(labeled)[donor]
        partner, outer, inner = self.boxes(step, own_view, guess)
        pasted, donated = (per_row(box.flatten(1).float().mean(dim=1), own) for box in (outer, inner))
        self.targets = (1 - pasted) * own + (pasted - donated) * own[partner] + donated * labels[donor]
        mixed = torch.where(inner, donors, torch.where(outer, own_view[partner], own_view))
        return torch.cat([labeled, step.layout.restore(mixed, strong)])

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        student = self.task.choices(step.student.logits[step.labeled :])
        return {"pseudo_label": self.weight * cross_entropy(self.targets.log(), student)}
