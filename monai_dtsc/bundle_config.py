"""A bundle's config, as a job sees it: its keys, and the parts that it builds."""

import copy
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from monai.bundle import ConfigParser

from monai_dtsc.data.settings import Keys
from monai_dtsc.errors import unknown
from monai_dtsc.templates import config_template

K = TypeVar("K", bound=Keys)
_MONAI_KEYS = {"imports", "initialize", "finalize", "save_execute_config"}
_SECTIONS = ("train", "validate")
_CLASS_NAMES = {"positive", "classes", "mismatch_classes"}  # a class named $1 is text, and no expression


def _ids(entries: Mapping[str, Any]) -> list[str]:
    nested = [f"{section}::{key}" for section in _SECTIONS for key in entries.get(section) or ()]
    return [*entries, *nested]


def references_in(entry: Any) -> set[str]:
    """The ids that an entry refers to with @."""
    return set(re.findall(r"@([\w:]+)", json.dumps(entry, default=str).replace("#", "::")))


@dataclass
class BundleConfig:
    """A config that MONAI has read.

    Args:
        parser: holds the entries, with any overrides.
        root: the bundle's folder.
        owns_process: whether this process was started only to run the bundle, so that its settings may be tuned.
    """

    parser: ConfigParser
    root: Path
    owns_process: bool = False

    @classmethod
    def of(cls, entries: Mapping[str, Any], root: Path, keys: Mapping[str, Any]) -> Self:
        """A config that runs without MONAI's command. `keys` override its entries, as on the command line."""
        config = cls(ConfigParser(copy.deepcopy(dict(entries))), root)
        for key, value in {"bundle_root": str(root), "config": config, **keys}.items():
            if key == "positive" and isinstance(value, str | list):  # MONAI looks for macros in text and in lists
                value = (value,) if isinstance(value, str) else tuple(value)
            try:
                config.parser[key] = str(value) if isinstance(value, Path) else value
            except (KeyError, IndexError, TypeError, ValueError):
                raise unknown("key", key, [name.replace("::", "#") for name in _ids(entries)]) from None
        return config

    def get(self, id: str) -> Any:
        """The part with this id, which is built on first use."""
        return self.parser.get_parsed_content(id)

    def with_entries(self, **entries: Any) -> Self:
        """A copy with other entries, which builds all its parts afresh."""
        return replace(self, parser=ConfigParser({**self.parser.get(), **entries}))

    def settings(self, kind: type[K], template: str) -> K:
        """The keys. One that is neither ours nor referred to is an error, since MONAI would ignore it."""
        entries = self.parser.get()
        known, used = {*kind.model_fields, *_ids(config_template(template)), *_MONAI_KEYS}, references_in(entries)
        for key in _ids(entries):
            if not (key in known or key.startswith("_") or any(f"{id}::".startswith(f"{key}::") for id in used)):
                raise unknown("key", key.replace("::", "#"), [name.replace("::", "#") for name in known])
        given = entries.keys() & kind.model_fields.keys()
        return kind.of({key: entries[key] if key in _CLASS_NAMES else self.get(key) for key in given})

    def parts(self, kind: type[Keys]) -> dict[str, Any]:
        """The entries that say what is trained and how, as they were written."""
        skipped = {*kind.model_fields, "_meta_", "bundle_root", "config"} - {"method_args"}
        parts = {key: value for key, value in self.parser.get().items() if key not in skipped}
        return json.loads(json.dumps(parts, default=lambda value: type(value).__name__))

    def written_out(self, id: str) -> Any:
        """An entry with its references and expressions filled in, but with no component built."""
        entry = self.parser[id]
        if isinstance(entry, dict):
            keys = [key for key in entry if key not in ("_desc_", "_requires_")]
            return {key: self.written_out(f"{id}::{key}") for key in keys}
        if isinstance(entry, list):
            return [self.written_out(f"{id}::{place}") for place in range(len(entry))]
        if isinstance(entry, str) and entry.startswith("@"):
            return self.written_out(entry[1:])
        return self.get(id)
