"""The base of every method: its part in a training step, and the wiring to an unmodified `SupervisedTrainer`."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import Annotated, Any, ClassVar, Protocol, get_args, get_origin

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from monai.utils import CommonKeys
from torch import Tensor, nn

from monai_dtsc.arguments import Share, checked
from monai_dtsc.errors import InputError
from monai_dtsc.handlers.inputs.batches import endless, first_rows, prepare
from monai_dtsc.handlers.inputs.further import FurtherInputs
from monai_dtsc.handlers.stateful import StatefulHandler
from monai_dtsc.handlers.step import Step
from monai_dtsc.handlers.teacher import EMATeacherHandler
from monai_dtsc.networks import FeatureTap, clean_copy
from monai_dtsc.networks.tap import plain
from monai_dtsc.storage import FORMAT
from monai_dtsc.tasks import MultiClass, MultiLabel, Task
from monai_dtsc.tasks.recognition import STOCK_LOSSES, recognize, refuse_masks
from monai_dtsc.transforms import default_perturbation


def _same_random_state(engine: Any) -> AbstractContextManager[Any]:
    """Leaves torch's random state as it was."""
    device = engine.state.device
    return torch.random.fork_rng([device] if device is not None and device.type == "cuda" else [])


class Companion(Protocol):
    """Something that trains beside any method, on the same steps. It also has a `state_dict`."""

    def start(self, engine: Any) -> None:
        """Build the networks and attach to the trainer. Called once, before the first step's forward pass."""

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        """The terms to add to the loss, by name."""

    def networks(self) -> dict[str, nn.Module]:
        """The networks that are worth scoring."""


@dataclass(eq=False, repr=False)
class SemiSupervisedHandler(StatefulHandler):
    """The base of every method. A subclass declares its arguments as dataclass fields, registers its parts with `keep`,
    and returns named losses from `loss_terms`.

    Each step it appends unlabelled rows to the batch and perturbs all rows. After the one forward pass it hands the
    labelled rows back, so the user's loss, metrics and handlers see what they saw before. That is `widen`,
    `narrow` and `add_losses`. `attach` has a `SupervisedTrainer` call them, and `TrainingLoop` calls them in any loop.

    Args:
        unlabeled_loader: yields what the trainer's loader yields; labels in it are never read.
        perturb: any MONAI transform. The default suits normalised 2D and 3D input.
        feature_layer: the layer whose input is a case's features. The default is the last `Linear`, and with further
            inputs the last that the images reach.
        image_key: where a dictionary batch holds its images.
        seed: of the views. The default is torch's seed when training starts.
        task: what the outputs mean. The default is told from the trainer's loss and labels, at the first step.
        multi_label: a short way to give `task`: whether the outputs are independent findings.
        ema: the decay of an averaged copy of the student, kept only to be scored; 0 for none. The default is 0.9
            for a method that has no teacher.

    Attributes:
        tasks: the kinds of task that the method takes. `takes_findings = False` is short for `(MultiClass,)`.
        takes_committee: whether it learns from the fold networks of a cross-fitted run. Those are then trained on
            the labels alone; otherwise they are trained with this method.
        terms: the latest step's loss terms, by name.
        rows_trained: how many cases the student has trained on so far, on this rank. A case counts once in each
            step that draws it, however many views it gets.
    """

    default_ema: ClassVar[float] = 0.0
    tasks: ClassVar[tuple[type[Task], ...]] = (MultiClass, MultiLabel)
    takes_findings: ClassVar[bool] = True

    unlabeled_loader: Iterable[Any] | None
    perturb: Callable[..., Any] | None = None
    _: KW_ONLY
    feature_layer: str | None = None
    image_key: str = CommonKeys.IMAGE.value
    seed: int | None = None
    task: Task = None  # type: ignore[assignment]  # the first step settles it, before any method reads it
    multi_label: bool | None = None
    ema: Share | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "takes_findings" in vars(cls):
            cls.tasks = (MultiClass, MultiLabel) if cls.takes_findings else (MultiClass,)
        cls.takes_findings = MultiLabel in cls.tasks

    def __post_init__(self) -> None:
        StatefulHandler.__init__(self)
        for field in fields(self):
            if any(get_origin(kind) is Annotated for kind in (field.type, *get_args(field.type))):  # it has limits
                setattr(self, field.name, checked(field.name, field.type, getattr(self, field.name)))
        if self.perturb is None:
            self.perturb = default_perturbation()
        if self.task is not None:
            self._take(self.task)
        elif self.multi_label is not None:
            self._take(MultiLabel() if self.multi_label else MultiClass())
        if decay := self.default_ema if self.ema is None else self.ema:
            self.keep("average", EMATeacherHandler(decay))
        self.terms: dict[str, Tensor] = {}
        self.companions: dict[str, Companion] = {}
        self.rows_trained = 0
        self.takes_committee = False
        self.further_inputs = FurtherInputs()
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

    def trains_on_unlabeled(self, step: Step) -> bool:
        """Whether the student learns from this step's unlabelled rows. In a warm-up it may not."""
        return True

    def add_companion(self, name: str, companion: Companion) -> None:
        """Train `companion` beside this method. Checkpoints hold its state under `name`."""
        self.companions[name] = companion

    def candidates(self) -> dict[str, nn.Module]:
        """All networks to score besides the student: the companions' first, and then the method's own."""
        owners: list[Companion | SemiSupervisedHandler] = [*self.companions.values(), self]
        return {name: network for owner in owners for name, network in owner.networks().items()}

    def learn_from(self, committee: Sequence[nn.Module]) -> None:
        """Take the fold networks of a cross-fitted run, before the first step. Called only if `takes_committee`."""

    def rehearse(self) -> int:
        """Make this copy's first few steps typical, to time them. Returns how many more cases a run would score."""
        return 0

    def _take(self, task: Task) -> None:
        if not isinstance(task, self.tasks):
            given, *taken = (kind.name.replace("_", "-") for kind in [type(task), *self.tasks])
            raise InputError(
                f"{type(self).__name__} cannot train a {given} task, only {' or '.join(taken)}. Choose another method."
            )
        self.task, self.multi_label = task, isinstance(task, MultiLabel)

    def _settle_task(self, step: Step) -> None:
        """Refuse what no method can train, and tell the task from the loss and the labels unless it was given."""
        loss, labels = step.engine.loss_function, step.prepared[1]
        refuse_masks(labels)
        found: Task | None
        if isinstance(loss, Task):
            found = loss
        elif type(loss) in STOCK_LOSSES:
            found = STOCK_LOSSES[type(loss)]()
        else:
            with torch.no_grad(), _same_random_state(step.engine):  # a trial on a copy leaves training as it was
                view = step.view(0)
                prediction = step.infer(clean_copy(step.network).train(), view)
                found = recognize(loss, first_rows(prediction, step.labeled, len(view)), labels)
        if self.task is None:
            if found is None:
                raise InputError(
                    f"{type(self).__name__} cannot tell from the trainer's loss and labels what the outputs mean. Give "
                    "multi_label=False if they are the logits of one class a case, or multi_label=True if each is the "
                    "logit of a finding. Other tasks, such as regression, cannot be trained."
                )
            self._take(found)

    def attach_parts(self, engine: Engine, but: Container[str] = ()) -> None:
        for name, piece in self.pieces.items():
            if isinstance(piece, StatefulHandler) and name not in but:
                piece.attach(engine)

    def _first_step(self, engine: Any) -> Step:
        """Start the unlabelled loader, and find out what the network takes and what its outputs mean."""
        self.seed = torch.initial_seed() if self.seed is None else self.seed
        if self.unlabeled_loader is not None:
            self._unlabeled = endless(self.unlabeled_loader, engine.state.iteration - 1)
            with _same_random_state(engine):
                self.further_inputs = FurtherInputs.find(engine.state.batch, self.image_key, partial(prepare, engine))
        step = self._next_step(engine)
        self._settle_task(step)
        if self.further_inputs and self.feature_layer is None:
            with _same_random_state(engine):
                self.feature_layer = step.last_image_layer()
        self._tap = FeatureTap(step.network, self.feature_layer)
        return step

    def _next_step(self, engine: Any) -> Step:
        return Step(self, engine, self._unlabeled and next(self._unlabeled))

    def widen(self, engine: Any) -> Any:
        """Begin a step on `engine.state.batch`. Returns the batch for the forward pass, which has the method's rows."""
        self._step = step = self._first_step(engine) if self._tap is None else self._next_step(engine)
        for name, companion in self.companions.items():
            if name not in self.pieces:
                self.keep(name, companion).start(engine)
        return step.student_batch(self.student_input(step))

    def narrow(self, prediction: Any) -> Any:
        """Take what the network returned for that batch. Returns the same for the labelled rows."""
        assert self._tap is not None
        step = self._step
        device = step.images.device.type
        step.autocast = {"enabled": torch.is_autocast_enabled(device), "dtype": torch.get_autocast_dtype(device)}
        step.student = self._tap.read(prediction)
        if step.student.logits.shape[1] < self.task.min_classes:
            raise InputError(
                "The network has one output, and the softmax of one logit is always 1. Use a sigmoid loss with "
                "multi_label=True, or give the network one output for each class."
            )
        return first_rows(prediction, step.labeled, len(step.student_view))

    def add_losses(self, supervised: Tensor) -> Tensor:
        """Take the user's loss on the labelled rows. Returns the whole loss of the step."""
        step = self._step
        del self._step
        step.supervised = plain(supervised).float()
        if not self._built:
            self._built = True
            attached = set(self.pieces)
            with _same_random_state(step.engine):  # a resumed run builds at another step
                self.build(step)
            self.attach_parts(step.engine, but=attached)
        with torch.autocast(step.images.device.type, enabled=False):
            terms = self.loss_terms(step)
            for companion in self.companions.values():
                terms = terms | companion.loss_terms(step)
        self.rows_trained += len(step.images) if self.trains_on_unlabeled(step) else step.labeled
        self.terms = {name: term.detach() for name, term in {"supervised": step.supervised, **terms}.items()}
        return sum(terms.values(), step.supervised)

    def finish(self) -> None:
        """Take the hook off the network, and stop the unlabelled loader."""
        if self._tap is not None:
            self._tap.remove()
        self._tap = self._unlabeled = None

    def attach(self, engine: Engine) -> None:
        if not hasattr(engine, "prepare_batch"):
            raise InputError(
                f"{type(self).__name__} attaches only to MONAI's SupervisedTrainer. With Ignite, make loop = "
                "monai_dtsc.TrainingLoop(method, network, optimizer, loss_function, loader, max_epochs), and trainer = "
                "create_supervised_trainer(network, optimizer, loop.loss, model_fn=lambda *_: "
                "loop.forward(trainer.state.batch))."
            )
        self.attach_parts(engine)
        engine.add_event_handler(Events.ITERATION_STARTED, self._iteration_started)
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._forward_completed)
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self._loss_completed)
        engine.add_event_handler(Events.COMPLETED, self.finish)

    def _iteration_started(self, engine: Any) -> None:
        engine.state.batch = self.widen(engine)

    def _forward_completed(self, engine: Any) -> None:
        output = engine.state.output
        output[CommonKeys.PRED] = self.narrow(output[CommonKeys.PRED])
        engine.state.batch, output[CommonKeys.IMAGE] = self._step.batch, self._step.prepared[0]

    def _loss_completed(self, engine: Any) -> None:
        output = engine.state.output
        output[CommonKeys.LOSS] = self.add_losses(output[CommonKeys.LOSS])
        output.update(self.terms)

    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "seed": self.seed, "rows_trained": self.rows_trained, "parts": super().state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed, self.rows_trained = state["seed"], state.get("rows_trained", 0)
        super().load_state_dict(state["parts"])
