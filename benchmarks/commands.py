"""What the benchmarks share: the bundle command, as a user types it."""

import json
import sys
from pathlib import Path
from typing import Any

BUNDLES = Path(__file__).parent.parent / "bundles"


def words_of(**keys: Any) -> list[str]:
    return [word for key, value in keys.items() for word in (f"--{key}", str(value))]


def bundle_command(config: Path, run_id: str = "training", **keys: Any) -> list[str]:
    return [sys.executable, "-m", "monai.bundle", "run", run_id, "--config_file", str(config), *words_of(**keys)]


def metrics_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "metrics.json").read_text())
