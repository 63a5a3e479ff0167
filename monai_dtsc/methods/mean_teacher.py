"""Mean Teacher: Tarvainen and Valpola, NeurIPS 2017."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from monai_dtsc.handlers import EMATeacherHandler, SemiSupervisedHandler, Step
from monai_dtsc.handlers.clock import linear_ramp
from monai_dtsc.losses.consistency import squared_error


class MeanTeacherHandler(SemiSupervisedHandler):
    """The student's probabilities follow its moving average's on another view, for all rows."""

    def __init__(
        self,
        unlabeled_loader: Iterable[Any],
        perturb: Callable[..., Any] | None = None,
        *,
        decay: float = 0.999,
        weight: float = 50.0,
        ramp: float = 0.4,
        **wiring: Any,
    ) -> None:
        super().__init__(unlabeled_loader, perturb, **wiring)
        self.teacher = self.keep("teacher", EMATeacherHandler(decay, warm_up=True))
        self.weight, self.ramp = weight, ramp

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        target = self.task.choices(step.run(self.teacher.network, step.view(1)).logits)
        weight = self.weight * linear_ramp(step.progress, self.ramp)
        return {"consistency": weight * squared_error(target, self.task.choices(step.student.logits))}

    def networks(self) -> dict[str, nn.Module]:
        return super().networks() | {"teacher": self.teacher.network}
