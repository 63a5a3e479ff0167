"""Methods by the names that the bundles use."""

import inspect
from collections.abc import Mapping
from pydoc import locate
from typing import Any

from monai_dtsc.errors import InputError, unknown
from monai_dtsc.handlers import SemiSupervisedHandler
from monai_dtsc.methods.co_training import CoTrainingHandler
from monai_dtsc.methods.dtsc import DTSCHandler
from monai_dtsc.methods.mean_teacher import MeanTeacherHandler
from monai_dtsc.methods.noteacher import NoTeacherGAHandler, NoTeacherHandler
from monai_dtsc.methods.pseudo_label import PseudoLabelHandler
from monai_dtsc.methods.supervised import SupervisedHandler
from monai_dtsc.methods.vat import VATHandler

METHODS: dict[str, type[SemiSupervisedHandler]] = {
    "supervised": SupervisedHandler,
    "dtsc": DTSCHandler,
    "noteacher": NoTeacherHandler,
    "noteacher_ga": NoTeacherGAHandler,
    "pseudo_label": PseudoLabelHandler,
    "mean_teacher": MeanTeacherHandler,
    "vat": VATHandler,
    "co_training": CoTrainingHandler,
}


def find_method(name: str, arguments: Mapping[str, Any]) -> type[SemiSupervisedHandler]:
    """The class for one of our names or a dotted path, once it is known to take `arguments`."""
    kind = METHODS.get(name) or ("." in name and locate(name))
    if not (isinstance(kind, type) and issubclass(kind, SemiSupervisedHandler)):
        raise unknown("method", name, METHODS)
    accepted = {key for base in kind.__mro__[:-1] for key in inspect.signature(base).parameters}
    accepted -= {"unlabeled_loader", "perturb", "seed", "multi_label", "wiring"}
    for key in arguments.keys() - accepted:
        raise unknown(f"argument of method {name}:", key, accepted)
    return kind


def create_method(name: str, arguments: Mapping[str, Any], **wiring: Any) -> SemiSupervisedHandler:
    try:
        return find_method(name, arguments)(**wiring, **arguments)
    except TypeError as error:
        raise InputError(f"method_args {dict(arguments)} do not suit method {name}: {error}") from error
