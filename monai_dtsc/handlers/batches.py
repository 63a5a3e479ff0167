"""Reading and replacing the images in whatever a user's loader yields."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler

from monai_dtsc.errors import InputError
from monai_dtsc.networks.tap import plain


def _image_key(batch: Any, key: str) -> Any:
    if not isinstance(batch, Mapping):
        return 0
    if key in batch:
        return key
    candidates = [name for name, value in batch.items() if isinstance(value, Tensor) and value.ndim >= 4]
    if len(candidates) != 1:
        raise InputError(f"A batch has no '{key}' among {list(batch)}. Set image_key to the key of its images.")
    return candidates[0]


def images_of(batch: Any, key: str) -> Tensor:
    return plain(batch if isinstance(batch, Tensor) else batch[_image_key(batch, key)])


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
