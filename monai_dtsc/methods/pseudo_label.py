"""Pseudo-label: Lee, ICML workshop 2013, with the confidence threshold of later benchmarks."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from monai_dtsc.handlers import SemiSupervisedHandler, Step
from monai_dtsc.handlers.clock import linear_ramp
from monai_dtsc.losses.consistency import pseudo_label_loss


class PseudoLabelHandler(SemiSupervisedHandler):
    """The network's own confident predictions become labels. `weight` rises over the share `ramp` of the run."""

    default_ema = 0.9

    def __init__(
        self,
        unlabeled_loader: Iterable[Any],
        perturb: Callable[..., Any] | None = None,
        *,
        threshold: float = 0.95,
        weight: float = 1.0,
        ramp: float = 0.4,
        **wiring: Any,
    ) -> None:
        super().__init__(unlabeled_loader, perturb, **wiring)
        self.threshold, self.weight, self.ramp = threshold, weight, ramp

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        prediction = self.task.choices(step.student.logits[step.labeled :])
        weight = self.weight * linear_ramp(step.progress, self.ramp)
        return {"pseudo_label": weight * pseudo_label_loss(prediction, prediction, self.threshold)}
