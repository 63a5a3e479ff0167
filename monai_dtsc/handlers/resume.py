"""Checkpoints from which a run goes on exactly as if it had never stopped."""

import logging
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events

from monai_dtsc import ranks
from monai_dtsc.errors import RunError
from monai_dtsc.seeds import derive_seed
from monai_dtsc.storage import FORMAT, atomic

log = logging.getLogger(__name__)
POLL_STEPS = 5  # how often the ranks ask each other whether to save or stop


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class ResumeHandler:
    """Saves a checkpoint on a timer, and on SIGTERM or Ctrl-C. Global random state is set from the seed and the step.

    Args:
        path: the checkpoint file.
        stage: the name of the stage that is being trained. A checkpoint of another stage is passed over.
        seed: of that stage.
        minutes: between checkpoints.
    """

    def __init__(self, path: Path, stage: str, seed: int, minutes: float) -> None:
        self.path, self.stage, self.seed, self.minutes = Path(path), stage, seed, minutes
        self.pieces: Mapping[str, Any] = {}
        self._signal = 0
        self._scaler: dict[str, Any] | None = None
        self._saved_at, self._saved_step = time.monotonic(), 0

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._restore_scaler)
        engine.add_event_handler(Events.GET_BATCH_STARTED, self._between_steps)

    def restore(self, engine: Any, pieces: Mapping[str, Any], read: Callable[[Path], dict[str, Any]]) -> None:
        """Call before `run`, to go on from the checkpoint if there is one.

        Args:
            engine: the trainer.
            pieces: what to restore and save, by name. Each has a `state_dict`, and one is "network".
            read: loads a checkpoint file.
        """
        self.pieces, self._saved_at = pieces, time.monotonic()
        if self.path.exists() and (state := read(self.path))["stage"] == self.stage:
            for name, piece in self.pieces.items():
                piece.load_state_dict(state["pieces"][name])
            self._scaler, self._saved_step = state["scaler"], state["step"]
            engine.state.iteration, engine.state.epoch = state["step"], state["step"] // engine.state.epoch_length
            log.info(f"Resuming after step {state['step']}.")
        if hasattr(engine.data_loader, "seek"):
            engine.data_loader.seek(engine.state.iteration)

    def _restore_scaler(self, engine: Any) -> None:
        if self._scaler and engine.scaler:
            engine.scaler.load_state_dict(self._scaler)

    def save(self, engine: Any) -> None:
        step = engine.state.iteration
        if step == self._saved_step:
            return
        pieces = {name: piece.state_dict() for name, piece in self.pieces.items()}
        state = {
            "format": FORMAT,
            "stage": self.stage,
            "step": step,
            "pieces": pieces,
            "scaler": engine.scaler and engine.scaler.state_dict(),
        }

        def write() -> None:
            if not torch.nn.utils.get_total_norm(self.pieces["network"].parameters(), torch.inf).isfinite():
                raise RunError(
                    f"The weights are not finite after step {step}. The last checkpoint is kept. Lower learning_rate."
                )
            with atomic(self.path) as file:
                torch.save(state, file)

        ranks.on_first(write)
        self._saved_at, self._saved_step = time.monotonic(), step

    def _between_steps(self, engine: Engine) -> None:
        step = engine.state.iteration
        if ranks.world_size() == 1 or step % POLL_STEPS == 0:
            wishes = ranks.gather_objects((self._signal, time.monotonic() - self._saved_at >= 60 * self.minutes))
            stop = max(number for number, _ in wishes)
            if stop or wishes[0][1]:
                self.save(engine)
            if stop:
                log.warning(f"Stopped after step {step}. Run the same command again to go on.")
                raise SystemExit(128 + stop)
        seed_everything(derive_seed(self.seed, "step", step, ranks.rank()))

    def stop_if_asked(self) -> None:
        """Call after a stage whose result is stored, since a signal in its last step would otherwise be lost."""
        if stop := max(ranks.gather_objects(self._signal)):
            log.warning(f"Stopped after {self.stage}. Run the same command again to go on.")
            raise SystemExit(128 + stop)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Let the current step end and be saved. A second Ctrl-C stops at once."""

        def note(number: int, frame: object) -> None:
            if self._signal == number == signal.SIGINT and ranks.world_size() == 1:
                raise KeyboardInterrupt
            self._signal = number

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
