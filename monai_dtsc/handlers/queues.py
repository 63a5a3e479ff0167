"""First-in-first-out stores of features: DT-SC's memory bank and reference sample pool."""

from typing import Literal

import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from monai.utils import look_up_option
from torch import Tensor, nn

from monai_dtsc import ranks
from monai_dtsc.errors import InputError
from monai_dtsc.handlers.stateful import StatefulHandler


class Ring(nn.Module):
    """A fixed number of slots, of which the oldest is overwritten first. Nothing here waits for the device."""

    rows: Tensor
    pushed: Tensor

    def __init__(self, size: int, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(size, like.shape[1], device=like.device))
        self.register_buffer("pushed", torch.zeros((), dtype=torch.long, device=like.device))

    @property
    def filled(self) -> Tensor:
        return torch.arange(len(self.rows), device=self.rows.device) < self.pushed

    def push(self, rows: Tensor) -> None:
        newest = rows[-len(self.rows) :]
        self.pushed += len(rows)
        slots = (self.pushed + torch.arange(-len(newest), 0, device=rows.device)) % len(self.rows)
        self.rows.index_copy_(0, slots, newest)


class QueueHandler(StatefulHandler):
    """Rows given to `add` enter the queue after the backward pass, from all ranks, so no row meets itself."""

    def __init__(self, size: int) -> None:
        super().__init__()
        if size < 1:
            raise InputError(f"{type(self).__name__} needs a size of 1 or more, not {size}.")
        self.size = size
        self._waiting: list[Tensor] = []

    def attach(self, engine: Engine) -> None:
        if not engine.has_event_handler(self.commit, IterationEvents.BACKWARD_COMPLETED):
            engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self.commit)

    def _ring(self, name: str, like: Tensor) -> Ring:
        return self.pieces[name] if name in self.pieces else self.keep(name, Ring(self.size, like))

    def read(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The slots, (size, width), and which of them are filled. `like` gives the width and the device."""
        ring = self._ring("queue", like)
        return ring.rows, ring.filled

    def exchange(self, *columns: Tensor) -> tuple[Tensor, ...]:
        """Add rows that consist of several tensors. Returns the slots, split alike, and which of them are filled."""
        rows = torch.cat(columns, dim=1)
        self.add(rows)
        slots, filled = self.read(rows)
        return *slots.split([column.shape[1] for column in columns], dim=1), filled

    def add(self, rows: Tensor) -> None:
        self._waiting.append(rows.detach().float())

    def commit(self) -> None:
        for rows in self._waiting:
            self._ring("queue", rows).push(ranks.gather_rows(rows))
        self._waiting.clear()


class MemoryBankHandler(QueueHandler):
    """The latest `size` keys, at unit length: the negatives of a contrastive loss."""

    def __init__(self, size: int = 4096) -> None:
        super().__init__(size)

    def add(self, rows: Tensor) -> None:
        super().add(F.normalize(rows))


class ReferencePoolHandler(QueueHandler):
    """The latest `size` references (DT-SC, eq. 3).

    Args:
        size: the number of slots.
        mix: the student's share of a reference.
        feed: whether new references count from the next "step" (Algorithm 1) or the next "epoch" (section III-B).
    """

    def __init__(self, size: int = 1024, mix: float = 0.5, feed: Literal["step", "epoch"] = "step") -> None:
        super().__init__(size)
        self.mix, self.feed = mix, look_up_option(feed, ("step", "epoch"))

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        if self.feed == "epoch":
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._publish)

    def add_views(self, student: Tensor, teacher: Tensor) -> None:
        self.add(self.mix * F.normalize(student.detach()) + (1 - self.mix) * F.normalize(teacher))

    def read(self, like: Tensor) -> tuple[Tensor, Tensor]:
        ring = self._ring("queue" if self.feed == "step" else "published", like)
        return ring.rows, ring.filled

    def _publish(self, engine: Engine) -> None:
        if "queue" in self.pieces and engine.state.iteration % (engine.state.epoch_length or 1) == 0:
            queue = self.pieces["queue"]
            self._ring("published", queue.rows).load_state_dict(queue.state_dict())
