"""One named reader for each kind of file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from PIL import Image, ImageOps, ImageSequence

from monai_dtsc.errors import InputError
from monai_dtsc.io.dicom.reader import read_dicom, read_frame, read_series
from monai_dtsc.io.itk_files import read_itk
from monai_dtsc.io.npz import read_row
from monai_dtsc.io.scan import DECODER, FRAME, LPS_TO_RAS, Channel, Scan, Source, check_voxels, checked, picture, volume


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


def _states_orientation(image: Any) -> bool:
    """Analyze has no place for one, and a 2D file with the identity matrix is a converted picture."""
    if not isinstance(image, nibabel.Nifti1Pair) or not (image.header["sform_code"] or image.header["qform_code"]):
        return False
    return image.ndim > 2 or not np.array_equal(image.affine, np.eye(4))


def _read_nifti(file: str, channel: Channel) -> Scan:
    """A NIfTI file, or the header of a NIfTI or Analyze pair."""
    image: Any = nibabel.load(file)
    check_voxels(image.shape)
    values = np.atleast_3d(np.asanyarray(image.dataobj))
    color = values.dtype.names is not None
    unit = image.header.get_xyzt_units()[0] if isinstance(image, nibabel.Nifti1Pair) else "mm"
    millimetres = {"meter": 1e3, "micron": 1e-3}.get(unit, 1.0)
    affine = np.diag([millimetres] * 3 + [1.0]) @ image.affine
    scan = volume(structured_to_unstructured(values) if color else values, affine, channel, color)
    if not _states_orientation(image):
        scan.plane = None
    return scan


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


def _reader_table() -> dict[str, Callable[[str, Channel], Scan]]:
    endings = {
        _read_picture: ".png .jpg .jpeg .tif .tiff .bmp",
        _read_nifti: ".nii .nii.gz .hdr",
        read_itk: ".nrrd .nhdr .mha .mhd",
        _read_npy: ".npy",
    }
    return {ending: reader for reader, text in endings.items() for ending in text.split()}


READERS = _reader_table()  # any other file is taken for DICOM, which often has no ending


def ending_of(file: str) -> str:
    """In lower case, with the dot."""
    name = file.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else name[name.rfind(".") :] if "." in name else ""


def is_analyze_header(file: Path) -> bool:
    """Whether a .hdr is Analyze's or NIfTI's. One that cannot be opened counts, so that it fails by name later."""
    try:
        with open(file, "rb") as stream:
            start = stream.read(540)
    except OSError:
        return True
    return nibabel.AnalyzeHeader.may_contain_header(start) or nibabel.Nifti2Header.may_contain_header(start)


def partner_of(file: str) -> str:
    """The .img that belongs to a .hdr, or the .hdr that belongs to an .img."""
    ending = "img" if file.lower().endswith("hdr") else "hdr"
    return file[:-3] + (ending.upper() if file[-3:].isupper() else ending)


def read_scan(source: Source, channel: Channel = None, decoder: int = DECODER) -> Scan:
    """The source's values, along the axes that its file stores them."""
    file = source.files[0]
    if source.member and source.member[0] == FRAME:
        scan = read_frame(file, source.member[1], decoder)
    elif source.member:
        scan = _from_array(read_row(file, *source.member), channel)
    elif len(source.files) > 1:
        scan = read_series(source.files, channel, decoder)
    elif ending_of(file) in READERS:
        scan = READERS[ending_of(file)](file, channel)
    else:
        scan = read_dicom(file, channel, decoder)
    return checked(scan)
