"""Random access to all the cases of a loader, for methods that label a whole set at once."""

from collections.abc import Iterable, Sequence
from typing import Any

from monai.data import list_data_collate
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from monai_dtsc.errors import InputError


class Cases:
    """The cases behind a loader with a `dataset` that has a length, or in a list of batches."""

    def __init__(self, loader: Iterable[Any] | None, user: str) -> None:
        self.cases: Any = getattr(loader, "dataset", None)
        self.collate = getattr(loader, "collate_fn", list_data_collate)
        if isinstance(loader, Sequence):
            self.cases = [case for batch in loader for case in _rows(batch)]
        if not hasattr(self.cases, "__len__"):
            raise InputError(f"{user} goes through all cases, so each loader needs a dataset with a length.")

    def __len__(self) -> int:
        return len(self.cases)

    def batch(self, indices: Iterable[int]) -> Any:
        return self.collate([self.cases[int(index)] for index in indices])


def _rows(batch: Any) -> list[Any]:
    count = len(next(leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)))
    return [tree_map_only(Tensor, lambda rows, row=row: rows[row], batch) for row in range(count)]  # type: ignore[misc]
