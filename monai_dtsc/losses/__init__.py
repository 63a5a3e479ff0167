"""Tensor maths only: a loss knows nothing of training."""

from monai_dtsc.losses.dtsc import AbsoluteLocationLoss, RelativeLocationLoss, SampleScatterLoss
from monai_dtsc.losses.noteacher import NoTeacherLoss
from monai_dtsc.losses.task import MultiClass, MultiLabel, Task

__all__ = [
    "AbsoluteLocationLoss",
    "MultiClass",
    "MultiLabel",
    "NoTeacherLoss",
    "RelativeLocationLoss",
    "SampleScatterLoss",
    "Task",
]
