"""A bundle's config, as a job sees it: its keys, and the parts that it builds."""

import copy
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self, TypeVar

from monai.bundle import ConfigParser, ConfigWorkflow
from monai.bundle.utils import DEFAULT_EXP_MGMT_SETTINGS, DEFAULT_HANDLERS_ID
from monai.handlers import MLFlowHandler

from monai_dtsc.data.settings import Keys
from monai_dtsc.errors import InputError, unknown
from monai_dtsc.templates import config_template

K = TypeVar("K", bound=Keys)
_MONAI_KEYS = {"imports", "initialize", "finalize", "save_execute_config"}
_TRACKING_KEYS = {"tracking_uri", "experiment_name", "run_name", "is_not_rank0"}  # --tracking mlflow adds them
_SECTIONS = ("train", "validate")
_CLASS_NAMES = {"positive", "classes", "mismatch_classes"}  # a class named $1 is text, and no expression


def _ids(entries: Mapping[str, Any]) -> list[str]:
    nested = [f"{section}::{key}" for section in _SECTIONS for key in entries.get(section) or ()]
    return [*entries, *nested]


def _is_tracker(entry: Any) -> bool:
    return isinstance(entry, dict) and str(entry.get("_target_")).rpartition(".")[2] == "MLFlowHandler"


def _without_trackers(entry: Any) -> Any:
    if isinstance(entry, dict):
        return {key: _without_trackers(inner) for key, inner in entry.items()}
    return [inner for inner in entry if not _is_tracker(inner)] if isinstance(entry, list) else entry


def _tracking_settings(tracking: Any) -> dict[str, Any]:
    """What `--tracking` names: MONAI's own settings for a tool, or the user's."""
    if isinstance(tracking, str) and tracking in DEFAULT_EXP_MGMT_SETTINGS:
        return copy.deepcopy(DEFAULT_EXP_MGMT_SETTINGS[tracking])
    if not isinstance(tracking, dict) and not Path(str(tracking)).is_file():
        raise unknown("tracking", str(tracking), DEFAULT_EXP_MGMT_SETTINGS)
    return ConfigParser.load_config_files(tracking)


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
        changes = {"bundle_root": str(root), "config": config, **keys}
        tracking = changes.pop("tracking", None)
        for key, value in changes.items():
            if key == "positive" and isinstance(value, str | list):  # MONAI looks for macros in text and in lists
                value = (value,) if isinstance(value, str) else tuple(value)
            try:
                config.parser[key] = str(value) if isinstance(value, Path) else value
            except (KeyError, IndexError, TypeError, ValueError):
                raise unknown("key", key, [name.replace("::", "#") for name in _ids(entries)]) from None
        if tracking is not None:
            ConfigWorkflow.patch_bundle_tracking(config.parser, _tracking_settings(tracking))
        return config

    def get(self, id: str) -> Any:
        """The part with this id, which is built on first use."""
        return self.parser.get_parsed_content(id)

    def _tracker_ids(self) -> list[str]:
        lists = {engine["handlers"]: self.parser.get(engine["handlers"]) for engine in DEFAULT_HANDLERS_ID.values()}
        return [
            f"{id}#{place}"
            for id, handlers in lists.items()
            if isinstance(handlers, list)
            for place, entry in enumerate(handlers)
            if _is_tracker(entry)
        ]

    def trackers(self) -> list[MLFlowHandler]:
        """The handlers that `--tracking mlflow` has added. Only the first rank has any."""
        return [handler for handler in map(self.get, self._tracker_ids()) if handler is not None]

    def _check_tracking(self, defaults: Mapping[str, Any]) -> None:
        entries = self.parser.get()
        if self._tracker_ids():
            if not find_spec("mlflow"):
                raise InputError("--tracking mlflow needs MLflow. Run: pip install mlflow")
            return
        for key in sorted(_TRACKING_KEYS - references_in(entries)):
            if entries.get(key) not in (None, defaults.get(key)):
                raise InputError(f"{key} has no effect without tracking. Add --tracking mlflow.")

    def with_entries(self, **entries: Any) -> Self:
        """A copy with other entries, which builds all its parts afresh."""
        return replace(self, parser=ConfigParser({**self.parser.get(), **entries}))

    def settings(self, kind: type[K], template: str) -> K:
        """The keys. One that is neither ours nor referred to is an error, since MONAI would ignore it."""
        entries, defaults = self.parser.get(), config_template(template)
        self._check_tracking(defaults)
        known, used = {*kind.model_fields, *_ids(defaults), *_MONAI_KEYS, *_TRACKING_KEYS}, references_in(entries)
        for key in _ids(entries):
            if not (key in known or key.startswith("_") or any(f"{id}::".startswith(f"{key}::") for id in used)):
                raise unknown("key", key.replace("::", "#"), [name.replace("::", "#") for name in known])
        given = entries.keys() & kind.model_fields.keys()
        return kind.of({key: entries[key] if key in _CLASS_NAMES else self.get(key) for key in given})

    def parts(self, kind: type[Keys]) -> dict[str, Any]:
        """The entries that say what is trained and how, as they were written. Tracking is none of them."""
        tracking = {"save_execute_config", *(_TRACKING_KEYS if self._tracker_ids() else ["tracking_uri"])}
        skipped = {*kind.model_fields, "_meta_", "bundle_root", "config", *tracking} - {"method_args"}
        parts = {key: _without_trackers(value) for key, value in self.parser.get().items() if key not in skipped}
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
