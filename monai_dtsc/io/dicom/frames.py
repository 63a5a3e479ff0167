"""The frames of a DICOM file, and the tags that hold for each."""

from typing import Any, NamedTuple

import numpy as np
import pydicom

_GROUPS = (  # the functional groups in which an enhanced file keeps the tags that we read
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameVOILUTSequence",
    "FrameContentSequence",
    "MREchoSequence",
    "MRDiffusionSequence",
    "MRImageFrameTypeSequence",
    "CardiacSynchronizationSequence",
)


class Frame(NamedTuple):
    """One picture in a file. A classic file has one frame, and an enhanced file or a clip has many."""

    file: pydicom.Dataset
    number: int = 0  # from 0

    def element(self, tag: str | int) -> pydicom.DataElement | None:
        """The tag for this frame, or else for all frames, or else for the file. None if absent or empty."""
        own = self.file.get("PerFrameFunctionalGroupsSequence") or []
        holders = [own[self.number]] if self.number < len(own) else []
        holders += self.file.get("SharedFunctionalGroupsSequence") or []
        groups = [item for holder in holders for group in _GROUPS for item in holder.get(group) or []]
        for tags in (*groups, self.file):
            if tag in tags and not tags[tag].is_empty:
                return tags[tag]
        return None

    def get(self, tag: str | int) -> Any:
        element = self.element(tag)
        return None if element is None else element.value

    def numbers(self, tag: str | int) -> tuple[float, ...]:
        """The tag's values as numbers, and none if it is absent or holds something else."""
        value = self.get(tag)
        try:
            return () if value is None else tuple(np.array(value, float).ravel().tolist())
        except (TypeError, ValueError):
            return ()


def frames_of(file: pydicom.Dataset) -> list[Frame]:
    return [Frame(file, number) for number in range(frame_count(file))]


def frame_count(file: pydicom.Dataset) -> int:
    return int(file.get("NumberOfFrames") or 1)
