"""Reading and replacing the images in whatever a user's loader yields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DistributedSampler

from monai_dtsc.errors import InputError
from monai_dtsc.networks.tap import plain
from monai_dtsc.transforms.layout import SPACING_KEY, spacing_of

Place = tuple[Any, ...]  # the keys and positions that lead to an entry of a batch


def _image_key(batch: Any, key: str) -> Any:
    if not isinstance(batch, Mapping):
        return 0
    if key in batch:
        return key
    candidates = [name for name, value in batch.items() if isinstance(value, Tensor) and value.ndim >= 4]
    if len(candidates) != 1:
        raise InputError(f"A batch has no '{key}' among {list(batch)}. Set image_key to the key of its images.")
    return candidates[0]


def image_place(batch: Any, key: str) -> Place:
    if not isinstance(batch, Mapping | list | tuple):
        return ()
    outer = _image_key(batch, key)
    return (outer, *image_place(batch[outer], key))


def _stored_images(batch: Any, key: str) -> Tensor:
    return reduce(getitem, image_place(batch, key), batch)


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


def _with_entry(batch: Any, place: Place, value: Any) -> Any:
    if not place:
        return value
    changed: Any = dict(batch) if isinstance(batch, Mapping) else list(batch)
    changed[place[0]] = _with_entry(batch[place[0]], place[1:], value)
    return batch._make(changed) if hasattr(batch, "_make") else changed  # a named tuple keeps its names


def with_entries(batch: Any, entries: Mapping[Place, Any]) -> Any:
    """A copy of the batch with other entries in these places."""
    for place, value in entries.items():
        batch = _with_entry(batch, place, value)
    return batch


def prepare(engine: Any, batch: Any) -> Any:
    """The batch as the trainer's own `prepare_batch` gives it."""
    return engine.prepare_batch(batch, engine.state.device, engine.non_blocking, **engine.to_kwargs)


def infer(engine: Any, network: nn.Module, batch: Any) -> Any:
    """What any network returns for the batch, with the trainer's own `prepare_batch` and inferer."""
    inputs, _, *rest = prepare(engine, batch)
    args, kwargs = rest or ((), {})
    return engine.inferer(inputs, network, *args, **kwargs)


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
