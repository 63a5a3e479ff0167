"""The baseline: the labelled rows alone."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from monai_dtsc.handlers import EMATeacherHandler, SemiSupervisedHandler, Step


class SupervisedHandler(SemiSupervisedHandler):
    """Gets what DT-SC gets without unlabelled data: the same perturbations, and an averaged copy to score."""

    def __init__(
        self,
        unlabeled_loader: Iterable[Any] | None = None,
        perturb: Callable[..., Any] | None = None,
        *,
        decay: float = 0.9,
        **wiring: Any,
    ) -> None:
        super().__init__(None, perturb, **wiring)
        self.teacher = self.keep("teacher", EMATeacherHandler(decay))

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        return {}

    def networks(self) -> dict[str, nn.Module]:
        return {"teacher": self.teacher.network}
