"""The files that inference writes: which may be replaced, and how failed cases end the command."""

import json
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from monai_dtsc.errors import InputError, RunError, some

_RESULTS = ("predictions.csv", "metrics.json", "explanations.html")


def _written_by_inference(path: Path) -> bool:
    """Whether a file in output_dir is the result of an earlier input, which may be replaced."""
    text = path.read_text(encoding="utf-8", errors="replace")
    if path.suffix == ".csv":
        return text.startswith("image,prediction,p_") and ",unlike_training,review," in text and ",error\n" in text
    if path.suffix == ".html":
        return "<title>Explanations</title>" in text and "Made with monai-dtsc" in text
    try:
        keys = set(dict(json.loads(text)))
    except (TypeError, ValueError):
        return False
    return {"format", "test", "demonstration", "leaky", "warnings"} <= keys and "method" not in keys


def earlier_results(folder: Path, written: Collection[str]) -> list[Path]:
    """Our own files in output_dir. Anyone else's among those to be `written` stop the command."""
    if (folder / "run.json").exists():
        raise InputError(f"output_dir {folder} is a training run's folder, which is never overwritten. Choose another.")
    present = [folder / name for name in _RESULTS if (folder / name).exists()]
    ours = [path for path in present if path.is_file() and _written_by_inference(path)]
    if taken := [path.name for path in present if path not in ours and path.name in written]:
        raise InputError(f"{folder} holds {some(taken)} from something else. Choose another output_dir.")
    return ours


def raise_for_failed(predictions: pd.DataFrame) -> None:
    failed = predictions[predictions["error"] != ""]
    if len(failed):
        first = f"{failed['image'].iloc[0]}: {failed['error'].iloc[0]}"
        raise RunError(
            f"{len(failed)} of the cases have no prediction, such as {first}. See the column error in predictions.csv."
        )
