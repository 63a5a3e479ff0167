"""Reading and replacing the images in whatever a user's loader yields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DistributedSampler

from monai_dtsc.errors import InputError
from monai_dtsc.networks.tap import plain
from monai_dtsc.transforms.layout import SPACING_KEY, spacing_of


def _image_key(batch: Any, key: str) -> Any:
    if not isinstance(batch, Mapping):
        return 0
    if key in batch:
        return key
    candidates = [name for name, value in batch.items() if isinstance(value, Tensor) and value.ndim >= 4]
    if len(candidates) != 1:
        raise InputError(f"A batch has no '{key}' among {list(batch)}. Set image_key to the key of its images.")
    return candidates[0]


def _stored_images(batch: Any, key: str) -> Tensor:
    return batch if isinstance(batch, Tensor) else batch[_image_key(batch, key)]


def images_of(batch: Any, key: str) -> Tensor:
    return plain(_stored_images(batch, key))


def _spacing(batch: Any, key: str) -> Tensor | None:
    if isinstance(batch, Mapping) and SPACING_KEY in batch:
        return batch[SPACING_KEY]
    return spacing_of(_stored_images(batch, key))


def joined_spacing(batches: Sequence[Any], key: str) -> Tensor | None:
    """The spacing of all the batches' rows. A batch that tells none is taken to be preprocessed as the other is."""
    spacings = [_spacing(batch, key) for batch in batches]
    told = next((spacing for spacing in spacings if spacing is not None), None)
    if told is None:
        return None
    return torch.cat(
        [
            told[:1].expand(len(images_of(batch, key)), -1) if spacing is None else spacing.to(told)
            for batch, spacing in zip(batches, spacings, strict=True)
        ]
    )


def labels_of(prepared: Sequence[Any]) -> Any:
    """The labels in what `prepare_batch` returned, without spare axes of length 1, and with -1 in place of NaN."""
    labels = plain(prepared[1])
    if not isinstance(labels, Tensor):
        return labels
    return (labels.flatten(1) if labels.ndim > 2 else labels).nan_to_num(-1)


def first_rows(prediction: Any, count: int, rows: int) -> Any:
    """What a network returned for `rows` cases, cut back to the first `count` of them."""
    return tree_map_only(Tensor, lambda tensor: tensor[:count] if tensor.shape[:1] == (rows,) else tensor, prediction)


def with_images(batch: Any, key: str, images: Tensor) -> Any:
    return {**batch, _image_key(batch, key): images} if isinstance(batch, Mapping) else [images, *batch[1:]]


def endless(loader: Iterable[Any], step: int) -> Iterator[Any]:
    """The loader's batches, over and over. One that can `seek` starts at `step`."""
    if hasattr(loader, "seek"):
        loader.seek(step)
    while True:
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler):
            sampler.set_epoch(step)
        start = step
        for batch in loader:
            step += 1
            yield batch
        if step == start:
            raise InputError(
                "unlabeled_loader yields nothing. Check its dataset, and drop_last against its batch size."
            )
