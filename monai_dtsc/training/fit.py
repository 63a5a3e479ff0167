"""Training one stage, or going on with it from its checkpoint."""

import logging
import math
from collections.abc import Callable
from typing import Any

from monai_dtsc import ranks
from monai_dtsc.handlers.safeguard import SafeguardHandler
from monai_dtsc.handlers.tracking import Tracker
from monai_dtsc.handlers.training_log import TrainingLogHandler
from monai_dtsc.model.migrations import read_checkpoint
from monai_dtsc.networks import AutocastInferer
from monai_dtsc.training.pipeline import Pipeline
from monai_dtsc.training.selection import SelectionHandler

TIMED_VALIDATIONS = 20  # in a run of max_minutes whose preset sets no number


def prepare(pipeline: Pipeline) -> None:
    """Add what the keys `safeguard` and `fast_gpu` ask for."""
    stage, method, trainer = pipeline.stage, pipeline.method, pipeline.trainer
    guarded = stage.method == "dtsc_plus" if stage.settings.safeguard is None else stage.settings.safeguard
    if guarded and method.unlabeled_loader is not None and len(stage.validation):
        method.add_companion("safeguard", SafeguardHandler())
    if stage.settings.fast_gpu and stage.device.type == "cuda" and isinstance(trainer.inferer, AutocastInferer):
        trainer.inferer.graphs = True
        trainer.inferer.attach(trainer)


def fit(pipeline: Pipeline, steps: int, store: Callable[[dict[str, Any]], None] | None = None) -> dict[str, Any]:
    """Train for `steps`, and leave the chosen weights in the pipeline's network. Returns what happened.

    `store` keeps the stage's result, and is given the same facts. Without it, a last checkpoint is saved.
    """
    stage, trainer, method, checkpoint = pipeline.stage, pipeline.trainer, pipeline.method, pipeline.checkpoint
    settings = stage.settings
    trainer.logger = logging.Logger("trainer", logging.CRITICAL)  # it would repeat each error
    trainer.state.max_epochs, trainer.state.max_iters = None, steps
    tracker = Tracker.of_folder(pipeline.trackers, stage.folder)
    tracker.take_over(trainer, pipeline.evaluator)
    training_log = TrainingLogHandler(method, stage.folder / "tensorboard", stage.fold, tracker)
    times = settings.validations or (
        TIMED_VALIDATIONS if settings.max_minutes else math.ceil(steps / stage.epoch_length)
    )
    selection = SelectionHandler(method, pipeline.evaluator, times, training_log, settings.patience, settings.plateau)
    pieces = {
        "log": training_log,
        "network": pipeline.network,
        "optimizer": trainer.optimizer,
        "method": method,
        "selection": selection,
    }
    extras = [getattr(handler, "lr_scheduler", handler) for handler in pipeline.handlers]
    pieces |= {f"handler{place}": extra for place, extra in enumerate(extras) if hasattr(extra, "load_state_dict")}
    for handler in (checkpoint, training_log, selection):
        handler.attach(trainer)
    checkpoint.restore(trainer, pieces, read_checkpoint)

    with checkpoint.catching_signals():
        try:
            if trainer.state.iteration < steps and not selection.stopped:
                trainer.run()
        finally:
            training_log.close()
        if store is None:
            checkpoint.save(trainer)
        pipeline.network.load_state_dict(selection.weights)
        facts = {
            "steps": trainer.state.iteration,
            "rows": method.rows_trained * ranks.world_size(),
            "seconds": training_log.seconds,
            "counted_seconds": training_log.seconds - training_log.uncounted_seconds,
            "chosen": selection.best,
            "history": {"losses": training_log.history, "validation": selection.history},
        }
        if store is not None:
            ranks.on_first(lambda: store(facts))
            checkpoint.stop_if_asked()
    return facts
