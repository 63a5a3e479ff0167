"""A run as a bundle for the MONAI model zoo."""

import logging
import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from monai_dtsc.apps.export_graphs import write_graphs
from monai_dtsc.apps.scaffold import metadata, new_folder, write_files
from monai_dtsc.bundle_config import references_in
from monai_dtsc.console import logging_to_console
from monai_dtsc.model.files import CALIBRATED, read_record
from monai_dtsc.model.migrations import read_metrics
from monai_dtsc.model.trained import Model, load_model
from monai_dtsc.reports.pages import markdown_text, write_page
from monai_dtsc.templates import config_template, template

log = logging.getLogger(__name__)
_SCHEDULE = (
    "labeled_batch",
    "unlabeled_batch",
    "learning_rate",
    "weight_decay",
    "cosine",
    "balance",
    "freeze",
    "validations",
    "method_defaults",
)


def _as_text(name: str) -> str:
    """MONAI reads metadata as config, where a leading $, @ or % would be run or looked up."""
    return re.sub(r"([@%])(?=#|::)", r"\1 ", f"'{name}'" if name.startswith(("$", "@", "%")) else name)


def _metadata(
    model: Model, name: str, metrics: dict[str, Any], scores: dict[str, Any] | None, data_source: str, authors: str
) -> dict[str, Any]:
    about, preprocess = model.description, model.preprocess
    kind = f"{len(preprocess.size)}D medical images"
    description = (
        f"A classifier of {kind} into {len(about.classes)} classes, trained with the method {metrics['method']}."
    )
    if about.demonstration:
        description += " Trained on generated demonstration data."
    if about.leaky:
        description += " Its split was LEAKY."
    channels, *size = model.input_shape
    common = {"dtype": "float32", "is_patch_data": False}
    image = {"type": "image", "format": "magnitude", "modality": "n/a", "num_channels": channels, **common}
    image |= {
        "spatial_shape": size,
        "value_range": [] if about.transforms else [0, 1],
        "channel_def": {str(k): f"channel {k}" for k in range(channels)},
    }
    pred = {
        "type": "logits",
        "format": "classification",
        "num_channels": len(about.classes),
        "spatial_shape": [],
        "value_range": [],
        **common,
    }
    pred["channel_def"] = {str(k): _as_text(name) for k, name in enumerate(about.classes)}
    return metadata("Medical image classification", description, kind) | {
        "name": _as_text(name),
        "authors": _as_text(authors),
        "copyright": f"Copyright (c) {authors}",
        "monai_version": version("monai"),
        "pytorch_version": version("torch"),
        "numpy_version": version("numpy"),
        "required_packages_version": {
            package: version(package) for package in ("monai-dtsc", "pytorch-ignite", "timm")
        },
        "supported_apps": {},
        "data_source": _as_text(data_source),
        "image_classes": f"{preprocess.channels} channel(s), with intensities from 0 to 1",
        "label_classes": model.task.description,
        "pred_classes": f"{len(about.classes)} logits",
        "eval_metrics": {key: scores[key] for key in scores["intervals"] if scores[key] is not None} if scores else {},
        "demonstration": about.demonstration,
        "leaky": about.leaky,
        "network_data_format": {"inputs": {"image": image}, "outputs": {"pred": pred}},
    }


def _portable(entry: Any, train: dict[str, Any]) -> bool:
    """Whether an entry of the run's config refers only to entries that the exported one has."""
    return all(id.partition("::")[0] in train for id in references_in(entry))


def _configs(model: Model, record: dict[str, Any]) -> dict[str, Any]:
    """Built from the template and not from the run's own config, which may hold paths and names."""
    about, parts, calibration = model.description, record["parts"], model.calibration
    settings = record["settings"] | record["optimizer"]
    train, inference = config_template("train.json"), config_template("inference.json")
    rates = {key: train["optimizer"][key] for key in ("lr", "weight_decay")}
    train |= {id: parts[id] for id in ("method_args", "perturb", "loss", "optimizer") if _portable(parts[id], train)}
    if isinstance(train["optimizer"], dict):  # the preset holds the rates that were used
        train["optimizer"] = train["optimizer"] | {key: rates[key] for key in rates if key in train["optimizer"]}
    train["preprocessing"]["transforms"] += about.transforms
    network = {
        "_target_": CALIBRATED,
        "network": about.network,
        "temperature": calibration.temperature,
        "offsets": calibration.offsets,
    }
    preset = {key: settings[key] for key in _SCHEDULE if key in settings}
    preset |= {"max_steps": record["steps"], "image_size": list(model.preprocess.size)}
    train |= {
        "method": settings["method"],
        "preset": "finetune",
        "presets": {"finetune": preset},
        "weights": "@bundle_root",
        "network_def": network,
        "window": model.preprocess.window or "none",
        "channel": model.preprocess.channel,
        "keep_slices": model.preprocess.keep_slices,
        "decoder": model.preprocess.decoder,
        "channels": model.preprocess.channels,
        "demo": "brain" if len(model.preprocess.size) == 3 else "chest",
    }
    inference |= {"network_def": network}
    if about.transforms:  # spelled out, so that they can be read and overridden
        inference["preprocessing"]["transforms"][1:] = about.transforms
    return {"configs/train.json": train, "configs/inference.json": inference}


@logging_to_console()
def export(
    run: str | Path,
    out: str | Path,
    authors: str = "the authors of this model",
    data_source: str | None = None,
    trust_code: bool = False,
) -> Path:
    """Write a finished run as a bundle for the MONAI model zoo, and return its folder.

    Args:
        run: the run's folder.
        out: a new or empty folder.
        authors: for the bundle's metadata.
        data_source: where the training data came from, for the model card.
        trust_code: as in `load_model`.

    Example:
        monai_dtsc.export("runs/first", "chest_xray_classification", authors="Our group")
    """
    run, out = Path(run), Path(out)
    record, metrics, model = read_record(run), read_metrics(run), load_model(run, "cpu", trust_code)
    about = model.description
    data_source = "generated demonstration data" if about.demonstration else data_source or "not stated"
    side = "test" if metrics["test"] else "val"
    name = out.resolve().name
    with new_folder(out) as draft:
        files = _configs(model, record) | {
            "configs/logging.conf": template("logging.conf"),
            "LICENSE": template("LICENSE"),
        }
        files["configs/metadata.json"] = _metadata(model, name, metrics, metrics[side], data_source, authors)
        write_files(draft, files)
        for folder in ("models", "docs"):
            (draft / folder).mkdir()
        general: dict[str, Any] = about.reading | {
            "label_pattern": None,
            "classes": {},
        }  # those describe the training site's files
        replace(model, description=about.model_copy(update={"reading": general})).save(draft / "models")
        write_graphs(model, draft / "models")
        write_page(
            draft / "docs" / "README.md",
            "model_card.md",
            name=markdown_text(name),
            warnings=metrics["warnings"],
            metrics=metrics,
            scores=metrics[side],
            side=side,
            shape=model.input_shape,
            has_transforms=bool(about.transforms),
            activation=model.task.activation,
            data_source=data_source,
        )
    log.info(f"Wrote the bundle {out}. Its model card is {out / 'docs' / 'README.md'}.")
    return out
