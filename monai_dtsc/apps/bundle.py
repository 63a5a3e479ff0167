"""The glue to `python -m monai.bundle run`, and to MONAI's workflows."""

import inspect
from pathlib import Path
from typing import TypeVar

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.errors import InputError, is_monais_command, print_errors_briefly

T = TypeVar("T")


def _caller(kind: type[T]) -> T | None:
    """MONAI gives an entry no way to its own config, and ignores keys that nothing reads. The call stack has both."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def bundle_root() -> str:
    """The folder of the bundle that MONAI is running."""
    workflow = _caller(ConfigWorkflow)
    folder = workflow.config_root_path if workflow else Path()
    return str((folder.parent if folder.name == "configs" else folder).absolute())


def running_config() -> BundleConfig:
    """The config that MONAI is running, for its entry `config`. The Python API fills that entry itself."""
    parser = _caller(ConfigParser)
    if parser is None:
        raise InputError("No bundle is running. From Python, call monai_dtsc.train(bundle, **keys).")
    print_errors_briefly()
    return BundleConfig(parser, Path(bundle_root()), owns_process=is_monais_command())
