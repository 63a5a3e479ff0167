"""`--tracking mlflow`: a job's losses and scores, as one run in the store that MONAI's handlers were given.

Left alone, those handlers would open a run for each fold, wait for the device at every step, and log the scores of
the student and of its teachers under one name.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from ignite.engine import Engine, Events
from monai.handlers import MLFlowHandler

from monai_dtsc.storage import write_text

RUN_ID = "mlflow_run.txt"  # in a run's folder
_FACTS = ("cross_validated", "demonstration", "leaky", "warnings")  # of metrics.json: how to read its scores


def _log_nothing(engine: Engine) -> None:
    """Takes the place of a handler's own logging."""


class Tracker:
    """Writes to one MLflow run. Without handlers, as without `--tracking` and on all ranks but the first, it is idle.

    Args:
        handlers: those that MONAI added to the config. The first one's store is used.
        run_id: of a run in that store.
    """

    def __init__(self, handlers: Sequence[MLFlowHandler] = (), run_id: str = "") -> None:
        self.handlers, self.run_id = handlers, run_id
        self.client: Any = handlers[0].client if handlers else None
        self._logged_until: dict[str, int] = {}

    @classmethod
    def begin(cls, handlers: Sequence[MLFlowHandler], folder: Path, settings: Mapping[str, Any]) -> Self:
        """Open a new run. It is named after `folder`, unless the key `run_name` says otherwise."""
        if not handlers:
            return cls()
        from mlflow.entities import Param

        first = handlers[0]
        client, name = first.client, str(first.experiment_name)
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name, first.artifact_location)
        run_id = client.create_run(experiment, run_name=str(first.run_name or folder.resolve().name)).info.run_id
        client.log_batch(run_id, params=[Param(key, str(value)) for key, value in settings.items()])
        return cls(handlers, run_id)

    @classmethod
    def of_folder(cls, handlers: Sequence[MLFlowHandler], folder: Path) -> Self:
        """The run whose id `folder` holds. It is idle if the store has no such run."""
        if not handlers or not (folder / RUN_ID).exists():
            return cls()
        from mlflow.exceptions import MlflowException

        run_id = (folder / RUN_ID).read_text().strip()
        try:
            run = handlers[0].client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return cls()
        return cls(handlers, run_id) if run.info.lifecycle_stage == "active" else cls()

    def take_over(self, *engines: Engine) -> None:
        """Point the engines' handlers to this run, and keep them from logging by default and from closing it."""
        for handler in self.handlers:
            handler.cur_run, handler.experiment_name = self.client.get_run(self.run_id), str(handler.experiment_name)
            handler.iteration_logger = handler.iteration_logger or _log_nothing
            handler.epoch_logger = handler.epoch_logger or _log_nothing
            for engine in engines:
                if engine.has_event_handler(handler.close, Events.COMPLETED):
                    engine.remove_event_handler(handler.close, Events.COMPLETED)

    def _is_new(self, name: str, step: int) -> bool:
        """A resumed run repeats the steps since its checkpoint, and those are logged already."""
        if name not in self._logged_until:
            history = self.client.get_metric_history(self.run_id, name)
            self._logged_until[name] = max((metric.step for metric in history), default=-1)
        return step > self._logged_until[name]

    def log(self, section: str, values: Mapping[str, Any], step: int = 0) -> None:
        """Log those of `values` that are numbers."""
        if self.client is None:
            return
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        named = {re.sub(r"[^\w./-]+", "_", f"{section}/{name}"): value for name, value in numbers.items()}
        metrics = [Metric(name, value, now, step) for name, value in named.items() if self._is_new(name, step)]
        self.client.log_batch(self.run_id, metrics=metrics)

    def _log_results(self, path: Path) -> None:
        results = json.loads(path.read_bytes())
        for side in ("val", "test"):
            scores = results.get(side) or {}
            if side == "val" or not scores.get("cross_validated"):  # those only stand in for a test split
                self.log(side, scores)
        for fact in _FACTS:
            if fact in results:
                self.client.set_tag(self.run_id, fact, results[fact])

    @contextmanager
    def running(self, results: Path | None) -> Iterator[None]:
        """Record how the block ended, and log the scores in `results`, the metrics.json that it may write."""
        if self.client is None:
            yield
            return
        self.client.update_run(self.run_id, "RUNNING")
        status = "FAILED"
        try:
            yield
            if results is not None and results.exists():
                self._log_results(results)
            status = "FINISHED"
        except (KeyboardInterrupt, SystemExit):
            status = "KILLED"
            raise
        finally:
            self.client.set_terminated(self.run_id, status)


@contextmanager
def tracked_training(handlers: Sequence[MLFlowHandler], folder: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    """Track the run in `folder`. One that resumes goes on in the same MLflow run."""
    resumes = (folder / "checkpoint.pt").exists() or any(folder.glob("folds/*.pt"))
    tracker = Tracker.of_folder(handlers, folder) if resumes else Tracker()
    if handlers and not tracker.run_id:
        tracker = Tracker.begin(handlers, folder, settings)
        write_text(folder / RUN_ID, f"{tracker.run_id}\n")
    with tracker.running(folder / "metrics.json"):
        yield
