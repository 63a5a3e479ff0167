"""The files that bundles and studies are written from, and the presets."""

import json
from pathlib import Path
from typing import Any

import yaml

TEMPLATES = Path(__file__).parent
_WIDTH = 120


def template(name: str) -> str:
    return (TEMPLATES / name).read_text(encoding="utf-8")


def config_template(name: str) -> dict[str, Any]:
    """The entries of train.json or inference.json."""
    return json.loads(template(name))


def package_presets() -> dict[str, dict[str, Any]]:
    return yaml.safe_load(template("presets.yaml"))


def config_text(value: Any, indent: str = "") -> str:
    """JSON with as many entries on a line as fit, so that a config can be read at a glance."""
    flat, inner = json.dumps(value), indent + "  "
    if not isinstance(value, dict | list) or (indent and len(flat) + len(inner) < _WIDTH - 8):
        return flat
    pairs = (
        [(f"{json.dumps(key)}: ", item) for key, item in value.items()]
        if isinstance(value, dict)
        else [("", item) for item in value]
    )
    lines: list[str] = []
    for entry in (name + config_text(item, inner) for name, item in pairs):
        if indent and lines and "{" not in entry + lines[-1] and len(inner + lines[-1] + entry) < _WIDTH - 3:
            lines[-1] += f", {entry}"
        else:
            lines.append(entry)
    return f"{flat[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{flat[-1]}" + ("" if indent else "\n")
