"""Our log on the console, above any progress bar."""

import logging
import os
import sys

from tqdm import tqdm


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            tqdm.write(self.format(record))
            sys.stdout.flush()


def log_to_console() -> None:
    logger = logging.getLogger("monai_dtsc")
    if not any(isinstance(handler, _Console) for handler in logger.handlers):
        logger.addHandler(_Console())
        logger.setLevel(logging.INFO)
    logger.propagate = False
