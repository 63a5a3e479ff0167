"""A run's length: turning epochs and minutes into steps."""

import copy
import logging
import time
from bisect import bisect_right
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer

from monai_dtsc import ranks
from monai_dtsc.errors import InputError
from monai_dtsc.handlers import SemiSupervisedHandler
from monai_dtsc.networks import unwrap
from monai_dtsc.training.cross_fit import PROBE_CASES, fold_steps_for
from monai_dtsc.training.finalize import REFERENCE_CASES
from monai_dtsc.training.fit import TIMED_VALIDATIONS
from monai_dtsc.training.pipeline import Pipeline

log = logging.getLogger(__name__)
WARM_STEPS, TIMED_STEPS = 3, 5
MARGIN = 0.9
REPORT_SECONDS = 5
MIN_STEPS = 5


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.monotonic()


def _steps_within(
    deadline: float, trainer: Any, method: SemiSupervisedHandler, scored_cases: int
) -> tuple[int, float, float]:
    """How many steps leave time to score `scored_cases` before `deadline`, and the seconds of a step and of scoring.

    They are timed on copies that are thrown away.
    """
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
    return steps, step, scoring


def _timed_steps(final: Pipeline, deadline: float) -> int:
    """The final stage's steps, such that the folds, the scoring and the report also end before `deadline`."""
    cohort, settings = final.stage.cohort, final.stage.settings
    counts, folds = cohort.counts(), cohort.cross_folds
    validations = (4 if final.method.companions else 2) * (settings.validations or TIMED_VALIDATIONS)
    scored = validations * len(final.stage.validation) + counts["labeled_val"] + len(cohort.side("test"))
    scored += min(REFERENCE_CASES, len(cohort.side("train")))
    if folds:
        scored += counts["labeled_train"] + (folds + 1) * PROBE_CASES
    total, step_seconds, scoring_seconds = _steps_within(deadline, final.trainer, final.method, scored)

    def in_all(steps: int) -> int:
        return steps + folds * fold_steps_for(settings, steps)

    steps = bisect_right(range(1, max(1, total + 1)), total, key=in_all)
    if steps < MIN_STEPS:
        raise InputError(
            f"max_minutes leaves no time to train: a step takes {step_seconds:.1f} s, and scoring about "
            f"{scoring_seconds:.0f} s. Raise it, or lower image_size."
        )
    log.info(f"{steps} steps fit in max_minutes. To repeat this run, give max_steps in its place.")
    return steps


def planned_steps(final: Pipeline, began: float) -> int:
    """The shortest of the lengths that the keys and the trainer give. `began` is when the run's clock started."""
    settings, state = final.stage.settings, final.trainer.state
    limits = [settings.max_steps]
    if settings.max_epochs:
        limits.append(state.max_epochs * state.epoch_length)
    elif state.max_epochs != final.stage.max_epochs:  # the trainer's own entry was overridden
        limits = [state.max_epochs * state.epoch_length]
    if settings.max_minutes:
        limits.append(_timed_steps(final, began + 60 * settings.max_minutes))
    if not any(limits):
        raise InputError("The preset sets no length. Give max_epochs, max_steps or max_minutes.")
    return min(filter(None, limits))
