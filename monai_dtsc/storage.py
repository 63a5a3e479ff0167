"""Writing files so that a reader sees the old one or the whole new one, never a part."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from monai_dtsc.errors import InputError, RunError

if TYPE_CHECKING:  # the command line answers without it
    import pandas as pd

FORMULA = re.compile(r"[=+\-@\t\r](?!\d+\.?\d*$).", re.DOTALL)
FORMAT = 2  # of runs, checkpoints, studies and exported models


@contextmanager
def atomic(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it
        if not isinstance(cause, OSError):
            raise
        raise RunError(
            f"Cannot write {path}: {cause.strerror}. What was saved before is intact. "
            "Free some space or fix the folder, then run the same command again."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def csv_text(table: "pd.DataFrame") -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_table` takes off."""

    def guard(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    return table.map(guard).rename(columns=guard).to_csv(index=False, lineterminator="\n")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON file of ours, as it was stored. `migrations` brings older ones up to date."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
    return check_format(content, path)


def check_format(content: dict[str, Any], path: Path) -> dict[str, Any]:
    if content.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {content.get('format')}, and this release reads up to {FORMAT}. Upgrade monai-dtsc."
        )
    return content
