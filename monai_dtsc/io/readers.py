"""One named reader for each kind of file."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from PIL import Image, ImageOps, ImageSequence

from monai_dtsc.errors import InputError
from monai_dtsc.io.dicom import read_dicom, read_series, read_with_itk
from monai_dtsc.io.scan import LPS_TO_RAS, Channel, Scan, Source, check_voxels, picture, volume


def _read_picture(file: str, channel: Channel) -> Scan:
    def pixels(page: Image.Image) -> np.ndarray:
        page = ImageOps.exif_transpose(page)
        return np.asarray(page if page.mode in ("L", "F", "RGB") or page.mode[0] == "I" else page.convert("RGB"))

    with open(file, "rb") as stream, Image.open(stream) as image:  # given a path, Pillow scrambles a rotated TIFF
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
        check_voxels((*image.size, pages, len(image.getbands())))
        if pages == 1:
            return picture(pixels(image))
        stack = np.stack([pixels(page).swapaxes(0, 1) for page in ImageSequence.Iterator(image)], axis=2)
    return volume(stack, LPS_TO_RAS, color=stack.ndim == 4)


def _read_nifti(file: str, channel: Channel) -> Scan:
    image: Any = nibabel.load(file)
    check_voxels(image.shape)
    values = np.atleast_3d(np.asanyarray(image.dataobj))
    color = values.dtype.names is not None
    millimetres = {"meter": 1e3, "micron": 1e-3}.get(image.header.get_xyzt_units()[0], 1.0)
    affine = np.diag([millimetres] * 3 + [1.0]) @ image.affine
    return volume(structured_to_unstructured(values) if color else values, affine, channel, color)


def _read_itk(file: str, channel: Channel) -> Scan:
    import itk

    header = itk.NrrdImageIO.New() if file.lower().endswith((".nrrd", ".nhdr")) else itk.MetaImageIO.New()
    header.SetFileName(file)
    header.ReadImageInformation()
    axes, components = range(header.GetNumberOfDimensions()), header.GetNumberOfComponents()
    check_voxels([*map(header.GetDimensions, axes), components])
    kind = (itk.Image if components == 1 else itk.VectorImage)[itk.F, len(axes)]
    values = read_with_itk(file, header, kind)
    values = values.reshape(*values.shape[: len(axes)], components).transpose(*reversed(axes), len(axes))
    pixel, component = (
        header.GetPixelTypeAsString(header.GetPixelType()),
        header.GetComponentTypeAsString(header.GetComponentType()),
    )
    color = components in (3, 4) and ("rgb" in pixel or component == "unsigned_char")
    affine = np.eye(4)
    for axis in axes[:3]:
        direction = np.array(header.GetDirection(axis))[:3]
        affine[: len(direction), axis] = direction * header.GetSpacing(axis)
        affine[axis, 3] = header.GetOrigin(axis)
    return volume(values[:, :, None] if len(axes) == 2 else values, LPS_TO_RAS @ affine, channel, color)


def _from_array(values: np.ndarray, channel: Channel) -> Scan:
    check_voxels(values.shape)
    values = np.array(values).squeeze()
    if values.ndim < 2:
        raise InputError(f"an array of shape {values.shape} is not an image")
    if values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4)):
        return picture(values)
    if values.ndim == 3 and len(values) == 3:
        return Scan(values, color=True)
    channels_first = values.ndim == 4 and len(values) < values.shape[3]
    return volume(np.moveaxis(values, 0, -1) if channels_first else values, np.eye(4), channel)


def _read_npy(file: str, channel: Channel) -> Scan:
    return _from_array(np.load(file, mmap_mode="r"), channel)


@lru_cache(maxsize=1)
def _npz_array(file: str, name: str, changed: int) -> np.ndarray:
    with np.load(file) as arrays:
        return arrays[name]


def _reader_table() -> dict[str, Callable[[str, Channel], Scan]]:
    endings = {
        _read_picture: ".png .jpg .jpeg .tif .tiff .bmp",
        _read_nifti: ".nii .nii.gz",
        _read_itk: ".nrrd .nhdr .mha .mhd",
        _read_npy: ".npy",
    }
    return {ending: reader for reader, text in endings.items() for ending in text.split()}


READERS = _reader_table()  # any other file is taken for DICOM, which often has no ending


def ending_of(file: str) -> str:
    """In lower case, with the dot."""
    name = file.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else name[name.rfind(".") :] if "." in name else ""


def read_scan(source: Source, channel: Channel = None) -> Scan:
    file = source.files[0]
    if source.member:
        name, row = source.member
        scan = _from_array(_npz_array(file, name, Path(file).stat().st_ctime_ns)[row], channel)
    elif len(source.files) > 1:
        scan = read_series(source.files, channel)
    else:
        scan = READERS.get(ending_of(file), read_dicom)(file, channel)
    if scan.values.dtype.kind not in "buif":
        raise InputError(f"holds values of type {scan.values.dtype}, not real numbers")
    if scan.values.dtype.kind == "f" and not np.isfinite(scan.values).all():
        raise InputError("holds NaN or infinite values; replace them")
    if scan.color and (scan.values[0] == scan.values[1]).all() and (scan.values[0] == scan.values[2]).all():
        scan.values, scan.color = scan.values[:1], False
    return scan
