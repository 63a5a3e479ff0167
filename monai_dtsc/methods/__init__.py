"""One file a method, each a short composition of handlers and losses."""

from monai_dtsc.handlers import SemiSupervisedHandler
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
from monai_dtsc.methods.registry import create_method as create_method
from monai_dtsc.methods.semicvt import SemiCVTHandler
from monai_dtsc.methods.simple import SimPLEHandler
from monai_dtsc.methods.src_mt import SRCMTHandler
from monai_dtsc.methods.sscl import SSCLHandler
from monai_dtsc.methods.supervised import SupervisedHandler
from monai_dtsc.methods.unimatch import UniMatchHandler
from monai_dtsc.methods.vat import VATHandler

METHODS: dict[str, type[SemiSupervisedHandler]] = {
    "supervised": SupervisedHandler,
    "dtsc_plus": DTSCPlusHandler,
    "dtsc": DTSCHandler,
    "noteacher": NoTeacherHandler,
    "noteacher_ga": NoTeacherGAHandler,
    "pseudo_label": PseudoLabelHandler,
    "mean_teacher": MeanTeacherHandler,
    "vat": VATHandler,
    "co_training": CoTrainingHandler,
    "mixmatch": MixMatchHandler,
    "fixmatch": FixMatchHandler,
    "freematch": FreeMatchHandler,
    "comatch": CoMatchHandler,
    "simple": SimPLEHandler,
    "src_mt": SRCMTHandler,
    "crckd": CRCKDHandler,
    "sscl": SSCLHandler,
    "acpl": ACPLHandler,
    "rac_mt": RACMTHandler,
    "unimatch": UniMatchHandler,
    "augseg": AugSegHandler,
    "semicvt": SemiCVTHandler,
    "esl": ESLHandler,
}
