"""Batches from the cache. Which cases a batch holds is a function of the seed and the step alone."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from monai_dtsc import ranks
from monai_dtsc.data.cache import read_cached
from monai_dtsc.errors import InputError
from monai_dtsc.seeds import derive_seed
from monai_dtsc.transforms.dictionary import after_reading, transform_cases
from monai_dtsc.transforms.layout import SPACING_KEY
from monai_dtsc.transforms.preprocess import to_unit

RESIDENT_SHARE = 0.15  # of a GPU's free memory, for each dataset
BATCH_VALUES = 2**20  # on a CPU, batches that stay in its cache are the fastest


class CaseDataset(Dataset):
    """Cached cases, as {"image", "index"} and "label" if `labels` is given. A list of indices gives a whole batch.

    If `spacing` is given, each case also carries it, so that its views are rotated without being stretched.
    """

    def __init__(
        self,
        segments: np.ndarray,
        slots: np.ndarray,
        labels: Tensor | None = None,
        spacing: Sequence[float] | None = None,
    ) -> None:
        self.segments, self.slots, self.labels, self.spacing = segments, slots, labels, spacing
        self.transform: Callable[..., Any] | None = None  # see with_transform
        self.gpu: torch.device | None = None  # where a StepLoader may keep its pixels

    def __len__(self) -> int:
        return len(self.slots)

    def _stored(self, rows: Any) -> Tensor:
        return torch.from_numpy(read_cached(self.segments[rows], self.slots[rows]))

    def _batch(self, rows: Any, stored: Tensor) -> dict[str, Tensor]:
        batch = {"image": transform_cases(self.transform, to_unit(stored)), "index": torch.tensor(rows)}
        if self.spacing is not None:
            batch[SPACING_KEY] = torch.tensor(self.spacing).repeat(len(rows), 1)
        return batch if self.labels is None else batch | {"label": self.labels[batch["index"]]}

    def __getitem__(self, index: int | Sequence[int] | np.ndarray) -> dict[str, Tensor]:
        rows = np.atleast_1d(index)
        batch = self._batch(rows, self._stored(rows))
        return batch if np.ndim(index) else {key: value[0] for key, value in batch.items()}

    def on_device(self, batches: Iterator[list[int]]) -> Iterator[dict[str, Tensor]] | None:
        """These batches from a copy of all pixels on the GPU. None if there is no GPU to use, or no room on it."""
        if self.gpu is None:
            return None
        first = self._stored([0])
        if first.nbytes * len(self) > RESIDENT_SHARE * torch.cuda.mem_get_info(self.gpu)[0]:
            return None
        pixels = first.new_empty(len(self), *first.shape[1:], device=self.gpu)
        for rows in self.in_order(max(1, 2**27 // first.nbytes)):
            pixels[rows.start : rows.stop] = self._stored(rows)
        return (self._batch(rows, torch.stack([pixels[row] for row in rows])) for rows in batches)

    def in_order(self, batch_size: int) -> list[range]:
        return [range(start, min(start + batch_size, len(self))) for start in range(0, len(self), batch_size)]


def with_transform(data: CaseDataset, transform: Callable[..., Any] | None) -> CaseDataset:
    """The same cases, passed through a MONAI dictionary transform. Its `ReadCased` is served from the cache."""
    changed = copy.copy(data)
    changed.transform = after_reading(transform)
    return changed


def batch_size_for(shape: Iterable[int], device: torch.device) -> int:
    """For predicting on cases of this shape."""
    return int(np.clip(BATCH_VALUES * (1 if device.type == "cpu" else 16) // np.prod(list(shape)), 1, 64))


class OrderedLoader:
    """Yields each case once, in order.

    Args:
        dataset: the cases.
        device: where they will be predicted on, which sets the size of a batch.
        shared: whether each rank takes only its own share of the cases. With more ranks than cases, each takes all.
    """

    def __init__(self, dataset: CaseDataset, device: torch.device, shared: bool = True) -> None:
        self.dataset, rows = dataset, np.arange(len(dataset))
        if shared and len(dataset) >= ranks.world_size():
            rows = np.array_split(rows, ranks.world_size())[ranks.rank()]
        size = batch_size_for(dataset[0]["image"].shape[1:], device) if len(dataset) else 1
        self._batches = [rows[start : start + size] for start in range(0, len(rows), size)]

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return (self.dataset[rows] for rows in self._batches)


@lru_cache(maxsize=1024)
def _shuffled(size: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size).astype(np.int32)


class StepLoader:
    """An endless loader that draws every case before it repeats one. Each rank gets its share of each batch.

    Args:
        dataset: ours, or any that gives dictionaries.
        batch_size: over all ranks.
        seed: of the order.
        balance: from 0, which draws the classes as they come, to 1, where they take turns. At 0.5 a class is drawn by
            the square root of its size. It applies to our own single-label datasets.
        workers: processes that prepare batches. They do not change the result.
    """

    def __init__(self, dataset: Any, batch_size: int, seed: int = 0, balance: float = 0, workers: int = 0) -> None:
        if batch_size % ranks.world_size():
            raise InputError(
                f"A batch of {batch_size} cannot be shared by {ranks.world_size()} processes. "
                "Change labeled_batch and unlabeled_batch."
            )
        self.dataset, self.batch_size, self.seed, self.workers, self._start = dataset, batch_size, seed, workers, 0
        labels = getattr(dataset, "labels", None)
        self._strata = [np.arange(len(dataset))]
        if balance and labels is not None and labels.ndim == 1:
            self._strata = [np.flatnonzero(labels == label) for label in labels.unique()]
        sizes = np.array([len(stratum) for stratum in self._strata])
        self._turns = np.rint(4 * (sizes / max(1, sizes.min())) ** (1 - balance)).astype(int).tolist()
        # A round spreads each stratum's turns evenly: (place in the round, stratum, its turn).
        self._round = sorted(((k + 0.5) / n, number, k) for number, n in enumerate(self._turns) for k in range(n))

    def seek(self, step: int) -> None:
        """Make the next iteration start at `step`, counted from 0."""
        self._start = step

    def indices(self, step: int) -> list[int]:
        cases = []
        for row in range(ranks.rank(), self.batch_size, ranks.world_size()):
            rounds, slot = divmod(step * self.batch_size + row, len(self._round))
            _, number, turn = self._round[slot]
            stratum = self._strata[number]
            cycle, place = divmod(rounds * self._turns[number] + turn, len(stratum))
            cases.append(int(stratum[_shuffled(len(stratum), derive_seed(self.seed, number, cycle))[place]]))
        return cases

    def __iter__(self) -> Iterator[Any]:
        batches = map(self.indices, count(self._start))
        order: dict[str, Any] = {"batch_sampler": batches}
        if isinstance(self.dataset, CaseDataset):
            if resident := self.dataset.on_device(batches):
                return resident
            order = {"sampler": batches, "batch_size": None}
        pin = torch.cuda.is_initialized()
        return iter(
            DataLoader(self.dataset, **order, num_workers=self.workers, pin_memory=pin, generator=torch.Generator())
        )
