"""Putting the frames of a series, or of an enhanced file, together as a volume."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline

from monai_dtsc.errors import InputError
from monai_dtsc.io.dicom.frames import Frame
from monai_dtsc.io.scan import LPS_TO_RAS, Channel, Scan, check_voxels, volume

_B_VALUES = {"SIEMENS": 0x0019100C, "GE": 0x00431039, "PHILIPS": 0x20011003}  # the makers' private tags
_CLOCKS = ("FrameAcquisitionDateTime", "AcquisitionDate", "AcquisitionTime", "ContentDate", "ContentTime")


def _contrast(frame: Frame) -> tuple[Any, ...]:
    """The echo and the b-value, which all slices of one volume share."""
    maker = str(frame.get("Manufacturer")).upper()
    private = [frame.numbers(tag)[:1] for name, tag in _B_VALUES.items() if maker.startswith(name)]
    b_value = frame.numbers("DiffusionBValue") or sum(private, ())
    echo = frame.numbers("EffectiveEchoTime") or frame.numbers("EchoTime")
    return echo, frame.numbers("EchoNumbers"), tuple(b % 1e9 for b in b_value)  # GE may add 1e9 as a flag


def _acquisition_order(frame: Frame) -> tuple[Any, ...]:
    """What sorts the frames at one position, from the most telling tag to the least."""
    return (
        frame.numbers("TemporalPositionIndex") or frame.numbers("TemporalPositionIdentifier"),
        _contrast(frame),
        frame.numbers("InversionTime"),
        str(frame.get("FrameType") or frame.get("ImageType")),  # magnitude or phase, water or fat
        frame.numbers("DimensionIndexValues"),
        frame.numbers("NominalCardiacTriggerDelayTime") or frame.numbers("TriggerTime"),
        frame.numbers("FrameReferenceTime"),
        frame.numbers("AcquisitionNumber"),
        frame.numbers("DiffusionGradientOrientation"),
        [str(frame.get(name) or "") for name in _CLOCKS],
    )


def _order(frames: Sequence[Frame], heights: np.ndarray, repeats: int, decoder: int) -> np.ndarray:
    """The frames' places in the list, arranged as (positions, volumes)."""
    instances = np.array([int(frame.get("InstanceNumber") or 0) for frame in frames])
    order = np.lexsort((instances, heights)).reshape(-1, repeats)
    if repeats == 1 or decoder == 1:
        return order
    order = np.array([sorted(places, key=lambda place: _acquisition_order(frames[place])) for places in order])
    if len({tuple(_contrast(frames[place]) for place in places) for places in order}) > 1:
        raise InputError("its positions do not all have the same echoes and b-values; export the whole series again")
    return order


def stack(slices: np.ndarray, frames: Sequence[Frame], channel: Channel, decoder: int) -> Scan:
    """A volume from (slices, rows, columns) in any order, by the slices' positions."""
    orientations = np.array([frame.get("ImageOrientationPatient") for frame in frames], float)
    if np.ptp(orientations, axis=0).max() > 0.01:
        raise InputError(
            "its slices face different ways, so they are no volume; exclude the series, or set spatial_dims to 2"
        )
    across, down = orientations[0].reshape(2, 3)
    positions = np.array([frame.get("ImagePositionPatient") for frame in frames], float)
    heights = (positions @ np.cross(across, down)).round(2)
    levels, repeats = np.unique(heights, return_counts=True)
    if np.ptp(repeats):
        raise InputError("some of its slices are repeated; remove the copies")
    order = _order(frames, heights, repeats[0], decoder)
    values = slices[order]
    gaps = np.diff(levels)
    if len(gaps) and np.ptp(gaps) > 0.05 * gaps.min() + 0.02:  # a missing slice, or a change of thickness
        even = np.linspace(levels[0], levels[-1], round(np.ptp(levels) / np.median(gaps)) + 1)
        check_voxels((len(even), *values.shape[1:]))
        values = make_interp_spline(levels, values, k=1)(even).astype(np.float32)
    row_gap, column_gap = frames[0].numbers("PixelSpacing") or (1, 1)
    first, last = positions[order[0, 0]], positions[order[-1, -1]]
    affine = np.eye(4)
    affine[:3] = np.stack([across * column_gap, down * row_gap, (last - first) / max(len(values) - 1, 1), first], 1)
    return volume(values.transpose(3, 2, 0, 1), LPS_TO_RAS @ affine, channel)
