"""Between a bundle's config and our code: its keys, its logging and its errors."""

import inspect
import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_dtsc import ranks
from monai_dtsc.apps.console import log_to_console
from monai_dtsc.apps.scaffold import template
from monai_dtsc.data.settings import Keys
from monai_dtsc.errors import explanation, unknown

K = TypeVar("K", bound=Keys)
T = TypeVar("T")
_MONAI_KEYS = {"imports", "initialize", "finalize", "save_execute_config"}


def _caller(kind: type[T]) -> T | None:
    """MONAI gives a component no way to its own config, and ignores keys that nothing reads. The stack has both."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def bundle_root() -> str:
    """The folder of the bundle that is running."""
    workflow = _caller(ConfigWorkflow)
    folder = workflow.config_root_path if workflow else Path()
    return str((folder.parent if folder.name == "configs" else folder).absolute())


class Config:
    """The config that is being run."""

    def __init__(self, name: str) -> None:
        parser = _caller(ConfigParser)
        assert parser is not None, "A job is made by a bundle's config."
        self.parser, self._own = parser, json.loads(template(name))
        _shorten_errors()
        log_to_console()

    def settings(self, kind: type[K]) -> K:
        """Its keys. One that is neither ours nor referred to is an error."""
        config = self.parser.get()
        used = set(re.findall(r"@([\w:]+)", json.dumps(config, default=str)))
        known = {*kind.model_fields, *self._own, *_MONAI_KEYS, *(f"train::{key}" for key in self._own.get("train", ()))}
        for key in (*config, *(f"train::{key}" for key in config.get("train", ()))):
            if (
                key not in known
                and not key.startswith("_")
                and not any(f"{ref}::".startswith(f"{key}::") for ref in used)
            ):
                raise unknown("key", key.replace("::", "#"), known)
        return kind.of({key: self.parser.get_parsed_content(key) for key in config if key in kind.model_fields})

    def parts(self, kind: type[Keys]) -> dict[str, Any]:
        """The entries that say what is trained and how, as written."""
        skipped = {*kind.model_fields, "_meta_", "bundle_root"} - {"method_args"}
        parts = {key: value for key, value in self.parser.get().items() if key not in skipped}
        return json.loads(json.dumps(parts, default=lambda value: type(value).__name__))

    def resolved(self, id: str) -> Any:
        """An entry that has been built, with the values of its references filled in."""
        item = self.parser.ref_resolver.get_item(id)
        return item and item.get_config()


def _shorten_errors() -> None:
    """MONAI buries an error under several tracebacks. Print only the message where it is one of ours."""
    if getattr(sys.excepthook, "__module__", None) == __name__:
        return
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if message := explanation(error):
            print(f"\nError: {message}", file=sys.stderr)
        else:
            usual(kind, error, trace)

    sys.excepthook = hook


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    handler = logging.FileHandler(file, encoding="utf-8") if ranks.rank() == 0 else logging.NullHandler()
    logging.getLogger("monai_dtsc").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("monai_dtsc").removeHandler(handler)
        handler.close()
