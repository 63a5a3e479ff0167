"""The wiring between a semi-supervised method and an unmodified `SupervisedTrainer`."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, ClassVar, get_args, get_origin

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from monai.utils import CommonKeys
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from monai_dtsc.arguments import Share, checked
from monai_dtsc.errors import InputError
from monai_dtsc.handlers.batches import endless, with_images
from monai_dtsc.handlers.safeguard import SafeguardHandler
from monai_dtsc.handlers.stateful import StatefulHandler
from monai_dtsc.handlers.step import Step
from monai_dtsc.handlers.teacher import EMATeacherHandler
from monai_dtsc.networks import AutocastInferer, FeatureTap, unwrap
from monai_dtsc.networks.tap import plain
from monai_dtsc.storage import FORMAT
from monai_dtsc.tasks import MultiClass, MultiLabel, Task
from monai_dtsc.transforms import default_perturbation


@dataclass(eq=False, repr=False)
class SemiSupervisedHandler(StatefulHandler):
    """The base of every method. A subclass declares its arguments as dataclass fields, registers its parts with `keep`,
    and returns named losses from `loss_terms`.

    Each step it appends unlabelled rows to the batch and perturbs all rows. After the one forward pass it hands the
    labelled rows back, so the user's loss, metrics and handlers see what they saw before.

    Args:
        unlabeled_loader: yields what the trainer's loader yields; labels in it are never read.
        perturb: any MONAI transform. The default suits normalised 2D and 3D input.
        feature_layer: the layer whose input is a case's features. The default is the last `Linear`.
        image_key: where a dictionary batch holds its images.
        seed: of the views. The default is torch's seed when training starts.
        multi_label: whether the outputs are independent findings. The default is whether the trainer's loss is
            `BCEWithLogitsLoss`.
        ema: the decay of an averaged copy of the student, kept only to be scored; 0 for none. The default is 0.9
            for a method that has no teacher.
    """

    default_ema: ClassVar[float] = 0.0
    takes_findings: ClassVar[bool] = True

    unlabeled_loader: Iterable[Any] | None
    perturb: Callable[..., Any] | None = None
    _: KW_ONLY
    feature_layer: str | None = None
    image_key: str = CommonKeys.IMAGE.value
    seed: int | None = None
    multi_label: bool | None = None
    ema: Share | None = None

    def __post_init__(self) -> None:
        StatefulHandler.__init__(self)
        for field in fields(self):
            if any(get_origin(kind) is Annotated for kind in (field.type, *get_args(field.type))):  # it has limits
                setattr(self, field.name, checked(field.name, field.type, getattr(self, field.name)))
        if self.perturb is None:
            self.perturb = default_perturbation()
        if self.multi_label is not None:
            self._choose_task(self.multi_label)
        if decay := self.default_ema if self.ema is None else self.ema:
            self.keep("average", EMATeacherHandler(decay))
        self.terms: dict[str, Tensor] = {}
        self.safeguard: SafeguardHandler | None = None
        self._built = False
        self._tap: FeatureTap | None = None
        self._unlabeled: Iterator[Any] | None = None
        self.add_parts()

    def add_parts(self) -> None:
        """`keep` the teachers, queues and other parts that do not depend on the network."""

    def student_input(self, step: Step) -> Tensor:
        """The rows of the trainer's own forward pass. The labelled ones come first, once."""
        return step.view(0)

    def build(self, step: Step) -> None:
        """Make whatever depends on the network. Called once, before the first `loss_terms`."""

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        """The weighted terms to add to the supervised loss, by name."""
        raise NotImplementedError

    def networks(self) -> dict[str, nn.Module]:
        """The networks, besides the student, that are worth scoring."""
        return {"average": self.pieces["average"].network} if "average" in self.pieces else {}

    def rehearse(self) -> int:
        """Make this copy's first few steps typical, to time them. Returns how many more cases a run would score."""
        return 0

    def _choose_task(self, multi_label: bool) -> None:
        if multi_label and not self.takes_findings:
            raise InputError(
                f"{type(self).__name__} is for one class a case, and this data is multi-label. Choose another method."
            )
        self.multi_label = multi_label
        self.task: Task = MultiLabel() if multi_label else MultiClass()

    def attach(self, engine: Engine) -> None:
        self._attach_parts(engine)
        engine.add_event_handler(Events.ITERATION_STARTED, self._widen)
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._narrow)
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self._add_losses)
        engine.add_event_handler(Events.COMPLETED, self._finish)

    def _attach_parts(self, engine: Engine, but: Container[str] = ()) -> None:
        for name, piece in self.pieces.items():
            if isinstance(piece, StatefulHandler) and name not in but:
                piece.attach(engine)

    def _widen(self, engine: Any) -> None:
        if self._tap is None:
            self._tap = FeatureTap(unwrap(engine.network), self.feature_layer)
            self.seed = torch.initial_seed() if self.seed is None else self.seed
            if self.multi_label is None:
                self._choose_task(isinstance(engine.loss_function, nn.BCEWithLogitsLoss | MultiLabel))
            if self.unlabeled_loader is not None:
                self._unlabeled = endless(self.unlabeled_loader, engine.state.iteration - 1)
        if self.safeguard and "safeguard" not in self.pieces:
            self.keep("safeguard", self.safeguard).start(engine)
        if isinstance(engine.inferer, AutocastInferer):
            engine.inferer.next_step()
        self._step = step = Step(self, engine, self._unlabeled and next(self._unlabeled))
        step.student_view = self.student_input(step)
        engine.state.batch = with_images(step.batch, self.image_key, step.student_view)

    def _narrow(self, engine: Any) -> None:
        assert self._tap is not None
        step, output = self._step, engine.state.output
        step.student = self._tap.read(output[CommonKeys.PRED])
        rows = len(step.student_view)
        output[CommonKeys.PRED] = tree_map_only(
            Tensor,
            lambda tensor: tensor[: step.labeled] if tensor.shape[:1] == (rows,) else tensor,
            output[CommonKeys.PRED],
        )
        engine.state.batch = step.batch
        output[CommonKeys.IMAGE] = step.prepared[0]

    def _add_losses(self, engine: Any) -> None:
        step, output = self._step, engine.state.output
        del self._step
        device = step.images.device.type
        step.autocast = {"enabled": torch.is_autocast_enabled(device), "dtype": torch.get_autocast_dtype(device)}
        step.supervised = plain(output[CommonKeys.LOSS]).float()
        if not self._built:
            self._built = True
            attached, gpus = set(self.pieces), [step.images.device] * step.images.is_cuda
            with torch.random.fork_rng(gpus):  # a resumed run builds at another step
                self.build(step)
            self._attach_parts(engine, but=attached)
        with torch.autocast(device, enabled=False):
            terms = self.loss_terms(step) | ({"labels_alone": self.safeguard.loss(step)} if self.safeguard else {})
        output[CommonKeys.LOSS] = sum(terms.values(), step.supervised)
        self.terms = {name: term.detach() for name, term in {"supervised": step.supervised, **terms}.items()}
        output.update(self.terms)

    def _finish(self, engine: Any) -> None:
        if isinstance(engine.inferer, AutocastInferer):
            engine.inferer.finish()
        if self._tap is not None:
            self._tap.remove()
        self._tap = self._unlabeled = None

    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "seed": self.seed, "parts": super().state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed = state["seed"]
        super().load_state_dict(state["parts"])
