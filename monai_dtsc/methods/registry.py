"""The methods by name, and building one from its name and the arguments that a user typed."""

import inspect
from collections.abc import Mapping
from pydoc import locate
from typing import Any

from monai_dtsc.arguments import checked
from monai_dtsc.errors import InputError, unknown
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
from monai_dtsc.methods.probe import PROBE, ProbeRecipe
from monai_dtsc.methods.pseudo_label import PseudoLabelHandler
from monai_dtsc.methods.rac_mt import RACMTHandler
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
_WIRING = ("unlabeled_loader", "perturb", "seed", "task", "multi_label")  # the bundle gives these


def _find(name: str) -> type[SemiSupervisedHandler]:
    if name in ("graphxnet", "label_spreading"):
        raise InputError(
            f"method {name} trains no network. To label a graph of fixed features, run monai-dtsc label_spreading."
        )
    kind = METHODS.get(name) or ("." in name and locate(name))
    if not (isinstance(kind, type) and issubclass(kind, SemiSupervisedHandler)):
        raise unknown("method", name, [*METHODS, PROBE])
    return kind


def checked_arguments(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` as the types that the method declares."""
    kind = ProbeRecipe if name == PROBE else _find(name)
    declared = {
        key: Any if parameter.annotation is parameter.empty else parameter.annotation
        for base in reversed(kind.__mro__[:-1])
        for key, parameter in inspect.signature(base, eval_str=True).parameters.items()
        if key not in _WIRING and parameter.kind is not parameter.VAR_KEYWORD
    }
    for key in arguments.keys() - declared.keys():
        raise unknown(f"argument of method {name}:", key, declared)
    return {key: checked(f"method_args#{key}", declared[key], value) for key, value in arguments.items()}


def create_method(name: str, arguments: Mapping[str, Any], **wiring: Any) -> SemiSupervisedHandler:
    """`name` is one of METHODS, or the dotted path of a class."""
    return _find(name)(**wiring, **checked_arguments(name, arguments))
