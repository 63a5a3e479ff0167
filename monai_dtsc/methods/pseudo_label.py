"""Pseudo-label: Lee, ICML workshop 2013, with the confidence threshold of later benchmarks."""

from dataclasses import dataclass

from torch import Tensor

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.handlers import SemiSupervisedHandler, Step
from monai_dtsc.handlers.clock import linear_ramp
from monai_dtsc.losses.consistency import pseudo_label_loss


@dataclass(kw_only=True, eq=False)
class PseudoLabelHandler(SemiSupervisedHandler):
    """The network's own confident predictions become labels. `weight` rises over the share `ramp` of the run."""

    default_ema = 0.9

    threshold: Share = 0.95
    weight: Weight = 1.0
    ramp: Share = 0.4

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        prediction = self.task.choices(step.student.logits[step.labeled :])
        weight = self.weight * linear_ramp(step.progress, self.ramp)
        return {"pseudo_label": weight * pseudo_label_loss(prediction, prediction, self.threshold)}
