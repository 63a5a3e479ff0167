"""The pieces of work that the step benchmark times, and its stopwatch."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import torch
from PIL import Image

from monai_dtsc.networks import Classifier

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_STEPS, MIN_STEPS, SECONDS, CLASSES = 5 if DEVICE.type == "cuda" else 3, 3, 3.0, 3


class Work(NamedTuple):
    backbone: str
    size: int
    dims: int = 2
    labeled: int = 16
    unlabeled: int = 48

    @property
    def rows(self) -> int:
        return self.labeled + self.unlabeled

    @property
    def shape(self) -> tuple[int, ...]:
        return (3 if self.dims == 2 else 1, *[self.size] * self.dims)

    def network(self) -> Classifier:
        return Classifier(self.backbone, self.shape[0], CLASSES, self.shape[1:], "inflate").to(DEVICE)

    def files(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """Labelled and unlabelled noise, for eight batches. Every peer caches them, so their content costs nothing."""
        random, paths = np.random.default_rng(0), []
        for number in range(8 * self.rows):
            pixels = random.integers(256, size=self.shape, dtype=np.uint8)
            paths.append(path := folder / f"{number}.{'png' if self.dims == 2 else 'nii'}")
            if self.dims == 2:
                Image.fromarray(pixels.transpose(1, 2, 0)).save(path, compress_level=0)
            else:
                nibabel.save(nibabel.Nifti1Image(pixels[0], np.eye(4)), path)
        return paths[: 8 * self.labeled], paths[8 * self.labeled :]


WORKS = {
    "resnet18-64": Work("resnet18", 64),
    "resnet18-128": Work("resnet18", 128),
    "resnet18-64-3d": Work("resnet18", 64, 3, 2, 2),
    "densenet121-224": Work("densenet121", 224),
    "densenet121-96-3d": Work("densenet121", 96, 3, 4, 12),
}


class Stopwatch:
    """Call it after each step. It is true once enough steps are timed."""

    def __init__(self, work: Work) -> None:
        self.work, self.steps, self.began, self.rows_per_second = work, -WARM_STEPS, 0.0, 0.0

    def _now(self) -> float:
        torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter()

    def __call__(self) -> bool:
        self.steps += 1
        if self.steps == 0:
            self.began = self._now()
        elif self.steps >= MIN_STEPS and time.perf_counter() - self.began >= SECONDS:
            self.rows_per_second = self.steps * self.work.rows / (self._now() - self.began)
        return self.rows_per_second > 0


def timed(work: Work, step: Callable[[], object]) -> float:
    """Rows a second."""
    watch = Stopwatch(work)
    step()
    while not watch():
        step()
    return watch.rows_per_second
