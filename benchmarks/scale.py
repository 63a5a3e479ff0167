"""Seconds until training starts, and peak memory, for many small images without patient ids.

python benchmarks/scale.py [--counts 10000 100000]
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from commands import BUNDLES, bundle_command, metrics_of
from PIL import Image


def write_images(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for number in range(count):
        name = "ab"[number % 2] if number < count // 10 else "unlabeled"
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(200, size=(32, 32), dtype="u1")).save(
            folder / name / f"{number}.png", compress_level=1
        )


def seconds_to_training(scratch: Path, name: str) -> float:
    keys = {
        "dataset_dir": scratch / "data",
        "cache_dir": scratch / "cache",
        "output_dir": scratch / name,
        "max_steps": 20,
        "preset": "screen",
        "method": "dtsc",
    }
    began = time.perf_counter()
    with subprocess.Popen(
        bundle_command(BUNDLES / "pneumonia" / "train.json", **keys), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        moments = [time.perf_counter() - began for line in process.stdout or () if line.startswith(b"Method ")]
    return moments[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch:
            write_images(Path(scratch, "data"), count)
            for name in ("first", "second"):
                seconds = seconds_to_training(Path(scratch), name)
                peak = metrics_of(Path(scratch, name))["peak_memory_mb"]
                print(
                    f"{count} images, {name} run: training starts after {seconds:.1f} s, peak memory {peak:.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
