"""Our reading of a case as the first step of a MONAI pipeline, and the steps that a user adds after it."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import Compose, LoadImaged, MapTransform, Randomizable
from torch import Tensor

from monai_dtsc.errors import InputError
from monai_dtsc.networks.tap import plain
from monai_dtsc.transforms.preprocess import Preprocess


class ReadCased(MapTransform):
    """The dictionary form of `Preprocess`: from a file's path to a tensor of one size, with values from 0 to 1."""

    def __init__(self, keys: KeysCollection, preprocess: Preprocess) -> None:
        super().__init__(keys)
        self.preprocess = preprocess

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        changed = dict(data)
        for key in self.key_iterator(changed):
            changed[key] = self.preprocess(changed[key])
        return changed


def steps_of(transform: Callable[..., Any] | None) -> list[Any]:
    """The transforms in a pipeline, in order."""
    if type(transform) is Compose:
        return [step for inner in transform.transforms for step in steps_of(inner)]
    return [] if transform is None else [transform]


def check_reading(transform: Callable[..., Any] | None, preprocess: Preprocess) -> None:
    """Cases are read ahead of the pipeline, so its `ReadCased` must say how they really are."""
    if any(isinstance(step, ReadCased) and step.preprocess != preprocess for step in steps_of(transform)):
        raise InputError("preprocessing: ReadCased follows the training keys, such as image_size. Set those instead.")


def after_reading(transform: Callable[..., Any] | None) -> Compose | None:
    """The steps of a bundle's `preprocessing` that follow the reading. None if there are none."""
    steps = [step for step in steps_of(transform) if not isinstance(step, ReadCased)]
    for step in steps:
        if isinstance(step, LoadImaged):
            raise InputError("preprocessing: cases are already read, by ReadCased. Remove LoadImaged.")
        if isinstance(step, Randomizable):
            raise InputError(f"preprocessing: {type(step).__name__} is random. Move it to the entry perturb.")
    return Compose(steps) if steps else None


def transform_cases(transform: Callable[..., Any] | None, batch: Tensor) -> Tensor:
    """Apply a dictionary transform to each case of a batch."""
    if transform is None:
        return batch
    return torch.stack([plain(torch.as_tensor(transform({"image": case})["image"])) for case in batch]).float()
