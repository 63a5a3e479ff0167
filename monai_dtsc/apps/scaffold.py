"""Writing bundles. All share one template; `templates/bundles` holds what is particular to each."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from monai_dtsc import __version__
from monai_dtsc.errors import InputError, unknown

TEMPLATES = Path(__file__).parent / "templates"
SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"
_WIDTH = 120


def template(name: str) -> str:
    return (TEMPLATES / name).read_text(encoding="utf-8")


def bundle_names() -> list[str]:
    return sorted(path.stem for path in (TEMPLATES / "bundles").glob("*.yaml"))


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
    return f"{flat[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{flat[-1]}" + "\n" * (not indent)


def metadata(task: str, description: str, modality: str) -> dict[str, Any]:
    """What is true of a bundle before it has a model."""
    return {
        "schema": SCHEMA,
        "version": "0.1.0",
        "changelog": {"0.1.0": "first version"},
        "monai_version": "1.6.2",
        "pytorch_version": "2.8",
        "numpy_version": "2.0",
        "required_packages_version": {"monai-dtsc": __version__, "pytorch-ignite": "0.5.5"},
        "name": task,
        "task": task,
        "description": description,
        "authors": "monai-dtsc contributors",
        "copyright": "Copyright (c) monai-dtsc contributors",
        "intended_use": "Research only. This is not a medical device.",
        "data_type": modality,
        "references": [
            "Zhang et al., Judge Like a Real Doctor: Dual Teacher Sample Consistency Framework "
            "for Semi-supervised Medical Image Classification"
        ],
    }


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A draft that becomes `folder` once it is whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists, and is never overwritten. Choose a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft") as parent:
        (draft := Path(parent) / "bundle").mkdir()
        yield draft
        draft.replace(folder)


def write_files(folder: Path, files: dict[str, Any]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else config_text(content), encoding="utf-8")


def _spec(name: str) -> dict[str, Any]:
    if name not in bundle_names():
        raise unknown("bundle", name, bundle_names())
    return yaml.safe_load(template(f"bundles/{name}.yaml"))


def read_bundle(bundle: str | None) -> dict[str, Any]:
    """The train.json of one of our bundles by name, of a bundle's folder, or with None the bare template."""
    entries = json.loads(template("train.json"))
    if bundle is None:
        return entries
    if bundle not in bundle_names() and Path(bundle).exists():
        return json.loads(config_file(bundle).read_bytes())
    spec, place = _spec(bundle), list(entries).index("presets")
    train = dict([*list(entries.items())[:place], *spec["keys"].items(), *list(entries.items())[place:]])
    for preset, values in train["presets"].items():
        values.update(spec.get(preset, {}))
    transforms = [{"_target_": f"monai_dtsc.transforms.{kind}", **values} for kind, values in spec["perturb"].items()]
    return train | {"perturb": {"_target_": spec.get("compose", "Compose"), "transforms": transforms}}


def config_file(bundle: str) -> Path:
    places = [Path(bundle), Path(bundle, "train.json"), Path(bundle, "configs", "train.json")]
    for place in places:
        if place.is_file():
            return place
    raise InputError(f"{bundle} has no train.json. Give a bundle's folder, or one of: {', '.join(bundle_names())}.")


def init_bundle(name: str, folder: Path) -> None:
    spec, train = _spec(name), read_bundle(name)
    files = {
        "train.json": train,
        "inference.json": json.loads(template("inference.json")),
        "metadata.json": metadata(spec["task"], "Semi-supervised training on your own cases.", spec["modality"]),
        "logging.conf": template("logging.conf"),
        "LICENSE": template("LICENSE"),
        "docs/README.md": template("bundle.md").format(task=spec["task"], data=spec["data"].strip()),
    }
    with new_folder(folder) as draft:
        write_files(draft, files)
