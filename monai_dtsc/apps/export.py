"""A run as a bundle for the MONAI model zoo."""

import json
import logging
import re
import warnings
import zipfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from monai_dtsc.apps.scaffold import metadata, new_folder, template, write_files
from monai_dtsc.errors import RunError
from monai_dtsc.model.files import read_record
from monai_dtsc.model.trained import Model, load_model
from monai_dtsc.networks import logits_of
from monai_dtsc.reports.pages import markdown_text, write_page
from monai_dtsc.storage import read_versioned

log = logging.getLogger(__name__)
TOLERANCE = 1e-4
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


class _Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return logits_of(self.network(image))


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
    description += (
        " Trained on generated demonstration data." * about.demonstration + " Its split was LEAKY." * about.leaky
    )
    common = {"dtype": "float32", "is_patch_data": False}
    image = {"type": "image", "format": "magnitude", "modality": "n/a", "num_channels": preprocess.channels, **common}
    image |= {
        "spatial_shape": list(preprocess.size),
        "value_range": [0, 1],
        "channel_def": {str(k): f"channel {k}" for k in range(preprocess.channels)},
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
        "label_classes": "several findings a case" if model.task.multi_label else "one class a case",
        "pred_classes": f"{len(about.classes)} logits",
        "eval_metrics": {key: scores[key] for key in scores["intervals"] if scores[key] is not None} if scores else {},
        "demonstration": about.demonstration,
        "leaky": about.leaky,
        "network_data_format": {"inputs": {"image": image}, "outputs": {"pred": pred}},
    }


def _configs(model: Model, record: dict[str, Any]) -> dict[str, Any]:
    """Built from the template and not from the run's own config, which may hold paths and names."""
    about, settings = model.description, record["settings"]
    train, inference = json.loads(template("train.json")), json.loads(template("inference.json"))
    preset = {key: settings[key] for key in _SCHEDULE if key in settings} | {
        "max_steps": record["steps"],
        "image_size": list(model.preprocess.size),
    }
    train |= {
        "method": settings["method"],
        "method_args": record["parts"].get("method_args", {}),
        "perturb": record["parts"].get("perturb"),
    }
    train |= {
        "preset": "finetune",
        "presets": {"finetune": preset},
        "weights": "@bundle_root",
        "network_def": about.network,
    }
    train |= {
        "window": model.preprocess.window or "none",
        "channel": model.preprocess.channel,
        "keep_slices": model.preprocess.keep_slices,
    }
    train |= {"channels": model.preprocess.channels, "demo": "brain" if len(model.preprocess.size) == 3 else "chest"}
    return {"configs/train.json": train, "configs/inference.json": inference | {"network_def": about.network}}


@torch.no_grad()
def _write_graphs(model: Model, folder: Path) -> None:
    """TorchScript and ONNX, each checked against the network on a batch of another size."""
    import onnx
    import onnxruntime

    network = _Logits(model.network).eval()
    generator = torch.Generator().manual_seed(0)
    example, other = torch.rand(5, model.preprocess.channels, *model.preprocess.size, generator=generator).split([2, 3])
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(network, example, check_trace=False)
        traced.save(folder / "model.ts")
        _strip_source_records(folder / "model.ts")
        shapes = {"image": {0: torch.export.Dim("batch")}}
        program: Any = torch.onnx.export(
            network,
            (example,),
            input_names=["image"],
            output_names=["pred"],
            dynamic_shapes=shapes,
            dynamo=True,
            verbose=False,
        )
        graph = program.model_proto
        for holder in (graph, graph.graph, *graph.graph.node, *graph.graph.value_info, *graph.graph.initializer):
            del holder.metadata_props[:]  # stack traces, with local paths
        onnx.save(graph, folder / "model.onnx")
        results = {
            "TorchScript": torch.jit.load(folder / "model.ts")(other),
            "ONNX": torch.from_numpy(
                onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"image": other.numpy()})[0]
            ),
        }
    for name, logits in results.items():
        gap = np.abs(model.probabilities(logits) - model.probabilities(network(other))).max()
        if not gap <= TOLERANCE:
            raise RunError(f"The {name} copy differs from the network by {gap:.2g}, so nothing was exported.")


def _strip_source_records(path: Path) -> None:
    """A traced module keeps the source lines that it came from, with their local paths."""
    with zipfile.ZipFile(path) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in kept.items():
            archive.writestr(name, content)


def export(run: Path, out: Path, authors: str, data_source: str | None) -> None:
    record, metrics, model = read_record(run), read_versioned(run / "metrics.json"), load_model(run, "cpu")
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
        reading: dict[str, Any] = about.reading | {
            "label_pattern": None,
            "classes": {},
        }  # they describe the training site's files
        replace(model, description=replace(about, reading=reading)).save(draft / "models")
        _write_graphs(model, draft / "models")
        write_page(
            draft / "docs" / "README.md",
            "model_card.md",
            name=markdown_text(name),
            warnings=["Trained on generated demonstration data."] * about.demonstration + metrics["warnings"],
            metrics=metrics,
            scores=metrics[side],
            side=side,
            shape=[model.preprocess.channels, *model.preprocess.size],
            multi_label=model.task.multi_label,
            data_source=data_source,
        )
    log.info(f"Wrote the bundle {out}. Its model card is {out / 'docs' / 'README.md'}.")
