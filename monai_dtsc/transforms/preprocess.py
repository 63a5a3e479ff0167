"""From a case's files to the array that a network sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import nibabel
import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Transform
from nibabel import affines, orientations, processing
from torch import Tensor

from monai_dtsc.errors import InputError
from monai_dtsc.io.readers import read_scan
from monai_dtsc.io.scan import DECODER, Channel, Scan, Source, to_grey
from monai_dtsc.networks.volumes import repeat_slices

COLORFUL = 0.02  # the mean gap between the channels of a case in colour
BLACK, BRIGHTEST = 1e-4, 0.999  # the share of its range under which a pixel is black, and the quantile that is white
WINDOWS = {  # Hounsfield units
    "wide": (-1000.0, 1000.0),
    "brain": (0.0, 80.0),
    "soft_tissue": (-160.0, 240.0),
    "lung": (-1350.0, 150.0),
    "bone": (-450.0, 1050.0),
}


def _per_channel(scan: Scan, resample: Any, *target: Any) -> Scan:
    fill = float(scan.values.min())
    images = [nibabel.Nifti1Image(values.astype(np.float32), scan.affine) for values in scan.values]
    moved = [resample(image, *target, order=1, cval=fill) for image in images]
    return replace(scan, values=np.stack([image.dataobj for image in moved]), affine=moved[0].affine)


def _upright_slice(scan: Scan) -> Scan:
    """A slice as radiologists view it: the patient's left, back and feet lie to the right or downwards."""
    if scan.plane is None:
        return scan
    affine = np.zeros((4, 3))
    affine[:3, :2] = scan.plane[:, ::-1]  # down the rows, then across the columns
    (down, down_sign), (across, across_sign) = orientations.io_orientation(affine)
    if np.isnan([down, across]).any():
        return scan
    values = scan.values[:, :: -int(down_sign), :: -int(across_sign)]
    return replace(scan, values=values.swapaxes(1, 2) if down < across else values, plane=None)


def upright(scan: Scan, decoder: int) -> Scan:
    """A volume with its axes nearest to right, anterior and superior, and with any gantry tilt taken out."""
    if scan.affine is None:
        return _upright_slice(scan) if decoder > 1 else scan
    turn = orientations.io_orientation(scan.affine)
    if np.isnan(turn).any():
        raise InputError("its header gives no usable orientation or spacing")
    affine = scan.affine @ orientations.inv_ornt_aff(turn, scan.values.shape[1:])
    values = np.moveaxis(orientations.apply_orientation(np.moveaxis(scan.values, 0, -1), turn), -1, 0)
    scan = replace(scan, values=values, affine=affine)
    spacing = affines.voxel_sizes(affine)
    axes = affine[:3, :3] / spacing
    if np.allclose(axes.T @ axes, np.eye(3), atol=0.02):
        return scan
    return _per_channel(scan, processing.resample_to_output, spacing)


def load_case(sources: Sequence[Source], channel: Channel = None, decoder: int = DECODER) -> Scan:
    """A case at its own size. Further sources become channels, on the first one's grid."""
    first, *others = [upright(read_scan(source, channel, decoder), decoder) for source in sources]
    for other in others:
        grid = first.values.shape[1:]
        if other.dims != first.dims or (first.dims == 2 and other.values.shape[1:] != grid):
            raise InputError("its sequences differ in shape")
        if (
            first.affine is not None
            and other.affine is not None
            and (other.values.shape[1:] != grid or not np.allclose(other.affine, first.affine, atol=0.01))
        ):
            other = _per_channel(other, processing.resample_from_to, (grid, first.affine))
        first = replace(first, values=np.concatenate([first.values, other.values]), color=False)
    return first


def extent_of(scan: Scan) -> np.ndarray:
    """A volume's sides in millimetres."""
    return affines.voxel_sizes(scan.affine) * scan.values.shape[1:]


def color_gaps(scan: Scan) -> np.ndarray:
    """The gap between the channels at some of a colour scan's pixels, as a share of white."""
    return np.ptp(scan.values[:, ::4, ::4], axis=0) / _white(scan.values)


def colorfulness(scan: Scan) -> float:
    """The mean gap between a pixel's channels, as a share of white."""
    return float(color_gaps(scan).mean()) if scan.color else 0.0


def _white(values: np.ndarray) -> float:
    if values.dtype == np.uint8:
        return 255.0
    top = float(values.max())
    return next((white for white in (1.0, 255.0, 65535.0) if top <= white), top)


def resize(values: np.ndarray, size: Sequence[int]) -> Tensor:
    """(channels, *space), averaged where it shrinks."""
    tensor = torch.from_numpy(np.array(values, dtype=np.float32, order="C"))[None]
    if len(size) == 2:
        return F.interpolate(tensor, tuple(size), mode="bilinear", antialias=True)[0]
    channels, x, y, z = tensor.shape[1:]  # torch only filters two axes at a time
    tensor = F.interpolate(tensor.view(1, channels * x, y, z), tuple(size[1:]), mode="bilinear", antialias=True)
    tensor = F.interpolate(
        tensor.view(1, channels, x, -1), (size[0], size[1] * size[2]), mode="bilinear", antialias=True
    )
    return tensor.view(channels, *size)


def _stretch(values: np.ndarray) -> np.ndarray:
    """Darkest to 0, and the 99.9th percentile of the rest to 1: the same for any bit depth, and for a hot pixel."""
    values = values - values.min()
    lit = values[values > BLACK * values.max()]
    place = int(BRIGHTEST * (len(lit) - 1))
    return values / np.partition(lit, place)[place] if len(lit) else values


@dataclass(frozen=True)
class Preprocess(Transform):
    """Reads a case and brings it to one size, with intensities from 0 to 1. A run stores this with its model.

    Args:
        size: two or three lengths.
        channels: 1 for grey, 3 for colour, or the number of sequences.
        window: the values that become 0 and 1. Without one, each grey channel is stretched over its own range.
        field_of_view: the millimetres that a volume's grid spans. A smaller volume is padded; a larger one is shrunk
            evenly to fit. A cine clip has no such size, and fills the grid.
        channel: which volume of a 4D file to take.
        keep_slices: resize a volume only within its slices, which lie along its shortest axis. They are repeated to
            fill the last length of `size`; a deeper scan is averaged down to it.
        decoder: the version of the rules by which files become pixels. A model keeps the one that it was trained with.
    """

    size: Sequence[int]
    channels: int = 1
    window: Sequence[float] | None = None
    field_of_view: Sequence[float] | None = None
    channel: Channel = None
    keep_slices: bool = False
    decoder: int = DECODER

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The millimetres between the result's voxels. Kept slices have square pixels, and lie at no known distance."""
        if self.keep_slices:
            return (1.0, 1.0, float("nan"))
        return tuple(np.divide(self.field_of_view, self.size).tolist()) if self.field_of_view else None

    def __call__(self, data: Any) -> Tensor:
        """`data` is a file's path, or a case's sources."""
        sources = data if isinstance(data, list | tuple) else [Source((str(data),))]
        return to_unit(self.compact(self.load(sources)))

    def load(self, sources: Sequence[Source]) -> Scan:
        """Read a case at its own size, ready for `compact`."""
        return load_case(sources, self.channel, self.decoder)

    def is_foreign(self, scan: Scan) -> bool:
        """Whether a scan is clearly in colour, though the model was trained on grey ones."""
        return self.channels == 1 and colorfulness(scan) > 2 * COLORFUL

    def compact(self, scan: Scan) -> np.ndarray:
        """As whole numbers: 16 bits inside a window, where small differences matter, and otherwise 8."""
        if scan.dims != len(self.size):
            raise InputError(f"is {scan.dims}D among {len(self.size)}D cases; exclude one kind")
        if len(scan.values) != self.channels and {len(scan.values), self.channels} != {1, 3}:
            raise InputError(f"has {len(scan.values)} channels where {self.channels} are expected")
        values, inner = scan.values, np.array(self.size)
        if scan.color and self.channels == 1:
            values = to_grey(values)
        if self.window:
            values = (values.astype(np.float32).clip(self.window[0], self.window[1]) - self.window[0]) / np.ptp(
                self.window
            )
        if self.keep_slices:
            if not scan.cine:
                values = np.moveaxis(values, min((3, 2, 1), key=lambda axis: values.shape[axis]), 3)
            inner[2] = min(inner[2], values.shape[3])
        elif self.field_of_view and not scan.cine:
            share = extent_of(scan) / self.field_of_view
            inner = np.maximum(1, (inner * share / max(1.0, share.max())).round(3).round()).astype(int)
        values = resize(values, inner.tolist()).numpy()
        if not self.window:
            keep_color = scan.color and self.channels == 3
            values = values / _white(scan.values) if keep_color else np.stack([_stretch(each) for each in values])
        if self.keep_slices:
            values, inner = repeat_slices(torch.from_numpy(values), self.size[2]).numpy(), np.array(self.size)
        kind = np.uint16 if self.window else np.uint8
        result = np.zeros((self.channels, *self.size), kind)
        middle = [slice((full - part) // 2, (full + part) // 2) for full, part in zip(self.size, inner, strict=True)]
        result[(slice(None), *middle)] = (values.clip(0, 1) * np.iinfo(kind).max).round()
        return result


def to_unit(compact: np.ndarray | Tensor) -> Tensor:
    compact = torch.as_tensor(compact)
    return compact.float().div_(torch.iinfo(compact.dtype).max)
