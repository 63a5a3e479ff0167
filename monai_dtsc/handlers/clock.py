"""The one clock that phases, ramps and the learning rate read."""

import math
from typing import Any

from ignite.engine import Engine, Events

from monai_dtsc.errors import InputError


def total_steps(engine: Engine) -> int:
    state = engine.state
    if state.max_iters is not None:
        return state.max_iters
    if state.epoch_length is None or state.max_epochs is None:
        raise InputError("The training loader has no length. Give the trainer or the TrainingLoop an epoch_length.")
    return state.epoch_length * state.max_epochs


def progress(engine: Engine) -> float:
    """The share of the run that lies before the current step. A loop that goes on for longer stays at the last."""
    total = total_steps(engine)
    return (min(engine.state.iteration, total) - 1) / total


def run_decay(published: float, steps: float) -> float:
    """The decay of a running average: the published one, unless that remembers more than a twentieth of the run."""
    return max(0.5, min(published, 1 - 20 / steps))


def linear_ramp(progress: float, length: float) -> float:
    """From 0 to 1 over the first `length` of the run."""
    return min(1.0, progress / length) if length else 1.0


def gaussian_ramp(progress: float, length: float) -> float:
    return math.exp(-5 * (1 - linear_ramp(progress, length)) ** 2)


class CosineScheduleHandler:
    """Raises the learning rate over the first `warmup` of the run, and lowers it to zero along a cosine."""

    def __init__(self, warmup: float = 0.05, enabled: bool = True) -> None:
        self.warmup, self.enabled = warmup, enabled

    def attach(self, engine: Engine) -> None:
        if self.enabled:
            engine.add_event_handler(Events.ITERATION_STARTED, self)

    def __call__(self, engine: Any) -> None:
        rise = min(1.0, engine.state.iteration / max(1.0, self.warmup * total_steps(engine)))
        for group in engine.optimizer.param_groups:
            peak = group.setdefault("initial_lr", group["lr"])
            group["lr"] = peak * rise * (1 + math.cos(math.pi * progress(engine))) / 2
