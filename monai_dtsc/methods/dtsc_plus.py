"""Our recipe on top of DT-SC's teacher, AL-c and RL-c. docs/methods.md gives the reason for each change."""

from dataclasses import dataclass

import torch
from torch import Tensor

from monai_dtsc import ranks
from monai_dtsc.arguments import Count, Positive, Share, Weight
from monai_dtsc.handlers import ReferencePoolHandler, Step, WithTeacher
from monai_dtsc.handlers.clock import linear_ramp
from monai_dtsc.losses import AbsoluteLocationLoss, RelativeLocationLoss
from monai_dtsc.losses.consistency import cross_entropy, sharpened_mean

RAMP = 0.1


@dataclass(kw_only=True, eq=False)
class DTSCPlusHandler(WithTeacher):
    """Supervised at first. Then a teacher gives each unlabelled row a soft label and a place among the references.

    Args:
        warm_up: the share of the run that is the supervised baseline's own.
        weight: of the soft labels.
        temperature: sharpens them. Findings are never sharpened, which would erase the rare ones.
        lambda_a: the weight of AL-c.
        lambda_r: the weight of RL-c, which is a mean over the pool.
    """

    warm_up: Share = 0.3
    weight: Weight = 1.0
    temperature: Positive = 0.5
    lambda_a: Weight = 0.5
    lambda_r: Weight = 10.0
    pool_size: Count = 1024

    def add_parts(self) -> None:
        super().add_parts()
        self.pool = self.keep("pool", ReferencePoolHandler(self.pool_size))

    def student_input(self, step: Step) -> Tensor:
        labeled = step.view(0, images=step.images[: step.labeled])
        return labeled if step.progress < self.warm_up else torch.cat([labeled, step.unlabeled_view(0)])

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        if step.progress < self.warm_up:
            return {}
        logits, features = (rows[step.labeled :] for rows in step.student)
        teacher = self.teach(step, step.unlabeled_view(1))
        guess = sharpened_mean(self.task.choices(teacher.logits)[None], 1 if self.multi_label else self.temperature)
        # Uncentred, a network could lower both feature terms by moving all cases the same way.
        centre = ranks.gather_rows(teacher.features).mean(dim=0)
        places = (features - centre, teacher.features - centre)
        self.pool.add_views(*places)
        ramp = linear_ramp(step.progress - self.warm_up, RAMP)
        return {
            "soft_label": ramp * self.weight * cross_entropy(guess, self.task.choices(logits)),
            "al_c": ramp * self.lambda_a * AbsoluteLocationLoss()(*places),
            "rl_c": ramp * self.lambda_r * RelativeLocationLoss("mean")(*places, *self.pool.read(features)),
        }
