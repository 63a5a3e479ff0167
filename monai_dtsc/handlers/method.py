"""The wiring between a semi-supervised method and an unmodified `SupervisedTrainer`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from monai.utils import CommonKeys
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from monai_dtsc.errors import InputError
from monai_dtsc.handlers.batches import endless, images_of, with_images
from monai_dtsc.handlers.clock import progress
from monai_dtsc.handlers.part import Part
from monai_dtsc.handlers.teacher import EMATeacherHandler
from monai_dtsc.losses import MultiLabel, Task
from monai_dtsc.networks import FeatureTap, Output, SlicePooling, frozen_statistics, unwrap
from monai_dtsc.networks.tap import plain
from monai_dtsc.networks.volumes import repeat_slices
from monai_dtsc.seeds import derive_seed
from monai_dtsc.storage import FORMAT
from monai_dtsc.transforms import default_perturbation, make_view


class Step:
    """What a method sees of one step.

    Attributes:
        images: the labelled rows and then the unlabelled ones, before any perturbation.
        labeled: how many rows are labelled.
        progress: the share of the run that is done.
        student_view: view 0 of all rows.
        student: the student's logits and features for that view.
        network: the student, without its wrappers.
        supervised: the user's own loss on the labelled rows. A method may replace it.
    """

    student: Output
    supervised: Tensor

    def __init__(self, method: "SemiSupervisedHandler", engine: Any, unlabeled: Any) -> None:
        self.engine, self.batch, self._method = engine, engine.state.batch, method
        self.progress = progress(engine)
        self.seed = derive_seed(method.seed or 0, engine.state.iteration)
        self.autocast: dict[str, Any] = {}
        images = [images_of(batch, method.image_key) for batch in (self.batch, unlabeled) if batch is not None]
        self.network = unwrap(engine.network)
        if images[0].shape[1:] != images[-1].shape[1:] and any(
            isinstance(module, SlicePooling) for module in self.network.modules()
        ):
            images = [repeat_slices(rows, max(each.shape[-1] for each in images)) for rows in images]
        if images[0].shape[1:] != images[-1].shape[1:]:
            raise InputError(
                f"Labelled cases have shape {tuple(images[0].shape[1:])} and unlabelled ones "
                f"{tuple(images[-1].shape[1:])}. Give both loaders the same preprocessing."
            )
        self.labeled = len(images[0])
        self.images = torch.cat([rows.to(engine.state.device, non_blocking=True).float() for rows in images])
        self.student_view = self.view(0)

    @cached_property
    def labels(self) -> Tensor:
        return plain(self.engine.state.output[CommonKeys.LABEL])

    def prepare(self, batch: Any) -> Any:
        engine = self.engine
        return engine.prepare_batch(batch, engine.state.device, engine.non_blocking, **engine.to_kwargs)

    def view(self, number: int, perturb: Callable[..., Any] | None = None) -> Tensor:
        """All rows, perturbed. Views with different numbers are independent; the same number gives the same view."""
        with torch.autocast(self.images.device.type, enabled=False):
            return make_view(perturb or self._method.perturb, self.images, derive_seed(self.seed, number))

    def run(self, network: nn.Module, images: Tensor, track: bool = True) -> Output:
        """One more pass of any network, with the trainer's own `prepare_batch`, inferer and precision.

        Unless `track`, it leaves the running statistics of batch norm alone.
        """
        inputs, _, *rest = self.prepare(with_images(self.batch, self._method.image_key, images))
        args, kwargs = rest or ((), {})
        with (
            FeatureTap(network, self._method.feature_layer) as tap,
            torch.autocast(images.device.type, **self.autocast),
            nullcontext() if track else frozen_statistics(network),
        ):
            return tap.read(self.engine.inferer(inputs, network, *args, **kwargs))

    def slope(self, network: nn.Module, images: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """The gradient, with respect to `images`, of a loss of the logits. No parameter gets one."""
        images = images.detach().requires_grad_()
        scale = len(images) * 1024.0  # or it underflows in float16
        return (
            torch.autograd.grad(scale * loss(self.run(network, images, track=False).logits), images)[0].nan_to_num(
                0, 0, 0
            )
            / scale
        )


class SemiSupervisedHandler(Part):
    """The base of every method. A subclass registers its parts with `keep`, and returns named losses from `loss_terms`.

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

    default_ema = 0.0
    takes_findings = True

    def __init__(
        self,
        unlabeled_loader: Iterable[Any] | None,
        perturb: Callable[..., Any] | None = None,
        *,
        feature_layer: str | None = None,
        image_key: str = CommonKeys.IMAGE.value,
        seed: int | None = None,
        multi_label: bool | None = None,
        ema: float | None = None,
    ) -> None:
        super().__init__()
        self.unlabeled_loader = unlabeled_loader
        self.perturb = default_perturbation() if perturb is None else perturb
        self.feature_layer, self.image_key, self.seed = feature_layer, image_key, seed
        self.multi_label = multi_label
        if multi_label is not None:
            self._choose_task(multi_label)
        if decay := self.default_ema if ema is None else ema:
            self.keep("average", EMATeacherHandler(decay))
        self.terms: dict[str, Tensor] = {}
        self._built = False
        self._tap: FeatureTap | None = None
        self._unlabeled: Iterator[Any] | None = None

    def build(self, step: Step) -> None:
        """Make whatever depends on the network. Called once, before the first `loss_terms`."""

    def loss_terms(self, step: Step) -> dict[str, Tensor]:
        """The weighted terms to add to the supervised loss, by name."""
        raise NotImplementedError

    def networks(self) -> dict[str, nn.Module]:
        """The networks, besides the student, that are worth scoring."""
        return {"average": self.pieces["average"].network} if "average" in self.pieces else {}

    def _choose_task(self, multi_label: bool) -> None:
        if multi_label and not self.takes_findings:
            raise InputError(
                f"{type(self).__name__} is for one class a case, and this data is multi-label. Choose another method."
            )
        self.multi_label, self.task = multi_label, Task.of(multi_label)

    def attach(self, engine: Engine) -> None:
        for piece in self.pieces.values():
            if isinstance(piece, Part):
                piece.attach(engine)
        engine.add_event_handler(Events.ITERATION_STARTED, self._widen)
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._narrow)
        engine.add_event_handler(IterationEvents.LOSS_COMPLETED, self._add_losses)
        engine.add_event_handler(Events.COMPLETED, self._finish)

    def _widen(self, engine: Any) -> None:
        if self._tap is None:
            self._tap = FeatureTap(unwrap(engine.network), self.feature_layer)
            self.seed = torch.initial_seed() if self.seed is None else self.seed
            if self.multi_label is None:
                self._choose_task(isinstance(engine.loss_function, nn.BCEWithLogitsLoss | MultiLabel))
            if self.unlabeled_loader is not None:
                self._unlabeled = endless(self.unlabeled_loader, engine.state.iteration - 1)
        self._step = step = Step(self, engine, self._unlabeled and next(self._unlabeled))
        engine.state.batch = with_images(step.batch, self.image_key, step.student_view)

    def _narrow(self, engine: Any) -> None:
        assert self._tap is not None
        step, output = self._step, engine.state.output
        step.student = self._tap.read(output[CommonKeys.PRED])
        rows = len(step.images)
        output[CommonKeys.PRED] = tree_map_only(
            Tensor,
            lambda tensor: tensor[: step.labeled] if tensor.shape[:1] == (rows,) else tensor,
            output[CommonKeys.PRED],
        )
        engine.state.batch = step.batch
        output[CommonKeys.IMAGE] = step.prepare(step.batch)[0]

    def _add_losses(self, engine: Any) -> None:
        step, output = self._step, engine.state.output
        del self._step
        device = step.images.device.type
        step.autocast = {"enabled": torch.is_autocast_enabled(device), "dtype": torch.get_autocast_dtype(device)}
        step.supervised = plain(output[CommonKeys.LOSS]).float()
        if not self._built:
            self._built = True
            with torch.random.fork_rng(
                [step.images.device] * step.images.is_cuda
            ):  # a resumed run builds at another step
                self.build(step)
        with torch.autocast(device, enabled=False):
            terms = self.loss_terms(step)
        output[CommonKeys.LOSS] = sum(terms.values(), step.supervised)
        self.terms = {name: term.detach() for name, term in {"supervised": step.supervised, **terms}.items()}
        output.update(self.terms)

    def _finish(self) -> None:
        if self._tap is not None:
            self._tap.remove()
        self._tap = self._unlabeled = None

    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "seed": self.seed, "parts": super().state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seed = state["seed"]
        super().load_state_dict(state["parts"])
