"""Generated demonstration data, written as real files. It shows that things work, and says nothing of accuracy."""

import shutil
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import zoom

from monai_dtsc.cache_folder import cache_root
from monai_dtsc.data.tables import write_table

PATIENTS, LABELED = 600, 300
CLASSES = {
    "brain": ("healthy", "atrophy", "lesion"),
    "chest": ("normal", "patch", "haze"),
    "skin": ("round", "ragged", "two-tone"),
}


class _Canvas:
    def __init__(self, shape: tuple[int, ...], random: np.random.Generator) -> None:
        self.shape, self.random = shape, random
        axes = np.meshgrid(*[np.linspace(-1, 1, side) for side in shape], indexing="ij")
        self.points = np.stack(axes, axis=-1) * random.uniform(0.92, 1.08) + random.uniform(-0.06, 0.06, len(shape))

    def texture(self, knots: int = 8) -> np.ndarray:
        return zoom(self.random.normal(size=[knots] * len(self.shape)), np.array(self.shape) / knots, order=1)

    def blob(self, centre: object, radii: object, rough: float = 0.03) -> np.ndarray:
        distance = np.linalg.norm((self.points - np.asarray(centre)) / np.asarray(radii), axis=-1)
        return np.clip((1 - distance + rough * self.texture()) * 8 + 0.5, 0, 1)


def _brain(kind: int, random: np.random.Generator) -> np.ndarray:
    canvas = _Canvas((40, 48, 40), random)
    head = canvas.blob(0, (0.8, 0.85, 0.75)) * (0.5 + 0.05 * canvas.texture(12))
    size = random.uniform(1.45, 2.0) if kind == 1 else random.uniform(0.9, 1.4)
    for side in (-1, 1):
        head *= 1 - 0.8 * canvas.blob((0.15 * side, 0, 0.05), size * np.array([0.09, 0.25, 0.12]))
    if kind == 2:
        head += 0.3 * canvas.blob(random.choice([-1, 1], 3) * random.uniform(0.2, 0.35, 3), random.uniform(0.14, 0.24))
    return head + random.normal(0, 0.03, head.shape)


def _chest(kind: int, random: np.random.Generator) -> np.ndarray:
    canvas = _Canvas((96, 96), random)
    lungs = sum(canvas.blob((0, 0.38 * side), (0.65, 0.28)) for side in (-1, 1))
    air = 0.5 + 0.05 * np.sin(22 * canvas.points[..., 0])
    if kind == 1:
        air -= 0.3 * canvas.blob(
            (random.uniform(-0.35, 0.35), random.choice([-0.38, 0.38])), random.uniform(0.15, 0.25)
        )
    if kind == 2:
        air -= random.uniform(0.08, 0.2) * np.abs(canvas.texture(24))
    return 0.75 * canvas.blob(0, (1.3, 0.88)) - lungs * air + random.normal(0, 0.03, air.shape)


def _skin(kind: int, random: np.random.Generator) -> np.ndarray:
    canvas = _Canvas((96, 96), random)
    mole = canvas.blob(0, random.uniform(0.35, 0.6, 2), 0.3 if kind == 1 else 0.04)
    mole *= 1 + 0.6 * (kind == 2) * canvas.blob(random.uniform(-0.2, 0.2, 2), 0.25)
    colors = np.array([0.9, 0.7, 0.6]) * random.uniform(0.85, 1.05) - mole[..., None] * random.uniform(0.25, 0.4, 3)
    return colors + random.normal(0, 0.03, colors.shape)


def demo_folder(name: str, cache_dir: str | None) -> str:
    """The folder of the "brain", "chest" or "skin" phantoms, made on first use."""
    folder = cache_root(cache_dir) / f"demonstration-{name}-1"
    if not folder.exists():
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft, rows = Path(tempfile.mkdtemp(dir=folder.parent)), []
        for patient in range(PATIENTS):
            values = {"brain": _brain, "chest": _chest, "skin": _skin}[name](
                patient % 3, np.random.default_rng(patient)
            )
            pixels = (255 * values.clip(0, 1)).astype(np.uint8)
            file = f"phantom{patient:03d}.{'nii.gz' if name == 'brain' else 'png'}"
            if name == "brain":
                nibabel.save(nibabel.Nifti1Image(pixels, np.diag([4.0, 4.0, 4.0, 1.0])), draft / file)
            else:
                Image.fromarray(pixels).save(draft / file)
            rows.append((file, CLASSES[name][patient % 3] if patient < LABELED else "", f"p{patient:03d}"))
        write_table(draft / "labels.csv", pd.DataFrame(rows, columns=["image", "label", "patient"]))
        try:
            draft.rename(folder)
        except OSError:  # another run was first
            shutil.rmtree(draft)
    return str(folder)
