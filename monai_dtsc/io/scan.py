"""What every reader returns, and the checks that they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from monai_dtsc.errors import InputError

MAX_VOXELS = 2**28  # 512 x 512 x 1024
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
DECODER = 2  # raise it when the same file would give other pixels, and keep the earlier reading for stored models
LUMINANCE = (0.299, 0.587, 0.114)  # the shares of red, green and blue
FRAME = "frame"
Channel = int | Literal["all"] | None


class Source(NamedTuple):
    """Where one picture or volume is kept."""

    files: tuple[str, ...]  # one file, or the slices of a DICOM series
    member: tuple[str, int] | None = None  # an array and a row of an .npz, or FRAME and a frame of a DICOM file


@dataclass
class Scan:
    """A picture, (channels, rows, columns) as a viewer shows it, or a volume, (channels, i, j, k)."""

    values: np.ndarray
    affine: np.ndarray | None = None  # of a volume: from voxels to RAS millimetres
    color: bool = False
    ct: bool | None = None  # None where the file does not say
    plane: np.ndarray | None = None  # of a slice: the RAS directions across it and down it, as columns, (3, 2)
    cine: bool = False  # whether a volume's last axis is time

    @property
    def dims(self) -> int:
        return self.values.ndim - 1


def check_voxels(shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > MAX_VOXELS:
        size = " x ".join(map(str, shape))
        raise InputError(f"{size} is past the limit of {MAX_VOXELS:,} values a case; crop or downsample it")


def checked(scan: Scan) -> Scan:
    """The scan, if its values are finite real numbers. One whose three colours are equal becomes grey."""
    if scan.values.dtype.kind not in "buif":
        raise InputError(f"holds values of type {scan.values.dtype}, not real numbers")
    if scan.values.dtype.kind == "f" and not np.isfinite(scan.values).all():
        raise InputError("holds NaN or infinite values; replace them")
    if scan.color and (scan.values[0] == scan.values[1]).all() and (scan.values[0] == scan.values[2]).all():
        scan.values, scan.color = scan.values[:1], False
    return scan


def to_grey(values: np.ndarray) -> np.ndarray:
    """The luminance of (3, ...), as (1, ...)."""
    return np.einsum("c,c...->...", np.array(LUMINANCE, np.float32), values)[None]


def picture(values: np.ndarray) -> Scan:
    """From (rows, columns), or (rows, columns, RGB or RGBA)."""
    if values.ndim == 2:
        return Scan(values[None])
    return Scan(np.moveaxis(values[..., :3], -1, 0), color=True)


def volume(values: np.ndarray, affine: np.ndarray, channel: Channel = None, color: bool = False) -> Scan:
    """From (i, j, k, ...), where further axes are colour, time or sequence. A single slice is a picture."""
    values = np.moveaxis(values.reshape(*values.shape[:3], -1), -1, 0)
    count = len(values)
    if color:
        values = values[:3]
    elif count > 1 and channel != "all":
        if channel is None or channel >= count:
            raise InputError(f"holds {count} volumes; set channel to a number from 0 to {count - 1}, or to all")
        values = values[channel : channel + 1]
    if 1 in values.shape[1:]:
        thin = max(axis for axis in range(3) if values.shape[axis + 1] == 1)
        plane = np.delete(affine[:3, :3], thin, axis=1)
        return Scan(values.squeeze(thin + 1).swapaxes(1, 2), color=color, plane=plane)
    return Scan(values, affine, color)
