"""UniMatch: Yang, Qi, Feng, Zhang and Shi, CVPR 2023. Adapted from segmentation."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from monai_dtsc.handlers import Step
from monai_dtsc.losses.consistency import pseudo_label_loss
from monai_dtsc.methods.fixmatch import FixMatchHandler
from monai_dtsc.transforms.perturb import Draws


@dataclass(kw_only=True, eq=False)
class UniMatchHandler(FixMatchHandler):
    """A weak view's label teaches two strong views, and its own features under `dropout`. The whole loss is halved."""

    strong_views = 2

    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        weak, *strong = self.by_view(step, self.task.choices(step.student.logits))
        features = self.by_view(step, step.student.features)[0]
        kept = Draws(step.seed_for("dropout"), features).uniform(features.shape[1]).abs() >= self.dropout
        dropped = self.task.choices(step.read_out(features * kept / (1 - self.dropout)))
        first, second, third = (self.weight * pseudo_label_loss(weak, v, self.threshold) for v in (*strong, dropped))
        step.supervised = step.supervised / 2
        return {"strong_views": (first + second) / 8, "feature_dropout": third / 4}
