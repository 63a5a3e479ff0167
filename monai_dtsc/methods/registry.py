"""Building a method from its name and the arguments that a user typed."""

import inspect
from collections.abc import Mapping
from pydoc import locate
from typing import Any

from monai_dtsc import methods
from monai_dtsc.arguments import checked
from monai_dtsc.errors import InputError, unknown
from monai_dtsc.handlers import SemiSupervisedHandler

_WIRING = ("unlabeled_loader", "perturb", "seed", "multi_label")  # the bundle gives these


def _find(name: str) -> type[SemiSupervisedHandler]:
    if name in ("graphxnet", "label_spreading"):
        raise InputError(
            f"method {name} trains no network. To label a graph of fixed features, run monai-dtsc label_spreading."
        )
    kind = methods.METHODS.get(name) or ("." in name and locate(name))
    if not (isinstance(kind, type) and issubclass(kind, SemiSupervisedHandler)):
        raise unknown("method", name, methods.METHODS)
    return kind


def checked_arguments(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments` as the types that the method declares."""
    declared = {
        key: Any if parameter.annotation is parameter.empty else parameter.annotation
        for base in reversed(_find(name).__mro__[:-1])
        for key, parameter in inspect.signature(base, eval_str=True).parameters.items()
        if key not in _WIRING and parameter.kind is not parameter.VAR_KEYWORD
    }
    for key in arguments.keys() - declared.keys():
        raise unknown(f"argument of method {name}:", key, declared)
    return {key: checked(f"method_args#{key}", declared[key], value) for key, value in arguments.items()}


def create_method(name: str, arguments: Mapping[str, Any], **wiring: Any) -> SemiSupervisedHandler:
    """`name` is one of METHODS, or the dotted path of a class."""
    return _find(name)(**wiring, **checked_arguments(name, arguments))
