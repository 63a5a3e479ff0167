"""A run's folder: who may write to it, and whether what is there is this run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from monai_dtsc.data.tables import read_table, write_table
from monai_dtsc.errors import InputError, some
from monai_dtsc.model.files import read_record
from monai_dtsc.storage import FORMAT, write_json

# These change how or where a run is made, and not its result. The data itself is compared case by case.
FREE_KEYS = {
    "output_dir",
    "dataset_dir",
    "labels",
    "more_labels",
    "cache_dir",
    "workers",
    "device",
    "fast_gpu",
    "checkpoint_minutes",
    "presets",
    "preset",
    "trust_code",
    "groups_from",
}
_OUTPUTS = (
    "split.csv",
    "metrics.json",
    "predictions.csv",
    "model.pt",
    "model.json",
    "checkpoint.pt",
    "report.html",
    "log.txt",
    "calibration.json",
    "novelty.pt",
    "references.pt",
    "seen.pt",
    "report.json",
    "out_of_fold.csv",
    "folds",
)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock goes with its process, so a killed run leaves none behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is using {folder}. Wait for it, or choose another output_dir.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from error
    with held:
        for draft in [*folder.glob(".*.part"), *folder.glob("folds/.*.part")]:
            draft.unlink()
        yield


def refuse_inside(output: Path, data: str | None) -> None:
    if data and Path(data).is_dir() and output.resolve().is_relative_to(Path(data).resolve()):
        raise InputError(f"output_dir {output} lies inside dataset_dir, which is never written to. Choose another.")


def refuse_taken(folder: Path) -> None:
    if taken := [name for name in _OUTPUTS if (folder / name).exists()]:
        raise InputError(f"{folder} holds {some(taken)} from something else. Choose another output_dir.")


def differences(before: Any, now: Any, place: str = "") -> list[str]:
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        keys = dict.fromkeys([*before, *now])
        return [
            line for key in keys for line in differences(before.get(key), now.get(key), f"{place}#{key}".lstrip("#"))
        ]
    return [] if before == now else [f"{place} was {before!r} and is now {now!r}"]


def changed_cases(folder: Path, split: pd.DataFrame) -> list[str]:
    """The cases whose pixels, label or side are not what split.csv records."""
    tables = (read_table(folder / "split.csv", {"image"}), split)
    before, now = (
        set(zip(table["image"].str.normalize("NFC").str.strip(), table["split"], table["checksum"], strict=True))
        for table in tables
    )
    altered = {image for image, _ in {(i, c) for i, _, c in before} ^ {(i, c) for i, _, c in now}}
    return sorted(altered or {image for image, *_ in before ^ now})


def _begun_record(folder: Path) -> dict[str, Any] | None:
    """The record of the run in this folder, unless it has nothing to go on from."""
    if not (folder / "run.json").exists():
        return None
    record = read_record(folder, finished=False)
    return (
        record if record["finished"] or (folder / "checkpoint.pt").exists() or any(folder.glob("folds/*.pt")) else None
    )


def inherited_keys(folder: Path) -> dict[str, Any]:
    """What a run that an earlier release began must go on with, where today's defaults differ."""
    record = _begun_record(folder) or {}
    groups = {"groups_from": folder / "split.csv"} if record.get("keeps_groups") else {}
    return record.get("inherited", {}) | groups


def claim(folder: Path, record: Mapping[str, Any], split: pd.DataFrame) -> dict[str, Any]:
    """The record of this run: the stored one if it has begun, and else `record`, which is written."""
    if stored := _begun_record(folder):
        settings = {key: record["settings"].get(key) for key in stored["settings"] if key not in FREE_KEYS}
        changes = differences({key: stored["settings"][key] for key in settings}, settings)
        changes += differences(stored["parts"], record["parts"])
        if not changes and (cases := changed_cases(folder, split)):
            changes = [f"these cases were added, removed, changed or relabelled: {some(cases)}"]
        if changes:
            state = "a finished run, which is never overwritten" if stored["finished"] else "an unfinished run"
            raise InputError(
                f"{folder} holds {state}, and {some(changes, 4)}. Undo that, or choose another output_dir."
            )
        return stored
    if not (folder / "run.json").exists():
        refuse_taken(folder)
    fresh = {"format": FORMAT, "finished": False, **record}
    write_json(folder / "run.json", fresh)
    write_table(folder / "split.csv", split)
    return fresh
