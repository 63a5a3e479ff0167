"""The few collective operations that training needs. In a single process each does nothing."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import parameters_to_vector

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def gather_rows(rows: Tensor) -> Tensor:
    """All ranks' rows in the order of the global batch, where rank r holds rows r, r + world_size, ..."""
    if world_size() == 1:
        return rows
    shares = [torch.empty_like(rows) for _ in range(world_size())]
    dist.all_gather(shares, rows.contiguous())
    return torch.stack(shares, dim=1).flatten(0, 1)


def gather_objects(value: T) -> list[T]:
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_first(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone. Every rank gets its result, or its error."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the ranks."""
    _exchange(tensors, lambda flat: dist.all_reduce(flat.div_(world_size())))


def copy_from_first(tensors: Sequence[Tensor]) -> None:
    _exchange(tensors, lambda flat: dist.broadcast(flat, 0))


@torch.no_grad()
def _exchange(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    if world_size() > 1 and tensors:
        flat = parameters_to_vector(tensor.contiguous() for tensor in tensors)
        collective(flat)
        for tensor, piece in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.shape))
