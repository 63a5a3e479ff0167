"""The progress bar, the curves of the loss terms, and the guard against a loss that is not finite."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import Tensor
from tqdm import tqdm

from monai_dtsc import ranks
from monai_dtsc.errors import RunError
from monai_dtsc.handlers.clock import total_steps
from monai_dtsc.handlers.method import SemiSupervisedHandler
from monai_dtsc.handlers.tracking import Tracker

log = logging.getLogger(__name__)
DEVICE_STEPS = 20  # reading a loss waits for the device, so they are read in batches


class TrainingLogHandler:
    """Keeps `history`, about 200 means of each loss term, and `seconds`, the time spent in training steps.

    Args:
        method: holds each step's terms.
        folder: for TensorBoard.
        fold: the fold that is held out, or None for the final stage. A fold's curves are kept under its name.
        tracker: gets all that TensorBoard gets.
    """

    def __init__(
        self, method: SemiSupervisedHandler, folder: Path, fold: int | None = None, tracker: Tracker | None = None
    ) -> None:
        self.method, self.tracker = method, tracker or Tracker()
        self.title, self.prefix = ("Training", "") if fold is None else (f"Fold {fold}", f"fold{fold}/")
        self.folder = folder / self.prefix
        self.history: list[dict[str, float]] = []
        self.seconds = 0.0
        self.uncounted_seconds = 0.0  # of steps whose rows the method did not count
        self._window: dict[str, list[float]] = {}
        self._unread: list[tuple[int, dict[str, Tensor]]] = []
        self._board: Any = None

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._open)
        engine.add_event_handler(Events.GET_BATCH_COMPLETED, self._begin)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._record)

    def _open(self, engine: Engine) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._total, done = total_steps(engine), engine.state.iteration
        self._bar = tqdm(
            desc=self.title,
            total=self._total,
            initial=done,
            unit="step",
            mininterval=1,
            disable=ranks.rank() > 0,
            leave=False,
        )
        if ranks.rank() == 0:
            self._board = SummaryWriter(self.folder, purge_step=done + 1)

    def _begin(self) -> None:
        self._began = time.perf_counter()

    def _record(self, engine: Engine) -> None:
        step = engine.state.iteration
        self._unread.append((step, self.method.terms))
        if not self.method.terms["supervised"].is_cuda or step % DEVICE_STEPS == 0 or step == self._total:
            self.read()
        self._bar.update()
        self.seconds += time.perf_counter() - self._began

    def read(self) -> None:
        """Fetch the losses so far from the device. Stops the run if one is not finite."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        stacked = torch.stack([term for _, terms in unread for term in terms.values()])
        ranks.average([stacked])
        values = iter(stacked.tolist())
        for step, terms in unread:
            for name, value in zip(terms, values, strict=False):
                if not math.isfinite(value):
                    raise RunError(
                        f"The loss term '{name}' is {value} at step {step}. The last checkpoint is kept. "
                        "Start a run in another output_dir with a lower learning_rate, or with --amp false."
                    )
                self._window.setdefault(name, []).append(value)
            if step % max(1, self._total // 200) == 0 or step == self._total:
                self._close_window(step)

    def _close_window(self, step: int) -> None:
        means = {name: sum(values) / len(values) for name, values in self._window.items()}
        self.history.append({"step": step, **means})
        self._window = {}
        self.plot("loss", means, step)
        text = ", ".join(f"{name} {value:.4f}" for name, value in means.items())
        self._bar.set_postfix_str(text, refresh=False)
        if len(self.history) % 10 == 0 or step == self._total:
            log.info(f"Step {step} of {self._total}: {text}")

    def plot(self, section: str, values: dict[str, float], step: int) -> None:
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(f"{section}/{name}", value, step)
        self.tracker.log(self.prefix + section, values, step)

    def close(self) -> None:
        if self._board:
            self._bar.close()
            self._board.close()

    def state_dict(self) -> dict[str, Any]:
        self.read()
        return {
            "history": self.history,
            "window": self._window,
            "seconds": self.seconds,
            "uncounted_seconds": self.uncounted_seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self._window, self.seconds = state["history"], state["window"], state["seconds"]
        self.uncounted_seconds = state["uncounted_seconds"]
