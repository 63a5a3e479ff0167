"""A run as a bundle for the MONAI model zoo."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_dtsc.apps.export.configs import inference_config, train_config
from monai_dtsc.apps.export.copies import script_files
from monai_dtsc.apps.export.graphs import write_graphs
from monai_dtsc.apps.export.licence import APACHE, licence_of
from monai_dtsc.apps.export.metadata import model_metadata
from monai_dtsc.apps.export.serving import asks_if_color, takes_color, takes_spacing
from monai_dtsc.apps.scaffold import new_folder, write_files
from monai_dtsc.console import logging_to_console
from monai_dtsc.model.files import read_record
from monai_dtsc.model.migrations import read_metrics
from monai_dtsc.model.trained import load_model
from monai_dtsc.reports.pages import markdown_text, write_page
from monai_dtsc.templates import template

log = logging.getLogger(__name__)


def _backbone_in(entry: Any) -> str | None:
    """The first backbone that a network's config entry names, at any depth."""
    if isinstance(entry, dict) and isinstance(entry.get("backbone"), str):
        return entry["backbone"]
    inner = entry.values() if isinstance(entry, dict) else entry if isinstance(entry, list) else ()
    return next(filter(None, map(_backbone_in, inner)), None)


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
    licence = licence_of(record["settings"], _backbone_in(about.network))
    configs = {
        "inference.json": inference_config(model, trust_code),
        "metadata.json": model_metadata(model, name, metrics, metrics[side], data_source, authors, licence),
    }
    others = {"train.json": train_config(model, record), "logging.conf": template("logging.conf")}
    with new_folder(out) as draft:
        write_files(draft / "configs", configs | others)
        write_files(draft, {"LICENSE": licence.text, **script_files()})
        for folder in ("models", "docs"):
            (draft / folder).mkdir()
        # These two keys describe the training site's files.
        general: dict[str, Any] = about.reading | {"label_pattern": None, "classes": {}}
        replace(model, description=about.model_copy(update={"reading": general})).save(draft / "models")
        write_graphs(model, draft / "models", configs)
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
            task=model.task,
            preprocess=model.preprocess,
            sequences=len(about.reading.get("sequences") or ()),
            takes_color=takes_color(model),
            asks_if_color=asks_if_color(model),
            takes_spacing=takes_spacing(model),
            required=configs["metadata.json"]["required_packages_version"],
            licence=licence,
            data_source=data_source,
        )
    if licence.name != APACHE:
        log.warning(f"Licence: {licence.statement}")
    if about.transforms:
        log.warning("This model has transforms of its own, so the bundle has no serve.onnx.")
    log.info(f"Wrote the bundle {out}. Its model card is {out / 'docs' / 'README.md'}.")
    return out
