"""The building blocks of a method, for MONAI's `SupervisedTrainer` and for any other loop."""

from monai_dtsc.handlers.clock import CosineScheduleHandler, progress, total_steps
from monai_dtsc.handlers.heads import HeadsHandler
from monai_dtsc.handlers.loop import TrainingLoop
from monai_dtsc.handlers.method import SemiSupervisedHandler
from monai_dtsc.handlers.method_bases import WithStrongViews, WithTeacher
from monai_dtsc.handlers.queues import MemoryBankHandler, QueueHandler, ReferencePoolHandler
from monai_dtsc.handlers.resume import ResumeHandler
from monai_dtsc.handlers.running_statistics import RunningMean, Values
from monai_dtsc.handlers.step import Step
from monai_dtsc.handlers.teacher import EMATeacherHandler

__all__ = [
    "CosineScheduleHandler",
    "EMATeacherHandler",
    "HeadsHandler",
    "MemoryBankHandler",
    "QueueHandler",
    "ReferencePoolHandler",
    "ResumeHandler",
    "RunningMean",
    "SemiSupervisedHandler",
    "Step",
    "TrainingLoop",
    "Values",
    "WithStrongViews",
    "WithTeacher",
    "progress",
    "total_steps",
]
