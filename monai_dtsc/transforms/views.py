"""Applying any transform to a batch so that the result depends only on a seed and the row."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from monai.transforms import Compose, MapTransform, Randomizable
from torch import Tensor

from monai_dtsc import ranks
from monai_dtsc.networks.tap import plain
from monai_dtsc.seeds import derive_seed
from monai_dtsc.transforms.layout import Layout, spacing_of
from monai_dtsc.transforms.perturb import BatchPerturbation, Draws


def _leaves(transform: Any) -> Iterator[Any]:
    if isinstance(transform, Compose):
        for inner in transform.transforms:
            yield from _leaves(inner)
    else:
        yield transform


@torch.no_grad()
def make_view(transform: Callable[..., Any], batch: Tensor, seed: int, layout: Layout | None = None) -> Tensor:
    """Our perturbations run on the whole batch. Any other transform, array or dictionary, runs case by case.

    Without a `layout`, the batch is (rows, channels, *space), and a `MetaTensor`'s affine gives its spacing.
    """
    layout, batch = layout or Layout(spacing=spacing_of(batch)), plain(batch)
    if isinstance(transform, BatchPerturbation):
        with torch.autocast(batch.device.type, enabled=False):
            standard = layout.standard(batch)
            return layout.restore(transform.perturb(standard, Draws(seed, standard, layout.spacing)), batch)
    if type(transform) is Compose and all(not isinstance(leaf, MapTransform) for leaf in _leaves(transform)):
        for place, inner in enumerate(transform.transforms):
            batch = make_view(inner, batch, derive_seed(seed, place), layout)
        return batch
    leaves = list(_leaves(transform))
    if any(isinstance(leaf, BatchPerturbation) for leaf in leaves):
        raise ValueError("RandBatch transforms can only be combined with array transforms, in a plain Compose.")
    key = next((leaf.keys[0] for leaf in leaves if isinstance(leaf, MapTransform)), None)
    views = []
    for row, case in enumerate(batch):
        if isinstance(transform, Randomizable):
            transform.set_random_state(derive_seed(seed, row * ranks.world_size() + ranks.rank()))
        view = transform(case.clone()) if key is None else transform({key: case.clone()})[key]  # some work in place
        views.append(plain(torch.as_tensor(view)))
    return torch.stack(views).to(batch)
