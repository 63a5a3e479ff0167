"""Where our log goes: the console, above any progress bar, and a run's log file."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

_logger = logging.getLogger("monai_dtsc")


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _is_first_rank():
            tqdm.write(self.format(record))
            sys.stdout.flush()


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        handler.close()


@contextmanager
def logging_to_console() -> Iterator[None]:
    """Print our log for the duration. A level that the user has set on the logger "monai_dtsc" is respected."""
    if any(isinstance(handler, _Console) for handler in _logger.handlers):
        yield
        return
    level, propagate = _logger.level, _logger.propagate
    _logger.setLevel(level or logging.INFO)
    _logger.propagate = False
    try:
        with _handled_by(_Console()):
            yield
    finally:
        _logger.setLevel(level)
        _logger.propagate = propagate


@contextmanager
def logging_to_file(path: Path) -> Iterator[None]:
    with _handled_by(logging.FileHandler(path, encoding="utf-8") if _is_first_rank() else logging.NullHandler()):
        yield
