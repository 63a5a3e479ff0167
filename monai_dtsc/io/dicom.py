"""DICOM files and series."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut
from scipy.interpolate import make_interp_spline

from monai_dtsc.errors import InputError
from monai_dtsc.io.scan import LPS_TO_RAS, Channel, Scan, check_voxels, picture, volume

_GROUPS = ("PlanePosition", "PlaneOrientation", "PixelMeasures", "PixelValueTransformation", "FrameVOILUT")


def _frame_tags(file: pydicom.Dataset, frame: int) -> pydicom.Dataset:
    """The file's tags with one frame's own on top: enhanced files keep geometry and rescaling in groups."""
    tags = pydicom.Dataset()
    tags.update(
        {tag: file[tag] for tag in list(file.keys()) if tag.group in (0x18, 0x20, 0x28)}
    )  # geometry and display
    tags.file_meta = file.file_meta
    holders = [
        *file.get("SharedFunctionalGroupsSequence", []),
        *file.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
    ]
    for holder in holders:
        for group in _GROUPS:
            for item in holder.get(f"{group}Sequence", []):
                tags.update(item)
    return tags


def _stack(slices: np.ndarray, tags: Sequence[pydicom.Dataset], channel: Channel) -> Scan:
    """A volume from (slices, rows, columns) in any order, by the slices' positions."""
    orientations = np.array([tag.ImageOrientationPatient for tag in tags], float)
    if np.ptp(orientations, axis=0).max() > 0.01:
        raise InputError(
            "its slices face different ways, so they are no volume; exclude the series, or set spatial_dims to 2"
        )
    across, down = orientations[0].reshape(2, 3)
    positions = np.array([tag.ImagePositionPatient for tag in tags], float)
    heights = (positions @ np.cross(across, down)).round(2)
    levels, repeats = np.unique(heights, return_counts=True)
    if np.ptp(repeats):
        raise InputError("some of its slices are repeated; remove the copies")
    order = np.lexsort(([int(tag.get("InstanceNumber") or 0) for tag in tags], heights))
    values = slices[order].reshape(len(levels), repeats[0], *slices.shape[1:])
    gaps = np.diff(levels)
    if len(gaps) and np.ptp(gaps) > 0.05 * gaps.min() + 0.02:  # a missing slice, or a change of thickness
        even = np.linspace(levels[0], levels[-1], round(np.ptp(levels) / np.median(gaps)) + 1)
        check_voxels((len(even), *values.shape[1:]))
        values = make_interp_spline(levels, values, k=1)(even).astype(np.float32)
    row_gap, column_gap = map(float, tags[0].get("PixelSpacing") or (1, 1))
    first, last = positions[order[[0, -1]]]
    affine = np.eye(4)
    affine[:3] = np.stack([across * column_gap, down * row_gap, (last - first) / max(len(values) - 1, 1), first], 1)
    return volume(values.transpose(3, 2, 0, 1), LPS_TO_RAS @ affine, channel)


def read_with_itk(file: str, format_reader: Any, kind: Any) -> np.ndarray:
    import itk

    reader = itk.ImageFileReader[kind].New(FileName=file, ImageIO=format_reader)
    reader.Update()
    return itk.array_from_image(reader.GetOutput())


def read_series(files: Sequence[str], channel: Channel) -> Scan:
    import itk

    tags = [pydicom.dcmread(file, stop_before_pixels=True, force=True) for file in files]
    check_voxels((tags[0].Rows, tags[0].Columns, len(files)))
    # One by one, since ITK's series reader assumes even spacing. It rescales, and inverts MONOCHROME1.
    slices = [read_with_itk(file, itk.GDCMImageIO.New(), itk.Image[itk.F, 3])[0] for file in files]
    scan = _stack(np.stack(slices), tags, channel)
    scan.ct = tags[0].get("Modality") == "CT"
    return scan


def read_dicom(file: str, channel: Channel) -> Scan:
    content: Any = pydicom.dcmread(file, defer_size=4096, force=True)
    if "Rows" not in content:
        raise InputError("is not a DICOM image, or is cut short")
    frames = int(content.get("NumberOfFrames") or 1)
    check_voxels((content.Rows, content.Columns, frames, content.get("SamplesPerPixel", 1)))
    content.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)  # files with no preamble
    values = content.pixel_array  # YBR arrives as RGB
    values = values[None] if frames == 1 else values
    if content.PhotometricInterpretation == "PALETTE COLOR":
        values = apply_color_lut(values, content)
    color, ct = values.ndim == 4, content.get("Modality") == "CT"
    tags = [_frame_tags(content, frame) for frame in range(frames)]
    if not color:
        values = np.stack([apply_modality_lut(frame, tag) for frame, tag in zip(values, tags, strict=True)])
        if frames == 1 and not ct:
            looked_up = bool(tags[0].get("VOILUTSequence"))
            if looked_up or float(np.ravel(tags[0].get("WindowWidth") or 0)[0]) >= 1:
                values = apply_voi_lut(values.round().astype(np.int64) if looked_up else values, tags[0])
        values = values.astype(np.float32)
        if content.PhotometricInterpretation == "MONOCHROME1":
            values = values.max() + values.min() - values
    if frames == 1:
        scan = picture(values[0])
    elif not color and "PerFrameFunctionalGroupsSequence" in content and "ImagePositionPatient" in tags[0]:
        scan = _stack(values, tags, channel)
    else:
        row_gap, column_gap = tags[0].get("PixelSpacing") or (1, 1)
        slice_gap = tags[0].get("SpacingBetweenSlices") or tags[0].get("SliceThickness") or 1
        affine = LPS_TO_RAS @ np.diag(np.array([column_gap, row_gap, slice_gap, 1], float))
        scan = volume(values.swapaxes(0, 2), affine, color=color)
    scan.ct = ct and not color
    return scan
