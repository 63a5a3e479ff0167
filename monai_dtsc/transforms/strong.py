"""Strong views. They never invert or solarise, change hue, flip, or mix a scan's slices: those alter what it shows."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from monai.transforms import Compose
from torch import Tensor

from monai_dtsc.transforms.perturb import (
    BatchPerturbation,
    Draws,
    RandBatchAffine,
    RandBatchBiasField,
    RandBatchContrast,
    RandBatchGamma,
    RandBatchNoise,
    SliceWise,
    per_row,
)


def random_box(batch: Tensor, sides: Tensor, draws: Draws) -> Tensor:
    """A mask, (rows, 1, *space), of one box a row. `sides` are the boxes' sizes, as shares of each axis."""
    mask = per_row(torch.ones_like(sides, dtype=torch.bool), batch)
    for axis, length in enumerate(batch.shape[2:], 2):
        centres = (torch.arange(length, device=batch.device) + 0.5) / length - 0.5
        inside = (centres - ((1 - sides) * draws.uniform() / 2)[:, None]).abs() < sides[:, None] / 2
        mask = mask & inside.view(len(batch), *(-1 if each == axis else 1 for each in range(1, batch.ndim)))
    return mask


class RandBatchCutout(BatchPerturbation):
    """Fills a box, of up to `side` of each axis, with the case's mean."""

    def __init__(self, side: float = 0.5) -> None:
        self.side = side

    def perturb(self, batch: Tensor, draws: Draws) -> Tensor:
        box = random_box(batch, self.side * draws.uniform().abs(), draws)
        return torch.where(box, batch.mean(tuple(range(2, batch.ndim)), keepdim=True), batch)


class RandBatchSharpness(BatchPerturbation):
    """Blurs pictures toward half their resolution, or sharpens them by as much. For volumes, put it in `SliceWise`."""

    def __init__(self, strength: float = 1.0) -> None:
        self.strength = strength

    def perturb(self, batch: Tensor, draws: Draws) -> Tensor:
        blurred = F.interpolate(F.avg_pool2d(batch, 2, ceil_mode=True), batch.shape[2:], mode="bilinear")
        return batch.lerp(blurred, self.strength * draws.strength())


class RandBatchSomeOf(BatchPerturbation):
    """Gives each row its own `count` of the transforms, as RandAugment does."""

    def __init__(self, transforms: Sequence[BatchPerturbation], count: int = 3) -> None:
        self.transforms, self.count = transforms, count

    def perturb(self, batch: Tensor, draws: Draws) -> Tensor:
        chosen = draws.uniform(len(self.transforms)).argsort(dim=1) < self.count
        for transform, rows in zip(self.transforms, chosen.T, strict=True):
            batch = torch.where(per_row(rows, batch), transform.perturb(batch, draws), batch)
        return batch


def strong_perturbation() -> Compose:
    """Three of six changes, and a cutout."""
    changes = [
        SliceWise([RandBatchAffine(degrees=20, zoom=0.25, shift=0.12)]),
        RandBatchGamma(0.6),
        RandBatchContrast(0.5, 0.5),
        RandBatchBiasField(0.3),
        SliceWise([RandBatchSharpness()]),
        RandBatchNoise(0.2),
    ]
    return Compose([RandBatchSomeOf(changes), RandBatchCutout()])
