"""Methods by the names that the bundles use."""

import inspect
from collections.abc import Mapping
from pydoc import locate
from typing import Any

from pydantic import TypeAdapter, ValidationError

from monai_dtsc.errors import InputError, unknown
from monai_dtsc.handlers import SemiSupervisedHandler
from monai_dtsc.methods.co_training import CoTrainingHandler
from monai_dtsc.methods.dtsc import DTSCHandler
from monai_dtsc.methods.mean_teacher import MeanTeacherHandler
from monai_dtsc.methods.noteacher import NoTeacherGAHandler, NoTeacherHandler
from monai_dtsc.methods.pseudo_label import PseudoLabelHandler
from monai_dtsc.methods.supervised import SupervisedHandler
from monai_dtsc.methods.vat import VATHandler

_WIRING = ("unlabeled_loader", "perturb", "seed", "multi_label")  # the bundle gives these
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


def _find(name: str) -> type[SemiSupervisedHandler]:
    kind = METHODS.get(name) or ("." in name and locate(name))
    if not (isinstance(kind, type) and issubclass(kind, SemiSupervisedHandler)):
        raise unknown("method", name, METHODS)
    return kind


def checked_arguments(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` as the types that the method declares: from a command line, false arrives as text."""
    declared = {
        key: Any if parameter.annotation is parameter.empty else parameter.annotation
        for base in reversed(_find(name).__mro__[:-1])
        for key, parameter in inspect.signature(base, eval_str=True).parameters.items()
        if key not in _WIRING and parameter.kind is not parameter.VAR_KEYWORD
    }
    checked = {}
    for key, value in arguments.items():
        if key not in declared:
            raise unknown(f"argument of method {name}:", key, declared)
        try:
            checked[key] = TypeAdapter(declared[key], config={"arbitrary_types_allowed": True}).validate_python(value)
        except ValidationError as error:
            raise InputError(f"method_args#{key} cannot be {value!r}: {error.errors()[0]['msg']}.") from None
    return checked


def create_method(name: str, arguments: Mapping[str, Any], **wiring: Any) -> SemiSupervisedHandler:
    """`name` is one of METHODS, or the dotted path of a class."""
    return _find(name)(**wiring, **checked_arguments(name, arguments))
