"""FixMatch: Sohn et al., NeurIPS 2020."""

from dataclasses import dataclass

import torch
from torch import Tensor

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.handlers import Step, WithStrongViews
from monai_dtsc.losses.consistency import pseudo_label_loss


@dataclass(kw_only=True, eq=False)
class WeakToStrong(WithStrongViews):
    """The base of FixMatch and its successors: the weak and the strong views share the student's one forward pass."""

    default_ema = 0.9
    strong_views = 1

    weight: Weight = 1.0

    def student_input(self, step: Step) -> Tensor:
        return torch.cat([step.view(0), *(self.strong_view(step, 1 + n) for n in range(self.strong_views))])

    def by_view(self, step: Step, rows: Tensor) -> tuple[Tensor, ...]:
        """The unlabelled ones among the student's rows: of the weak view, and then of each strong one."""
        return rows[step.labeled :].chunk(1 + self.strong_views)


@dataclass(kw_only=True, eq=False)
class FixMatchHandler(WeakToStrong):
    """A confident prediction on a weak view is the label of a strong view."""

    threshold: Share = 0.95

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        weak, strong = self.by_view(step, self.task.choices(step.student.logits))
        return {"pseudo_label": self.weight * pseudo_label_loss(weak, strong, self.threshold)}
