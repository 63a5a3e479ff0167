"""Tensor maths only: a loss knows nothing of training."""

from monai_dtsc.losses.dtsc import AbsoluteLocationLoss, RelativeLocationLoss, SampleScatterLoss
from monai_dtsc.losses.noteacher import NoTeacherLoss

__all__ = [
    "AbsoluteLocationLoss",
    "NoTeacherLoss",
    "RelativeLocationLoss",
    "SampleScatterLoss",
]
