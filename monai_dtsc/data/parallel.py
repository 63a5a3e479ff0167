"""Mapping a function over many files, on the cores that this process may use."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from joblib import cpu_count
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

T = TypeVar("T")


def usable_cores() -> int:
    """Within affinity masks and container quotas, and shared between the ranks on this machine."""
    return max(1, cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def decoding_chunk(dims: int) -> int:
    """How many pictures, or volumes, are worth sending to a process."""
    return 64 if dims == 2 else 4


class _Mapped(Dataset):
    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.function, self.items = function, items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.function(self.items[index])


def parallel_map(
    function: Callable[[Any], T], items: Sequence[Any], workers: int | None, title: str, chunk: int = 64
) -> Iterator[T]:
    """In order, with a progress bar if it takes a while. `chunk` items are worth sending to a process."""
    if workers is None:
        workers = min(usable_cores(), 16, len(items) // chunk)
        if workers == 1:  # one process is no faster than none
            workers = 0
    mapped = _Mapped(function, items)
    loader = DataLoader(mapped, chunk, num_workers=workers, collate_fn=list, generator=torch.Generator())
    with tqdm(desc=title, total=len(items), delay=2, mininterval=1, leave=False) as bar:
        for results in loader:
            yield from results
            bar.update(len(results))
