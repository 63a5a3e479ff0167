"""What a model is asked to do. A task owns its labels, loss, calibration, decisions and scores."""

from monai_dtsc.tasks.key_metric import MeanAUC
from monai_dtsc.tasks.multi_class import MultiClass
from monai_dtsc.tasks.multi_label import NO_FINDING, UNKNOWN, MultiLabel
from monai_dtsc.tasks.postprocessing import Probabilitiesd
from monai_dtsc.tasks.task import DecisionRule, Task

TASKS: dict[str, type[Task]] = {kind.name: kind for kind in (MultiClass, MultiLabel)}

__all__ = [
    "NO_FINDING",
    "TASKS",
    "UNKNOWN",
    "DecisionRule",
    "MeanAUC",
    "MultiClass",
    "MultiLabel",
    "Probabilitiesd",
    "Task",
]
