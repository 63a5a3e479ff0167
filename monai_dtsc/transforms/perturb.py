"""Random perturbations of a whole batch, (rows, channels, *space), on its device. Each row gets its own draw.

Intensity changes are relative to each case's own range or spread, so they suit any normalisation.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import combinations

import torch
import torch.nn.functional as F
from monai.transforms import Compose, Randomizable, Transform
from torch import Tensor

from monai_dtsc import ranks
from monai_dtsc.errors import InputError
from monai_dtsc.networks.tap import plain
from monai_dtsc.transforms.layout import spacing_of


class Draws:
    """Random numbers for a batch. They are drawn for the global batch, of which this rank keeps its own rows.

    Attributes:
        spacing: each row's spacing, (rows, spatial axes). None stands for square pixels.
    """

    def __init__(self, seed: int, batch: Tensor, spacing: Tensor | None = None) -> None:
        self.spacing = None if spacing is None else spacing.to(batch.device, non_blocking=True)
        self._generator = torch.Generator(batch.device).manual_seed(seed)
        self._empty = batch.new_empty(len(batch) * ranks.world_size(), dtype=torch.float32)
        self._mine = slice(ranks.rank(), None, ranks.world_size())
        self.case_dims = batch.ndim - 1

    def uniform(self, *shape: int) -> Tensor:
        """(rows, *shape), from -1 to 1."""
        return self._empty.new_empty(len(self._empty), *shape).uniform_(-1, 1, generator=self._generator)[self._mine]

    def normal(self, *shape: int) -> Tensor:
        return self._empty.new_empty(len(self._empty), *shape).normal_(generator=self._generator)[self._mine]

    def strength(self, channels: int = 1) -> Tensor:
        """From -1 to 1, shaped to multiply the batch."""
        return self.uniform(channels, *[1] * (self.case_dims - 1))


class BatchPerturbation(Randomizable, Transform):
    """A MONAI transform that takes a batch where others take a case."""

    @abstractmethod
    def perturb(self, batch: Tensor, draws: Draws) -> Tensor: ...

    def __call__(self, data: Tensor) -> Tensor:
        batch = plain(data)
        return self.perturb(batch, Draws(int(self.R.randint(2**31 - 1)), batch, spacing_of(data)))


def _case_axes(batch: Tensor) -> tuple[int, ...]:
    return tuple(range(1, batch.ndim))


def per_row(values: Tensor, batch: Tensor) -> Tensor:
    """One value a row, shaped to multiply the batch."""
    return values.view(-1, *[1] * (batch.ndim - 1))


def spread(batch: Tensor) -> Tensor:
    """Each case's standard deviation, shaped to multiply the batch."""
    centred = batch - batch.mean(_case_axes(batch), keepdim=True)
    return centred.square_().mean(_case_axes(batch), keepdim=True).sqrt()  # several times faster than std on a CPU


class RandBatchAffine(BatchPerturbation):
    """Rotation, zoom, shift and flips in one resampling.

    Rotations are rigid in millimetres where the batch tells its spacing. An axis whose spacing is marked as unknown
    takes no part in them.

    Args:
        degrees: the largest rotation in each plane.
        zoom: the largest change of size, as a fraction.
        shift: the largest shift, as a fraction of each side.
        flip_axes: spatial axes that are each flipped half of the time. For a picture 0 is vertical; for a volume from
            our readers 0 is left-right.
        padding_mode: "border", "zeros" or "reflection".
    """

    def __init__(
        self,
        degrees: float = 10,
        zoom: float = 0.1,
        shift: float = 0.05,
        flip_axes: Sequence[int] = (),
        padding_mode: str = "border",
    ) -> None:
        self.degrees, self.zoom, self.shift = degrees, zoom, shift
        self.flip_axes, self.padding_mode = tuple(flip_axes), padding_mode

    def perturb(self, batch: Tensor, draws: Draws) -> Tensor:
        sides = batch.shape[:1:-1]  # grid_sample counts axes from the last
        dims = len(sides)
        if dims not in (2, 3):
            raise InputError(
                f"RandBatchAffine takes pictures or volumes with a channel axis, and a case here has shape "
                f"{tuple(batch.shape[1:])}. Add that axis, or set perturb to a transform that suits these cases."
            )
        spacing = batch.new_ones(1, dims) if draws.spacing is None else draws.spacing[:, :dims].flip(1)
        identity = torch.eye(dims, device=batch.device)
        matrix = identity * (1 + self.zoom * draws.uniform(1, 1))
        for i, j in combinations(range(dims), 2):
            aspect = spacing[:, j] / spacing[:, i]
            known = aspect.isfinite() & (aspect > 0)
            angle, aspect = math.radians(self.degrees) * draws.uniform() * known, torch.where(known, aspect, 1)
            turn = identity.repeat(len(batch), 1, 1)
            turn[:, i, i] = turn[:, j, j] = angle.cos()
            turn[:, i, j] = -angle.sin() * sides[j] / sides[i] * aspect
            turn[:, j, i] = angle.sin() * sides[i] / sides[j] / aspect
            matrix = matrix @ turn
        for axis in self.flip_axes:
            matrix[:, :, dims - 1 - axis] *= torch.where(draws.uniform(1) < 0, -1, 1)
        theta = torch.cat([matrix, 2 * self.shift * draws.uniform(dims, 1)], dim=2)
        grid = F.affine_grid(theta, list(batch.shape), align_corners=False)
        return F.grid_sample(batch, grid, padding_mode=self.padding_mode, align_corners=False)


class RandBatchGamma(BatchPerturbation):
    """A gamma curve over each case's own range, with an exponent between exp(-log_gamma) and exp(log_gamma)."""

    def __init__(self, log_gamma: float = 0.3) -> None:
        self.log_gamma = log_gamma

    def perturb(self, batch: Tensor, draws: Draws) -> Tensor:
        low = batch.amin(_case_axes(batch), keepdim=True)
        span = (batch.amax(_case_axes(batch), keepdim=True) - low).clamp(min=1e-8)
        logs = (batch - low).div_(span).clamp_(min=1e-12).log_()
        return logs.mul_((self.log_gamma * draws.strength()).exp()).exp_().mul_(span).add_(low)


class RandBatchContrast(BatchPerturbation):
    """Scales a case about its mean, and shifts it (`brightness`) and each channel (`color`) by standard deviations."""

    def __init__(self, contrast: float = 0.2, brightness: float = 0.2, color: float = 0.0) -> None:
        self.contrast, self.brightness, self.color = contrast, brightness, color

    def perturb(self, batch: Tensor, draws: Draws) -> Tensor:
        gain = self.contrast * draws.strength()
        shift = spread(batch) * (self.brightness * draws.strength() + self.color * draws.strength(batch.shape[1]))
        return torch.addcmul(shift - gain * batch.mean(_case_axes(batch), keepdim=True), batch, 1 + gain)


class RandBatchNoise(BatchPerturbation):
    """Gaussian noise, of up to `std` times the case's own standard deviation."""

    def __init__(self, std: float = 0.1) -> None:
        self.std = std

    def perturb(self, batch: Tensor, draws: Draws) -> Tensor:
        return torch.addcmul(batch, draws.normal(*batch.shape[1:]), self.std * draws.strength() * spread(batch))


class RandBatchBiasField(BatchPerturbation):
    """The smooth change of gain across an MRI, between exp(-strength) and exp(strength)."""

    def __init__(self, strength: float = 0.2) -> None:
        self.strength = strength

    def perturb(self, batch: Tensor, draws: Draws) -> Tensor:
        space = batch.shape[2:]
        knots = (self.strength * draws.uniform(1, *[3] * len(space))).exp()
        field = F.interpolate(knots, space, mode="bilinear" if len(space) == 2 else "trilinear", align_corners=True)
        low = batch.amin(_case_axes(batch), keepdim=True)
        return torch.addcmul(low, batch - low, field)


class SliceWise(BatchPerturbation):
    """Applies 2D perturbations with one draw for all slices of a volume, so that no slices are mixed."""

    def __init__(self, transforms: Sequence[BatchPerturbation]) -> None:
        self.transforms = transforms

    def perturb(self, batch: Tensor, draws: Draws) -> Tensor:
        volumes = batch.ndim == 5
        pictures = batch.movedim(-1, 1).flatten(1, 2) if volumes else batch  # (rows, depth x channels, x, y)
        draws.case_dims = pictures.ndim - 1
        for transform in self.transforms:
            pictures = transform.perturb(pictures, draws)
        draws.case_dims = batch.ndim - 1
        return pictures.unflatten(1, (batch.shape[-1], -1)).movedim(1, -1) if volumes else pictures


def default_perturbation() -> Compose:
    """Mild changes that are safe for any modality, in 2D and 3D: nothing is flipped."""
    return Compose([RandBatchAffine(), RandBatchContrast(), RandBatchNoise()])
