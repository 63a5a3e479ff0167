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


def pipeline_of(bundle: str, **keys: Any) -> Any:
    """A bundle's final stage, set up as the bundle command sets it up, for a benchmark that runs the trainer itself."""
    from monai_dtsc.apps.training import open_bundle
    from monai_dtsc.training.fit import prepare
    from monai_dtsc.training.pipeline import Pipeline
    from monai_dtsc.training.process import reuse_freed_memory

    pipeline = Pipeline(open_bundle(bundle, keys))
    prepare(pipeline)
    reuse_freed_memory()
    return pipeline
