"""Semi-supervised medical image classification for MONAI."""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"

_HOMES = {
    "SemiSupervisedHandler": "handlers",
    "TrainingLoop": "handlers",
    "check": "apps.check",
    "compare": "apps.study",
    "export": "apps.export",
    "load_model": "model.trained",
    "suggest": "apps.suggest",
    "train": "apps.training",
}
_PACKAGES = {"data", "handlers", "losses", "methods", "metrics", "networks", "tasks", "transforms"}


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that the command line answers without loading torch."""
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name == "__all__":
        return [*_HOMES, *(kind.__name__ for kind in __getattr__("methods").METHODS.values())]
    if name in _HOMES or name.endswith("Handler"):
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'methods')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
