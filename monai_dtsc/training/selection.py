"""Choosing the best network on validation data."""

import logging
import math
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from torch import Tensor, nn

from monai_dtsc import ranks
from monai_dtsc.errors import InputError
from monai_dtsc.handlers import SemiSupervisedHandler, total_steps
from monai_dtsc.handlers.training_log import TrainingLogHandler
from monai_dtsc.model.forward import collect
from monai_dtsc.networks import unwrap

log = logging.getLogger(__name__)


class SelectionHandler:
    """Scores the student and the method's other networks at even intervals, and keeps the best weights.

    The best is by the evaluator's key metric, and a tie goes to the later one. Where that metric is undefined, or there
    are no validation cases, the last student is kept.

    Args:
        method: offers its networks.
        evaluator: runs each of them over the validation cases.
        times: how often to score.
        training_log: where the scores are plotted.
        patience: stop after this many scorings without a gain.
        plateau: divide the learning rate by 10 after each so many scorings without a gain.
    """

    def __init__(
        self,
        method: SemiSupervisedHandler,
        evaluator: Any,
        times: int,
        training_log: TrainingLogHandler,
        patience: int | None = None,
        plateau: int | None = None,
    ) -> None:
        self.method, self.evaluator, self.times = method, evaluator, times
        self.training_log, self.patience, self.plateau = training_log, patience, plateau
        self.metric: str = evaluator.state.key_metric_name
        if self.metric is None:
            raise InputError("key_metric is empty, and the weights are chosen by it. Give one, or leave it as it was.")
        evaluator.logger = logging.Logger("evaluator", logging.CRITICAL)  # its best metric mixes our networks
        self.history: list[dict[str, Any]] = []
        self.best: dict[str, Any] = {}
        self.weights: dict[str, Tensor] = {}
        self.stale = 0

    @property
    def stopped(self) -> bool:
        return self.patience is not None and self.stale >= self.patience

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)

    def _evaluate(self, network: nn.Module) -> tuple[float, np.ndarray]:
        """The network's key metric, and its decisions for this rank's cases."""
        self.evaluator.network, task = network, self.method.task
        logits = collect(self.evaluator, self.method.feature_layer)[0].logits
        decisions = task.decide(task.probabilities(logits).numpy(), task.plain_rule(logits.shape[1]))
        return float(self.evaluator.state.metrics[self.metric]), decisions

    def __call__(self, engine: Any) -> None:
        step, total, beats = engine.state.iteration, total_steps(engine), self.evaluator.metric_cmp_fn
        if step * self.times // total == (step - 1) * self.times // total:
            return
        self.training_log.read()
        networks = {**self.method.candidates(), "student": unwrap(engine.network)}
        ranks.copy_from_first([buffer for buffer in networks["student"].buffers() if buffer.is_floating_point()])
        results = {name: self._evaluate(each) for name, each in networks.items() if self.evaluator.state.epoch_length}
        scores = {name: score for name, (score, _) in results.items() if not math.isnan(score)}
        name = next(iter(scores), "student")
        for other in scores:
            name = name if beats(scores[name], scores[other]) else other
        score, best = scores.get(name), self.best.get("auc")
        is_first = score is None or best is None
        self.stale = 0 if is_first or beats(score, best) else self.stale + 1
        if is_first or not beats(best, score):
            self.best = {"network": name, "step": step, "auc": score, "metric": self.metric}
            self.weights = {key: value.to("cpu", copy=True) for key, value in networks[name].state_dict().items()}
        if scores:
            self._record(step, scores, {name: decisions for name, (_, decisions) in results.items()})
        if self.plateau and self.stale and self.stale % self.plateau == 0:
            for group in engine.optimizer.param_groups:
                group.update({key: group[key] / 10 for key in ("lr", "initial_lr") if key in group})
        if self.stopped:
            log.info(f"Stopping: no gain in {self.stale} validations.")
            engine.terminate()

    def _record(self, step: int, scores: dict[str, float], decisions: dict[str, np.ndarray]) -> None:
        student = decisions.pop("student")
        differ = {
            name: sum(ranks.gather_objects(int((own != student).any(axis=1).sum()))) for name, own in decisions.items()
        }
        self.history.append({"step": step, "auc": scores, "disagreements": differ})
        self.training_log.plot(f"val_{self.metric}", scores, step)
        self.training_log.plot("val_disagreements", dict(differ), step)
        each = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
        log.info(f"Step {step}, validation {self.metric}: {each}")

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "best": self.best, "weights": self.weights, "stale": self.stale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.best, self.weights, self.stale = (
            state[key] for key in ("history", "best", "weights", "stale")
        )
