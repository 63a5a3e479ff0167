"""What a DICOM image is, where it is not an ordinary picture of the patient."""

import re
from collections.abc import Mapping

from pydicom import uid

KIND_TAGS = (
    "ImageType",
    "SOPClassUID",
    "PresentationIntentType",
    "SeriesDescription",
    "Modality",
    "ImagePositionPatient",
)
_SCREENSHOT_TYPE = re.compile(r"SCREEN.?(SAVE|SHOT|CAPTURE)|DOSE.?(INFO|REPORT)|\bPROT(OCOL)?\b")
_SCREENSHOT_SERIES = re.compile(r"dose.?(report|info|record|summary)|patient.?protocol|screen.?(save|shot|capture)")
_FOR_PROCESSING = {value for name, value in vars(uid).items() if name.endswith("StorageForProcessing")}


def content_kind(tags: Mapping[str, str], decoder: int) -> str:
    """One of image, localiser, mosaic, screenshot and for processing."""
    image_type, sop_class = tags.get("ImageType", ""), tags.get("SOPClassUID", "")
    if "LOCALIZER" in image_type:
        return "localiser"
    if decoder == 1:
        return "image"
    if "MOSAIC" in image_type:
        return "mosaic"
    if tags.get("PresentationIntentType") == "FOR PROCESSING" or sop_class in _FOR_PROCESSING:
        return "for processing"
    if _SCREENSHOT_TYPE.search(image_type) or _SCREENSHOT_SERIES.search(tags.get("SeriesDescription", "").lower()):
        return "screenshot"
    unplaced = tags.get("Modality") in ("CT", "MR", "PT") and not tags.get("ImagePositionPatient")
    return "screenshot" if unplaced and sop_class.startswith(uid.SecondaryCaptureImageStorage) else "image"
