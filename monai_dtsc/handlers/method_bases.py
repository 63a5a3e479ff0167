"""What several methods have in common, as bases to derive from: a teacher, and strong views."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor, nn

from monai_dtsc.arguments import Share
from monai_dtsc.handlers.method import SemiSupervisedHandler
from monai_dtsc.handlers.step import Step
from monai_dtsc.handlers.teacher import EMATeacherHandler
from monai_dtsc.networks import Output
from monai_dtsc.transforms import make_view, strong_perturbation


@dataclass(kw_only=True, eq=False)
class WithTeacher(SemiSupervisedHandler):
    """A method with a `teacher`, which is also scored.

    Args:
        decay: of the teacher. The default is the published one, or less if the run is too short for it.
    """

    published_decay: ClassVar[float] = 0.999
    decay: Share | None = None

    def add_parts(self) -> None:
        super().add_parts()
        decay = self.published_decay if self.decay is None else self.decay
        self.teacher = self.keep("teacher", EMATeacherHandler(decay, warm_up=True, follow_run=self.decay is None))

    def teach(self, step: Step, images: Tensor) -> Output:
        return step.run(self.teacher.network, images)

    def networks(self) -> dict[str, nn.Module]:
        return super().networks() | {"teacher": self.teacher.network}


@dataclass(kw_only=True, eq=False)
class WithStrongViews(SemiSupervisedHandler):
    """A method that perturbs some views further.

    Args:
        strong: any MONAI transform, applied on top of `perturb`. The default suits grey and colour, 2D and 3D.
    """

    strong: Callable[..., Any] | None = None

    @cached_property
    def _strong(self) -> Callable[..., Any]:
        return self.strong or strong_perturbation()

    def strong_view(self, step: Step, number: int, labeled_too: bool = False) -> Tensor:
        """`step.view(number)` of the unlabelled rows, perturbed further."""
        view = step.view(number) if labeled_too else step.unlabeled_view(number)
        rows = step.all_rows if labeled_too else step.unlabeled_rows
        strong = make_view(self._strong, view, step.seed_for("strong", number), step.layout.rows(rows))
        return step.showing(strong, rows)
