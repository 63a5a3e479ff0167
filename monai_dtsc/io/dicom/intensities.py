"""From the stored values of grey frames to those that a viewer shows."""

from collections.abc import Sequence

import numpy as np
import pydicom
from pydicom.pixels import apply_modality_lut, apply_voi_lut

from monai_dtsc.io.dicom.frames import Frame

AIR = -1024.0  # the darkest Hounsfield value that scanners store
USUAL_PADDING = -3024.0  # and the darkest that they usually pad with
_DISPLAY_TAGS = (
    "BitsStored",
    "PixelRepresentation",
    "PhotometricInterpretation",
    "RescaleSlope",
    "RescaleIntercept",
    "ModalityLUTSequence",
    "WindowCenter",
    "WindowWidth",
    "VOILUTFunction",
    "VOILUTSequence",
)


def _display_tags(frame: Frame, decoder: int) -> pydicom.Dataset:
    """The tags that pydicom's functions need, without the empty ones, on which they fail."""
    tags = pydicom.Dataset()
    tags.file_meta = frame.file.file_meta
    for name in _DISPLAY_TAGS:
        if (element := frame.element(name)) is not None:
            tags.add(element)
    if decoder > 1 and ("RescaleSlope" in tags or "RescaleIntercept" in tags):  # pydicom ignores one alone
        tags.add_new("RescaleSlope", "DS", tags.get("RescaleSlope") or 1)
        tags.setdefault("RescaleIntercept", 0)
    return tags


def _look_up(values: np.ndarray, tags: pydicom.Dataset) -> np.ndarray:
    """Apply the first VOI LUT. pydicom 3.0 indexes it in the type of its entries, which wraps a long 8-bit table."""
    lut = tags.VOILUTSequence[0]
    length, first, table = lut.LUTDescriptor[0] or 2**16, lut.LUTDescriptor[1], lut.LUTData
    if isinstance(table, bytes):
        word = "<u2" if tags.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        table = np.frombuffer(table, word if len(table) >= 2 * length else np.uint8)
    return np.take(np.array(table)[:length], values - first, mode="clip")


def _windowed(values: np.ndarray, tags: pydicom.Dataset, decoder: int) -> np.ndarray:
    if "VOILUTSequence" in tags:
        values = values.round().astype(np.int64)
        if decoder > 1 and tags.VOILUTSequence[0].get("LUTData"):
            return _look_up(values, tags)
    elif float(np.ravel(tags.get("WindowWidth", 0))[0]) < 1:
        return values
    return apply_voi_lut(values, tags)


def _padding(stored: np.ndarray, frame: Frame) -> np.ndarray:
    """Where the frame holds the padding value, or the range of them, that its file declares."""
    value = frame.numbers("PixelPaddingValue")
    if not value:
        return np.zeros(stored.shape, bool)
    # Scanners write a signed value as an unsigned one, such as -2000 as 63536. The cast undoes that.
    ends = np.array(value + frame.numbers("PixelPaddingRangeLimit"), np.int64).astype(stored.dtype)
    return (stored >= ends.min()) & (stored <= ends.max())


def displayed(stored: Sequence[np.ndarray], frames: Sequence[Frame], decoder: int) -> np.ndarray:
    """Rescaled values of shape (frames, rows, columns), in which more is brighter and padding is darkest.

    A single picture also goes through its VOI window or LUT, unless it is CT, whose units mean the same in every scan.
    """
    ct = frames[0].get("Modality") == "CT"
    values = np.empty((len(frames), *stored[0].shape), np.float32)
    for place, (pixels, frame) in enumerate(zip(stored, frames, strict=True)):
        tags = _display_tags(frame, decoder)
        rescaled = apply_modality_lut(pixels, tags)
        values[place] = _windowed(rescaled, tags, decoder) if len(frames) == 1 and not ct else rescaled
    padding = np.stack([_padding(pixels, frame) for pixels, frame in zip(stored, frames, strict=True)])
    if ct:  # the usual padding is as dark as air already, and a conversion to NIfTI keeps it too
        padding &= (values > AIR) | (values < USUAL_PADDING)
    padded = decoder > 1 and padding.any() and not padding.all()
    if frames[0].get("PhotometricInterpretation") == "MONOCHROME1":
        anatomy = values[~padding] if padded else values
        values = anatomy.max() + anatomy.min() - values
    if padded:
        values[padding] = values.min(where=~padding, initial=AIR if ct else np.inf)
    return values
