"""Random access to all the cases of a loader, for methods that label a whole set at once."""

from collections.abc import Iterable, Sequence
from typing import Any

from monai.data import list_data_collate
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from monai_dtsc.errors import InputError


def _drawn_from(loader: DataLoader, user: str) -> Any:
    """The indices that the loader can draw. The rest of its dataset may be validation or test cases."""
    sampler = loader.sampler if loader.batch_size else None
    if isinstance(sampler, SubsetRandomSampler):
        return sampler.indices
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0]
    if isinstance(sampler, SequentialSampler | RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, DistributedSampler):
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    raise InputError(f"{user} cannot tell which cases a loader's sampler draws. Give it a Subset and a batch_size.")


class Cases:
    """The cases behind a loader with a `dataset` that has a length, or in a list of batches."""

    def __init__(self, loader: Iterable[Any] | None, user: str) -> None:
        self.cases: Any = getattr(loader, "dataset", None)
        self.collate = getattr(loader, "collate_fn", list_data_collate)
        if isinstance(loader, Sequence):
            self.cases = [case for batch in loader for case in _rows(batch)]
        if not hasattr(self.cases, "__len__"):
            raise InputError(f"{user} goes through all cases, so each loader needs a dataset with a length.")
        if isinstance(loader, DataLoader):
            self.cases = Subset(self.cases, _drawn_from(loader, user))

    def __len__(self) -> int:
        return len(self.cases)

    def batch(self, indices: Iterable[int]) -> Any:
        return self.collate([self.cases[int(index)] for index in indices])


def _rows(batch: Any) -> list[Any]:
    count = len(next(leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)))
    return [tree_map_only(Tensor, lambda rows, row=row: rows[row], batch) for row in range(count)]  # type: ignore[misc]
