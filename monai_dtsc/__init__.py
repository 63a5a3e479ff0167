"""Semi-supervised medical image classification for MONAI."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that the command line answers without loading torch.
_METHODS = [
    "CoTrainingHandler",
    "DTSCHandler",
    "MeanTeacherHandler",
    "NoTeacherGAHandler",
    "NoTeacherHandler",
    "PseudoLabelHandler",
    "SupervisedHandler",
    "VATHandler",
]
_HOMES = dict.fromkeys(_METHODS, "methods") | {"SemiSupervisedHandler": "handlers", "load_model": "apps.model"}
_PACKAGES = {"data", "handlers", "losses", "methods", "metrics", "networks", "transforms"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
