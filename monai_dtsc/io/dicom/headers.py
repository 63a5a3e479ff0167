"""Telling DICOM images from other files, and what their headers say, without reading any pixels."""

import struct
import warnings
from collections.abc import Sequence

import pydicom
from pydicom.datadict import dictionary_has_tag
from pydicom.misc import is_dicom
from pydicom.multival import MultiValue

from monai_dtsc.io.dicom.frames import Frame
from monai_dtsc.io.dicom.kinds import KIND_TAGS, content_kind


def _starts_with_a_tag(path: str) -> bool:
    """Whether the file begins as DICOM without a preamble does: with a known tag of group 2 or 8."""
    with open(path, "rb") as file:
        group, element = struct.unpack("<HH", file.read(4).ljust(4, b"\0"))
    return group in (2, 8) and (element == 0 or dictionary_has_tag((group, element)))


def _as_text(value: object) -> str:
    return "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value).strip()


def read_tags(path: str, names: Sequence[str], named_dicom: bool, decoder: int) -> dict[str, str] | None:
    """The named tags as text, with the kind of `content`, or None for a file that is no DICOM image.

    A broken DICOM file has no tags, and fails by name when it is decoded.

    Args:
        named_dicom: whether the file's ending says that it is DICOM.
    """
    guessed = False
    try:
        guessed = not named_dicom and not is_dicom(path)
        if guessed and (decoder == 1 or not _starts_with_a_tag(path)):
            return None
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True, defer_size=2**20)
            kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
            if kind and not kind.is_private and "Image" not in kind.name and "Volume" not in kind.name:
                return None  # a report, a directory, a segmentation
            if guessed and not kind and "Rows" not in header:
                return None
            values = {name: header.get(name) for name in {*names, *KIND_TAGS}}
            if decoder > 1:  # an enhanced file keeps its position in a functional group
                values["ImagePositionPatient"] = Frame(header).get("ImagePositionPatient")
            tags = {name: _as_text(value) for name, value in values.items() if value is not None}
            return tags | {"content": content_kind(tags, decoder)}
    except Exception:
        return None if guessed else {}
