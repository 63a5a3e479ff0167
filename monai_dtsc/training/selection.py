"""Choosing the best network on validation data."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from torch import Tensor, nn

from monai_dtsc import ranks
from monai_dtsc.handlers.clock import total_steps
from monai_dtsc.handlers.method import SemiSupervisedHandler
from monai_dtsc.handlers.training_log import TrainingLogHandler
from monai_dtsc.metrics import decide, mean_auc
from monai_dtsc.networks import unwrap

log = logging.getLogger(__name__)


class SelectionHandler:
    """Scores the student and the method's other networks at even intervals, and keeps the best weights.

    The best has the highest mean AUC; a tie goes to the later one. Where AUC is undefined, the last student is kept.

    Args:
        method: offers its networks.
        predict: from a network to its probabilities for the validation cases.
        marks: of those cases.
        times: how often to score.
        training_log: where the scores are plotted.
        patience: stop after this many scorings without a gain.
        plateau: divide the learning rate by 10 after each so many scorings without a gain.
    """

    def __init__(
        self,
        method: SemiSupervisedHandler,
        predict: Callable[[nn.Module], np.ndarray],
        marks: np.ndarray,
        times: int,
        training_log: TrainingLogHandler,
        patience: int | None = None,
        plateau: int | None = None,
    ) -> None:
        self.method, self.predict, self.marks, self.times = method, predict, marks, times
        self.training_log, self.patience, self.plateau = training_log, patience, plateau
        self.history: list[dict[str, Any]] = []
        self.best: dict[str, Any] = {}
        self.weights: dict[str, Tensor] = {}
        self.stale = 0

    @property
    def stopped(self) -> bool:
        return self.patience is not None and self.stale >= self.patience

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)

    def __call__(self, engine: Any) -> None:
        step, total = engine.state.iteration, total_steps(engine)
        if step * self.times // total == (step - 1) * self.times // total:
            return
        self.training_log.read()
        networks = {**self.method.candidates(), "student": unwrap(engine.network)}
        ranks.copy_from_first([buffer for buffer in networks["student"].buffers() if buffer.is_floating_point()])
        outputs = {name: self.predict(network) for name, network in networks.items() if len(self.marks)}
        scores = {name: auc for name, p in outputs.items() if not math.isnan(auc := mean_auc(p, self.marks))}
        name = max(reversed(scores), key=scores.__getitem__, default="student")
        gain = scores[name] - (self.best.get("auc") or 0) if scores else 1
        self.stale = 0 if gain > 0 else self.stale + 1
        if gain >= 0:
            self.best = {"network": name, "step": step, "auc": scores.get(name)}
            self.weights = {key: value.to("cpu", copy=True) for key, value in networks[name].state_dict().items()}
        if scores:
            self._record(step, scores, outputs)
        if self.plateau and self.stale and self.stale % self.plateau == 0:
            for group in engine.optimizer.param_groups:
                group.update({key: group[key] / 10 for key in ("lr", "initial_lr") if key in group})
        if self.stopped:
            log.info(f"Stopping: no gain in {self.stale} validations.")
            engine.terminate()

    def _record(self, step: int, scores: dict[str, float], outputs: dict[str, np.ndarray]) -> None:
        halves = [0.5] * self.marks.shape[1] if self.method.multi_label else None
        said = {name: decide(probabilities, halves) for name, probabilities in outputs.items()}
        differ = {name: int((said[name] != said["student"]).any(axis=1).sum()) for name in said if name != "student"}
        self.history.append({"step": step, "auc": scores, "disagreements": differ})
        self.training_log.plot("val_auc", scores, step)
        self.training_log.plot("val_disagreements", dict(differ), step)
        log.info(f"Step {step}, validation AUC: " + ", ".join(f"{name} {auc:.4f}" for name, auc in scores.items()))

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "best": self.best, "weights": self.weights, "stale": self.stale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.best, self.weights, self.stale = (
            state[key] for key in ("history", "best", "weights", "stale")
        )
