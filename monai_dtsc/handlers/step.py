"""One training step, as a method sees it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from monai_dtsc.errors import InputError
from monai_dtsc.handlers.clock import progress
from monai_dtsc.handlers.inputs.batches import (
    image_place,
    images_of,
    infer,
    joined_spacing,
    labels_of,
    prepare,
    with_entries,
)
from monai_dtsc.handlers.inputs.further import Columns, FurtherInputs, select
from monai_dtsc.networks import FeatureTap, Output, SlicePooling, clean_copy, frozen_statistics, unwrap
from monai_dtsc.networks.tap import feature_reader
from monai_dtsc.networks.volumes import repeat_slices
from monai_dtsc.seeds import derive_seed
from monai_dtsc.transforms import make_view
from monai_dtsc.transforms.layout import Layout


class StepOptions(Protocol):
    """The arguments of a method that its steps read."""

    perturb: Callable[..., Any] | None
    feature_layer: str | None
    image_key: str
    seed: int | None
    further_inputs: FurtherInputs


class Step:
    """What a method sees of one step.

    Attributes:
        images: the labelled rows and then the unlabelled ones, before any perturbation.
        layout: their axes and spacing.
        labeled: how many rows are labelled.
        all_rows, labeled_rows, unlabeled_rows: slices of `images`.
        progress: the share of the run that is done.
        student_view: the method's `student_input`: view 0 of all rows, unless it says otherwise.
        student: the student's logits and features for those rows.
        network: the student, without its wrappers.
        supervised: the user's own loss on the labelled rows. A method may replace it.
    """

    student_view: Tensor
    student: Output
    supervised: Tensor

    def __init__(self, method: StepOptions, engine: Any, unlabeled: Any) -> None:
        self.engine, self.batch, self._method = engine, engine.state.batch, method
        self.progress = progress(engine)
        self.seed = derive_seed(method.seed or 0, engine.state.iteration)
        self.autocast: dict[str, Any] = {"enabled": False}  # the trainer's is known after its forward pass
        self.network = unwrap(engine.network)
        self.labeled = len(images_of(self.batch, method.image_key))
        self.all_rows, self.labeled_rows = slice(None), slice(self.labeled)
        self.unlabeled_rows = slice(self.labeled, None)
        self._further = WeakIdKeyDictionary()  # from images to the further inputs of the cases that they show
        self.images, self.layout = self.joined([batch for batch in (self.batch, unlabeled) if batch is not None])

    def joined(self, batches: Sequence[Any]) -> tuple[Tensor, Layout]:
        """The images of a labelled and an unlabelled batch, on the device, and their layout."""
        images = [images_of(batch, self._method.image_key) for batch in batches]
        if images[0].shape[1:] != images[-1].shape[1:] and any(
            isinstance(module, SlicePooling) for module in self.network.modules()
        ):
            images = [repeat_slices(rows, max(each.shape[-1] for each in images)) for rows in images]
        if images[0].shape[1:] != images[-1].shape[1:]:
            raise InputError(
                f"Labelled cases have shape {tuple(images[0].shape[1:])} and unlabelled ones "
                f"{tuple(images[-1].shape[1:])}. Give both loaders the same preprocessing."
            )
        joined = torch.cat([rows.to(self.engine.state.device, non_blocking=True).float() for rows in images])
        layout = Layout.taken_by(self.network, joined)
        if not (layout.bags or layout.channels_last):  # or an affine would describe other axes
            layout = replace(layout, spacing=joined_spacing(batches, self._method.image_key))
        if self._method.further_inputs:
            self._further[joined] = self._method.further_inputs.joined(batches, self._method.image_key)
        return joined, layout

    def showing(self, images: Tensor, *rows: slice) -> Tensor:
        """Return `images`, noted as showing these rows of the step, so that each gets its own further inputs.

        The step's own views are noted already. Use this for images that were computed from them.
        """
        if self._method.further_inputs:
            self._further[images] = select(self._further[self.images], rows)
        return images

    def _same_cases(self, images: Tensor, source: Tensor) -> Tensor:
        if source in self._further:
            self._further[images] = self._further[source]
        return images

    def _further_inputs(self, images: Tensor) -> Columns:
        if not self._method.further_inputs:
            return {}
        columns = self._further.get(images)
        if columns is None or any(len(column) != len(images) for column in columns.values()):
            raise InputError(
                f"The network takes further inputs, so {type(self._method).__name__} must say which cases its own "
                "images show, as in step.showing(images, step.unlabeled_rows)."
            )
        return columns

    def _batch_of(self, images: Tensor) -> Any:
        """The labelled batch, with these images and their further inputs in place of its own."""
        place = image_place(self.batch, self._method.image_key)
        return with_entries(self.batch, {place: images, **self._further_inputs(images)})

    def student_batch(self, images: Tensor) -> Any:
        """Make `images` the student's view, and return their batch. Unless they are noted otherwise, they show the
        labelled rows once, and then the unlabelled rows any number of times."""
        self.student_view, unlabeled = images, len(self.images) - self.labeled
        if unlabeled and images not in self._further:
            views = (len(images) - self.labeled) // unlabeled
            self.showing(images, self.labeled_rows, *[self.unlabeled_rows] * views)
        return self._batch_of(images)

    def mix(self, images: Tensor, partner: Tensor, own: float) -> Tensor:
        """MixUp: the share `own` of each row, and the rest of its partner. Further inputs are mixed alike, but for
        whole numbers and text, which stay the row's own."""

        def mixed(rows: Any) -> Any:
            return rows[partner].lerp(rows, own) if torch.is_tensor(rows) and rows.is_floating_point() else rows

        result = mixed(images)
        self._further[result] = {place: mixed(column) for place, column in self._further_inputs(images).items()}
        return result

    @cached_property
    def prepared(self) -> Any:
        """The labelled batch, as the trainer's own `prepare_batch` gives it."""
        return self.prepare(self.batch)

    @property
    def labels(self) -> Tensor:
        return labels_of(self.prepared)

    def prepare(self, batch: Any) -> Any:
        return prepare(self.engine, batch)

    @property
    def labeled_images(self) -> Tensor:
        return self.showing(self.images[self.labeled_rows], self.labeled_rows)

    def seed_for(self, *purpose: int | str) -> int:
        return derive_seed(self.seed, *purpose)

    def view(
        self,
        number: int,
        perturb: Callable[..., Any] | None = None,
        images: Tensor | None = None,
        layout: Layout | None = None,
    ) -> Tensor:
        """All rows, perturbed. Views with different numbers are independent; the same number gives the same view.

        `images` takes the place of the step's rows. Without their `layout`, they have that of its first rows.
        """
        perturb = perturb or self._method.perturb
        assert perturb is not None
        images = self.images if images is None else images
        view = make_view(perturb, images, self.seed_for(number), layout or self.layout.rows(slice(len(images))))
        return self._same_cases(view, images)

    def labeled_view(self, number: int) -> Tensor:
        return self.view(derive_seed("labeled", number), images=self.labeled_images)

    def unlabeled_view(self, number: int) -> Tensor:
        rows = self.unlabeled_rows
        images = self.showing(self.images[rows], rows)
        return self.view(derive_seed("unlabeled", number), images=images, layout=self.layout.rows(rows))

    def infer(self, network: nn.Module, images: Tensor) -> Any:
        """What any network returns, with the trainer's own `prepare_batch`, inferer and precision."""
        # Some versions of torch reuse weights that were cast without gradients, and later passes then train nothing.
        with torch.autocast(images.device.type, **self.autocast, cache_enabled=torch.is_grad_enabled()):
            return infer(self.engine, network, self._batch_of(images))

    def run(self, network: nn.Module, images: Tensor, track: bool = True) -> Output:
        """The logits and features from one more pass of any network.

        Unless `track`, it leaves the running statistics of batch norm alone.
        """
        with (
            FeatureTap(network, self._method.feature_layer) as tap,
            nullcontext() if track else frozen_statistics(network),
        ):
            return tap.read(self.infer(network, images))

    def last_image_layer(self) -> str | None:
        """The name of the last `Linear` that the images reach. Later ones may read only further inputs."""
        network, reached = clean_copy(self.network).requires_grad_(False), [None]

        def note(name: Any, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs[0].requires_grad:
                reached.append(name)

        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(partial(note, name))
        self.infer(network, self._same_cases(self.images.detach().requires_grad_(), self.images))
        return reached[-1]

    def read_out(self, features: Tensor) -> Tensor:
        """The student's logits for other features."""
        _, layer = feature_reader(self.network, self._method.feature_layer)
        if not isinstance(layer, nn.Linear) or layer.out_features != self.student.logits.shape[1]:
            raise InputError(
                f"{type(self._method).__name__} needs feature_layer to be the Linear that gives the logits."
            )
        return F.linear(features, layer.weight, layer.bias)

    def slope(self, network: nn.Module, images: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """The gradient, with respect to `images`, of a loss of the logits. No parameter gets one."""
        images = self._same_cases(images.detach().requires_grad_(), images)
        scale = len(images) * 1024.0  # or it underflows in float16
        (gradient,) = torch.autograd.grad(scale * loss(self.run(network, images, track=False).logits), images)
        return gradient.nan_to_num(0, 0, 0) / scale
