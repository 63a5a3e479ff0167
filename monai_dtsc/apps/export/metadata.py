"""An exported bundle's metadata.json."""

import re
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from monai_dtsc.apps.export.licence import Licence
from monai_dtsc.apps.scaffold import metadata, network_data_format
from monai_dtsc.model.trained import Model

# What inference.json needs beside MONAI. The zoo installs these from PyPI, and each is an optional dependency of MONAI.
_REQUIRED = ("fire", "nibabel", "pandas", "pillow", "pydicom", "pytorch-ignite", "scipy")


def _as_text(name: str) -> str:
    """MONAI reads metadata as config, where a leading $, @ or % would be run or looked up."""
    return re.sub(r"([@%])(?=#|::)", r"\1 ", f"'{name}'" if name.startswith(("$", "@", "%")) else name)


def model_metadata(
    model: Model,
    name: str,
    metrics: dict[str, Any],
    scores: dict[str, Any] | None,
    data_source: str,
    authors: str,
    licence: Licence,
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
    required = list(_REQUIRED)
    if preprocess.decoder == 1 and len(size) == 3:  # it reads DICOM series
        required.append("itk")
    form = network_data_format(channels, size, [_as_text(name) for name in about.classes], scaled=not about.transforms)
    return metadata("Medical image classification", description, kind) | {
        "name": _as_text(name),
        "authors": _as_text(authors),
        "copyright": _as_text(f"Copyright (c) {authors}"),
        "monai_version": version("monai"),
        "pytorch_version": version("torch").partition("+")[0],
        "numpy_version": version("numpy"),
        "required_packages_version": {package: version(package) for package in required},
        "license": licence.name,
        "supported_apps": {},
        "data_source": _as_text(data_source),
        "image_classes": f"{preprocess.channels} channel(s), with intensities from 0 to 1",
        "label_classes": model.task.description,
        "pred_classes": f"{len(about.classes)} logits",
        "eval_metrics": {key: scores[key] for key in scores["intervals"] if scores[key] is not None} if scores else {},
        "decision_rule": asdict(model.decider.rule),
        "demonstration": about.demonstration,
        "leaky": about.leaky,
        "network_data_format": form,
    }
