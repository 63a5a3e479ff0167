"""Where the cache lies, and how to empty it."""

import os
import shutil
from pathlib import Path


def cache_root(cache_dir: str | None) -> Path:
    """Our own folder: inside `cache_dir`, so that purging can never take anything else."""
    return Path(cache_dir or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monai_dtsc_cache"


def purge(cache_dir: str | None) -> int:
    """Delete the cache, and return the bytes freed."""
    root = cache_root(cache_dir)
    size = sum(file.stat().st_size for file in root.rglob("*") if file.is_file())
    if root.exists():
        shutil.rmtree(root)
    return size
