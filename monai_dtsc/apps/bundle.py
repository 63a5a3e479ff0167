"""The glue to `python -m monai.bundle run`, and to MONAI's workflows."""

import inspect
import sys
from pathlib import Path
from types import TracebackType
from typing import TypeVar

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.errors import InputError, own_error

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
    program = getattr(sys.modules["__main__"], "__spec__", None)
    is_command = program is not None and program.name == "monai.bundle.__main__"
    if is_command:
        sys.excepthook = _print_briefly
    return BundleConfig(parser, Path(bundle_root()), owns_process=is_command)


def _print_briefly(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """MONAI buries an error under several tracebacks. Print only the message where it is one of ours."""
    if cause := own_error(error):
        print(f"\nError: {cause}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, trace)
