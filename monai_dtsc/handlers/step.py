"""One training step, as a method sees it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from monai_dtsc.errors import InputError
from monai_dtsc.handlers.batches import images_of, joined_spacing, labels_of, with_images
from monai_dtsc.handlers.clock import progress
from monai_dtsc.networks import FeatureTap, Output, SlicePooling, frozen_statistics, unwrap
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


class Step:
    """What a method sees of one step.

    Attributes:
        images: the labelled rows and then the unlabelled ones, before any perturbation.
        layout: their axes and spacing.
        labeled: how many rows are labelled.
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
        return joined, layout

    @cached_property
    def prepared(self) -> Any:
        """The labelled batch, as the trainer's own `prepare_batch` gives it."""
        return self.prepare(self.batch)

    @property
    def labels(self) -> Tensor:
        return labels_of(self.prepared)

    def prepare(self, batch: Any) -> Any:
        engine = self.engine
        return engine.prepare_batch(batch, engine.state.device, engine.non_blocking, **engine.to_kwargs)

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
        return make_view(perturb, images, self.seed_for(number), layout or self.layout.rows(slice(len(images))))

    def labeled_view(self, number: int) -> Tensor:
        return self.view(derive_seed("labeled", number), images=self.images[: self.labeled])

    def unlabeled_view(self, number: int) -> Tensor:
        rows = slice(self.labeled, None)
        return self.view(derive_seed("unlabeled", number), images=self.images[rows], layout=self.layout.rows(rows))

    def infer(self, network: nn.Module, images: Tensor) -> Any:
        """What any network returns, with the trainer's own `prepare_batch`, inferer and precision."""
        inputs, _, *rest = self.prepare(with_images(self.batch, self._method.image_key, images))
        args, kwargs = rest or ((), {})
        # Some versions of torch reuse weights that were cast without gradients, and later passes then train nothing.
        with torch.autocast(images.device.type, **self.autocast, cache_enabled=torch.is_grad_enabled()):
            return self.engine.inferer(inputs, network, *args, **kwargs)

    def run(self, network: nn.Module, images: Tensor, track: bool = True) -> Output:
        """The logits and features from one more pass of any network.

        Unless `track`, it leaves the running statistics of batch norm alone.
        """
        with (
            FeatureTap(network, self._method.feature_layer) as tap,
            nullcontext() if track else frozen_statistics(network),
        ):
            return tap.read(self.infer(network, images))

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
        images = images.detach().requires_grad_()
        scale = len(images) * 1024.0  # or it underflows in float16
        (gradient,) = torch.autograd.grad(scale * loss(self.run(network, images, track=False).logits), images)
        return gradient.nan_to_num(0, 0, 0) / scale
