"""CPU seconds of a whole `method probe` command once the features are cached, imports and report included.

python benchmarks/probe_speed.py [--cases 10000] [--labels 1000] [--backbone convnext_atto.d2_in1k] [--image_size 64]
"""

import argparse
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from commands import BUNDLES, bundle_command
from PIL import Image

CLASSES = 8


def write_images(folder: Path, cases: int, labels: int) -> None:
    """Noise, with faint stripes whose width tells the class."""
    random = np.random.default_rng(0)
    for number in range(cases):
        kind = number % CLASSES
        place = folder / (f"class{kind}" if number < labels else "unlabeled")
        place.mkdir(parents=True, exist_ok=True)
        stripes = 10 * np.sin(np.arange(32) * (0.4 + 0.2 * kind) + random.uniform(0, 6))
        pixels = (random.integers(20, 200, (32, 32)) + stripes).astype("u1")
        Image.fromarray(pixels).save(place / f"{number}.png", compress_level=1)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--labels", type=int, default=1000)
    parser.add_argument("--backbone", default="convnext_atto.d2_in1k")
    parser.add_argument("--image_size", type=int, default=64)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_images(scratch / "data", given.cases, given.labels)
        keys = {"dataset_dir": scratch / "data", "cache_dir": scratch / "cache", "method": "probe"}
        keys |= {"backbone": given.backbone, "image_size": given.image_size}
        for run in ("first", "cached"):
            began, used = time.perf_counter(), cpu_seconds()
            command = bundle_command(BUNDLES / "isic" / "train.json", output_dir=scratch / run, **keys)
            subprocess.run(command, check=True, capture_output=True)
            print(f"{run}: {cpu_seconds() - used:.1f} CPU seconds, in {time.perf_counter() - began:.1f} s", flush=True)


if __name__ == "__main__":
    main()
