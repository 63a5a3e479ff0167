"""Writing bundles. All share one template; `templates/bundles` holds what is particular to each."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from monai_dtsc import __version__
from monai_dtsc.errors import InputError, unknown
from monai_dtsc.model.migrations import upgrade_config
from monai_dtsc.templates import TEMPLATES, config_template, config_text, package_presets, template

SCHEMA = "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json"


def bundle_names() -> list[str]:
    return sorted(path.stem for path in (TEMPLATES / "bundles").glob("*.yaml"))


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


def network_data_format(
    channels: int, size: Sequence[int | str], classes: Sequence[str], modality: str = "n/a", scaled: bool = True
) -> dict[str, Any]:
    """What a network takes and gives, in the form of MONAI's metadata. `scaled` input lies between 0 and 1."""
    common = {"dtype": "float32", "is_patch_data": False}
    image = {
        "type": "image",
        "format": "magnitude",
        "modality": modality,
        "num_channels": channels,
        "spatial_shape": list(size),
        "value_range": [0, 1] if scaled else [],
        "channel_def": {str(place): f"channel {place}" for place in range(channels)},
    }
    pred = {
        "type": "logits",
        "format": "classification",
        "num_channels": len(classes),
        "spatial_shape": [],
        "value_range": [],
        "channel_def": {str(place): name for place, name in enumerate(classes)},
    }
    return {"inputs": {"image": image | common}, "outputs": {"pred": pred | common}}


def _untrained_metadata(spec: dict[str, Any]) -> dict[str, Any]:
    """The data decide a network's input and classes. Until then they are those of the data that the bundle is for."""
    description = (
        "Semi-supervised training on your own cases. They decide the input and the classes, and network_data_format "
        "gives those of the public data that the bundle was written for."
    )
    network = spec["network"]
    form = network_data_format(network["channels"], ["*"] * network["dims"], network["classes"], spec["modality"])
    return metadata(spec["task"], description, spec["modality"]) | {"network_data_format": form}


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
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else config_text(content), encoding="utf-8")


def _spec(name: str) -> dict[str, Any]:
    if name not in bundle_names():
        raise unknown("bundle", name, bundle_names())
    return yaml.safe_load(template(f"bundles/{name}.yaml"))


def read_bundle(bundle: str | None) -> dict[str, Any]:
    """The train.json of one of our bundles by name, of a bundle's folder, or with None the bare template."""
    entries = config_template("train.json")
    if bundle is None:
        return entries
    if bundle not in bundle_names() and Path(bundle).exists():
        return upgrade_config(json.loads(config_file(bundle).read_bytes()))
    spec, place = _spec(bundle), list(entries).index("presets")
    train = dict([*list(entries.items())[:place], *spec["keys"].items(), *list(entries.items())[place:]])
    train["presets"] = {preset: spec[preset] for preset in package_presets() if preset in spec}
    transforms = [{"_target_": f"monai_dtsc.transforms.{kind}", **values} for kind, values in spec["perturb"].items()]
    return train | {"perturb": {"_target_": spec.get("compose", "Compose"), "transforms": transforms}}


def bundle_folder(bundle: str | None) -> Path:
    """Where the bundle lies. One of ours, given by its name, lies nowhere, and is taken to be here."""
    if bundle is None or bundle in bundle_names():
        return Path(bundle or "bundle").absolute()
    folder = config_file(bundle).absolute().parent
    return folder.parent if folder.name == "configs" else folder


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
        "inference.json": config_template("inference.json"),
        "metadata.json": _untrained_metadata(spec),
        "logging.conf": template("logging.conf"),
        "LICENSE": template("LICENSE"),
        "docs/README.md": template("bundle.md").format(task=spec["task"], data=spec["data"].strip()),
    }
    with new_folder(folder) as draft:
        write_files(draft, files)
