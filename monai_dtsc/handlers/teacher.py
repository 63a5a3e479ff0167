"""A teacher: an exponential moving average of the student."""

from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from monai_dtsc import ranks
from monai_dtsc.errors import InputError
from monai_dtsc.handlers.clock import run_decay, total_steps
from monai_dtsc.handlers.stateful import StatefulHandler
from monai_dtsc.networks import clean_copy, unwrap


def _floats(tensors: Any) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.is_floating_point()]


class EMATeacherHandler(StatefulHandler):
    """Keeps `network`, a copy of the student that moves toward it after each optimizer step.

    The copy is made at the first step, after any checkpoint has been loaded. It never gets a gradient. In training it
    normalises by its own batch, as the student does. Its running statistics, which scoring uses, are the moving
    average of the student's: its own passes leave them alone.

    Args:
        decay: the share of the teacher that each step keeps.
        warm_up: keep less at first, so that the teacher is the plain mean of the students so far.
        follow_run: lower `decay` if the run is too short for it: see `run_decay`.
    """

    def __init__(self, decay: float = 0.999, warm_up: bool = False, follow_run: bool = False) -> None:
        super().__init__()
        if not 0 <= decay <= 1:
            raise InputError(f"A teacher's decay must lie between 0 and 1, not {decay}.")
        self.decay, self.warm_up, self.follow_run = decay, warm_up, follow_run
        self._started = False
        self._own: list[Tensor] = []
        self._followed: list[Tensor] = []
        self._statistics: list[Tensor] = []

    @property
    def network(self) -> nn.Module:
        return self.pieces["network"]

    def attach(self, engine: Engine) -> None:
        if not engine.has_event_handler(self._start, Events.ITERATION_STARTED):
            engine.add_event_handler(Events.ITERATION_STARTED, self._start)

    def _start(self, engine: Any) -> None:
        if not self._started:
            self._started = True
            if self.follow_run:
                self.decay = run_decay(self.decay, total_steps(engine) / engine.accumulation_steps)
            self.follow("network", unwrap(engine.network))
            engine.optimizer.register_step_post_hook(
                lambda *_: self.update(engine.state.iteration / engine.accumulation_steps)
            )

    def follow(self, name: str, student: nn.Module) -> nn.Module:
        """Average one more module, such as a projector, and return its copy."""
        teacher = clean_copy(student).requires_grad_(False).train()
        for module in teacher.modules():
            if isinstance(module, _NormBase):
                module.momentum = 0.0
        self._own += _floats([*teacher.parameters(), *teacher.buffers()])
        self._followed += _floats([*student.parameters(), *student.buffers()])
        self._statistics += _floats(student.buffers())
        return self.keep(name, teacher)

    @torch.no_grad()
    def update(self, steps: float) -> None:
        if self._own:
            ranks.copy_from_first(self._statistics)  # as DistributedDataParallel would before its next pass
            share = 1 - self.decay
            if self.warm_up:
                share = max(share, min(1, 1 / steps))
            torch._foreach_lerp_(self._own, self._followed, share)

    def release(self) -> None:
        super().release()
        self._own, self._followed, self._statistics = [], [], []
