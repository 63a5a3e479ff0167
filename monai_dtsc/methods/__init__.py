"""One file a method, each a short composition of handlers and losses."""

from monai_dtsc.methods.acpl import ACPLHandler
from monai_dtsc.methods.augseg import AugSegHandler
from monai_dtsc.methods.co_training import CoTrainingHandler
from monai_dtsc.methods.comatch import CoMatchHandler
from monai_dtsc.methods.crckd import CRCKDHandler
from monai_dtsc.methods.dtsc import DTSCHandler
from monai_dtsc.methods.dtsc_plus import DTSCPlusHandler
from monai_dtsc.methods.esl import ESLHandler
from monai_dtsc.methods.fixmatch import FixMatchHandler
from monai_dtsc.methods.freematch import FreeMatchHandler
from monai_dtsc.methods.mean_teacher import MeanTeacherHandler
from monai_dtsc.methods.mixmatch import MixMatchHandler
from monai_dtsc.methods.noteacher import NoTeacherGAHandler, NoTeacherHandler
from monai_dtsc.methods.pseudo_label import PseudoLabelHandler
from monai_dtsc.methods.rac_mt import RACMTHandler
from monai_dtsc.methods.registry import METHODS, create_method
from monai_dtsc.methods.semicvt import SemiCVTHandler
from monai_dtsc.methods.simple import SimPLEHandler
from monai_dtsc.methods.src_mt import SRCMTHandler
from monai_dtsc.methods.sscl import SSCLHandler
from monai_dtsc.methods.supervised import SupervisedHandler
from monai_dtsc.methods.unimatch import UniMatchHandler
from monai_dtsc.methods.vat import VATHandler

__all__ = [
    "METHODS",
    "ACPLHandler",
    "AugSegHandler",
    "CRCKDHandler",
    "CoMatchHandler",
    "CoTrainingHandler",
    "DTSCHandler",
    "DTSCPlusHandler",
    "ESLHandler",
    "FixMatchHandler",
    "FreeMatchHandler",
    "MeanTeacherHandler",
    "MixMatchHandler",
    "NoTeacherGAHandler",
    "NoTeacherHandler",
    "PseudoLabelHandler",
    "RACMTHandler",
    "SRCMTHandler",
    "SSCLHandler",
    "SemiCVTHandler",
    "SimPLEHandler",
    "SupervisedHandler",
    "UniMatchHandler",
    "VATHandler",
    "create_method",
]
