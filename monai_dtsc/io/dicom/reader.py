"""Reading a DICOM file, one of its frames, or a series."""

import os
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut, pixel_array

from monai_dtsc.errors import InputError
from monai_dtsc.io.dicom.codecs import plugin_for
from monai_dtsc.io.dicom.frames import Frame, frame_count, frames_of
from monai_dtsc.io.dicom.intensities import displayed
from monai_dtsc.io.dicom.stacking import stack
from monai_dtsc.io.itk_files import read_slice_with_itk
from monai_dtsc.io.scan import LPS_TO_RAS, Channel, Scan, check_voxels, picture, to_grey, volume

_CLOCKS = (0x00181063, 0x00181065)  # FrameTime and FrameTimeVector
_FILMED = ("US", "IVUS", "XA", "RF", "ES")


def _open(path: str) -> pydicom.Dataset:
    """The file's tags. Its pixels are read when they are first asked for."""
    file = pydicom.dcmread(path, defer_size=4096, force=True)
    if "Rows" not in file:
        raise InputError("is not a DICOM image, or is cut short")
    check_voxels((file.Rows, file.Columns, frame_count(file), file.get("SamplesPerPixel", 1)))
    file.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)  # files with no preamble
    return file


@lru_cache(maxsize=1)
def _keep_open(path: str, changed: int) -> pydicom.Dataset:
    """Frames are asked for one after another, and their file is parsed once for them all."""
    return _open(path)


def _stored(file: pydicom.Dataset, number: int | None = None) -> np.ndarray:
    """One frame or all of them, as (frames, rows, columns), with a last axis for RGB if they are in colour."""
    values = pixel_array(file, index=number, decoding_plugin=plugin_for(file))  # YBR arrives as RGB
    if number is not None or frame_count(file) == 1:
        values = values[None]
    return apply_color_lut(values, file) if file.PhotometricInterpretation == "PALETTE COLOR" else values


def _is_ct(frame: Frame) -> bool | None:
    modality = frame.get("Modality")
    return None if modality in (None, "OT", "SC") else modality == "CT"


def _is_cine(frame: Frame) -> bool:
    """Whether the file's frames follow each other in time, and not in space."""
    if any(tag in _CLOCKS for tag in frame.numbers("FrameIncrementPointer")) or frame.get("CineRate"):
        return True
    return frame.get("Modality") in _FILMED and not (frame.get("SpacingBetweenSlices") or frame.get("SliceThickness"))


def _scan_of(stored: np.ndarray, frames: Sequence[Frame], channel: Channel, decoder: int) -> Scan:
    """A picture, a clip or a volume, from frames of one file."""
    first, color = frames[0], stored.ndim == 4
    values = stored if color else displayed(list(stored), frames, decoder)
    if len(frames) == 1:
        scan = picture(values[0])
        if len(orientation := first.numbers("ImageOrientationPatient")) == 6:
            scan.plane = LPS_TO_RAS[:3, :3] @ np.reshape(orientation, (2, 3)).T
    elif not color and "PerFrameFunctionalGroupsSequence" in first.file and first.get("ImagePositionPatient"):
        scan = stack(values, frames, channel, decoder)
    else:
        row_gap, column_gap = first.get("PixelSpacing") or (1, 1)
        slice_gap = first.get("SpacingBetweenSlices") or first.get("SliceThickness") or 1
        affine = LPS_TO_RAS @ np.diag(np.array([column_gap, row_gap, slice_gap, 1], float))
        scan = volume(values.swapaxes(0, 2), affine, color=color)
        scan.cine = decoder > 1 and _is_cine(first)
    scan.ct = False if color else _is_ct(first)
    return scan


def read_dicom(path: str, channel: Channel, decoder: int) -> Scan:
    file = _open(path)
    return _scan_of(_stored(file), frames_of(file), channel, decoder)


def read_frame(path: str, number: int, decoder: int) -> Scan:
    file = _keep_open(path, os.stat(path).st_ctime_ns)
    return _scan_of(_stored(file, number), [Frame(file, number)], None, decoder)


def read_series(paths: Sequence[str], channel: Channel, decoder: int) -> Scan:
    files = [_open(path) for path in paths]
    frames = [frame for file in files for frame in frames_of(file)]
    check_voxels((files[0].Rows, files[0].Columns, len(frames)))
    if len({(file.Rows, file.Columns) for file in files}) > 1:
        raise InputError(
            "its slices differ in size, so they are no volume; exclude the series, or set spatial_dims to 2"
        )
    if decoder == 1:
        slices = np.stack([read_slice_with_itk(path) for path in paths])
    else:
        stored = [pixels for file in files for pixels in _stored(file)]
        grey = [to_grey(np.moveaxis(pixels, -1, 0))[0] if pixels.ndim == 3 else pixels for pixels in stored]
        slices = displayed(grey, frames, decoder)
    scan = stack(slices, frames, channel, decoder)
    scan.ct = _is_ct(frames[0])
    return scan
