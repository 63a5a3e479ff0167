"""Mean Teacher: Tarvainen and Valpola, NeurIPS 2017."""

from dataclasses import dataclass

from torch import Tensor

from monai_dtsc.arguments import Share, Weight
from monai_dtsc.handlers import Step, WithTeacher
from monai_dtsc.handlers.clock import linear_ramp
from monai_dtsc.losses.consistency import squared_error


@dataclass(kw_only=True, eq=False)
class MeanTeacherHandler(WithTeacher):
    """The student's probabilities follow its moving average's on another view, for all rows."""

    weight: Weight = 50.0
    ramp: Share = 0.4

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        target = self.task.choices(self.teach(step, step.view(1)).logits)
        weight = self.weight * linear_ramp(step.progress, self.ramp)
        return {"consistency": weight * squared_error(target, self.task.choices(step.student.logits))}
