"""Turning minutes into steps."""

import copy
import time
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer

from monai_dtsc import ranks
from monai_dtsc.errors import InputError
from monai_dtsc.handlers import SemiSupervisedHandler
from monai_dtsc.networks import unwrap

WARM_STEPS, TIMED_STEPS = 3, 5
MARGIN = 0.9
REPORT_SECONDS = 5
MIN_STEPS = 5


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.monotonic()


def steps_within(deadline: float, trainer: Any, method: SemiSupervisedHandler, scored_cases: int) -> int:
    """How many steps leave time to score `scored_cases` before `deadline`, timed on copies that are thrown away."""
    network, optimizer, method = copy.deepcopy((unwrap(trainer.network), trainer.optimizer, method))
    scored_cases += method.rehearse()
    device, times = trainer.state.device, []
    rehearsal = SupervisedTrainer(
        device,
        1,
        trainer.data_loader,
        network,
        optimizer,
        trainer.loss_function,
        epoch_length=WARM_STEPS + TIMED_STEPS,
        inferer=trainer.inferer,
        train_handlers=[method, trainer.inferer] if hasattr(trainer.inferer, "attach") else [method],
        amp=trainer.amp,
        decollate=False,
    )
    rehearsal.add_event_handler(Events.ITERATION_COMPLETED, lambda: times.append(_now(device)))
    rehearsal.run()
    images = rehearsal.state.output["image"]
    with torch.no_grad():
        network.eval()(images)
        began = _now(device)
        network(images)
    scoring = (_now(device) - began) / len(images) * scored_cases + REPORT_SECONDS
    step = (times[-1] - times[WARM_STEPS - 1]) / TIMED_STEPS
    steps = min(ranks.gather_objects(int(MARGIN * (deadline - time.monotonic() - scoring) / step)))
    if steps < MIN_STEPS:
        raise InputError(
            f"max_minutes leaves no time to train: a step takes {step:.1f} s, and scoring about {scoring:.0f} s. "
            "Raise it, or lower image_size."
        )
    return steps
