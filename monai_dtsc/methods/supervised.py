"""The baseline: the labelled rows alone."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from monai_dtsc.handlers import SemiSupervisedHandler, Step
from monai_dtsc.handlers.safeguard import BASELINE_DECAY


class SupervisedHandler(SemiSupervisedHandler):
    """Gets what the others get without unlabelled data: the same perturbations, and an averaged copy to score."""

    default_ema = BASELINE_DECAY

    def __init__(
        self, unlabeled_loader: Iterable[Any] | None = None, perturb: Callable[..., Any] | None = None, **wiring: Any
    ) -> None:
        super().__init__(None, perturb, **wiring)

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        return {}
