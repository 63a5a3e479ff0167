"""One file a method, each a short composition of handlers and losses."""

from monai_dtsc.methods.co_training import CoTrainingHandler
from monai_dtsc.methods.dtsc import DTSCHandler
from monai_dtsc.methods.mean_teacher import MeanTeacherHandler
from monai_dtsc.methods.noteacher import NoTeacherGAHandler, NoTeacherHandler
from monai_dtsc.methods.pseudo_label import PseudoLabelHandler
from monai_dtsc.methods.registry import METHODS, create_method
from monai_dtsc.methods.supervised import SupervisedHandler
from monai_dtsc.methods.vat import VATHandler

__all__ = [
    "METHODS",
    "CoTrainingHandler",
    "DTSCHandler",
    "MeanTeacherHandler",
    "NoTeacherGAHandler",
    "NoTeacherHandler",
    "PseudoLabelHandler",
    "SupervisedHandler",
    "VATHandler",
    "create_method",
]
