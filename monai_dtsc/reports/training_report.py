"""report.html. Its content is also kept in report.json, from which a copy that is safe to pass on can be made."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from monai_dtsc.data import Cohort
from monai_dtsc.data.sampling import round_robin
from monai_dtsc.metrics import decide
from monai_dtsc.model.references import References
from monai_dtsc.model.trained import Model
from monai_dtsc.networks import Output
from monai_dtsc.reports import charts
from monai_dtsc.reports.explain import explain
from monai_dtsc.reports.pages import write_page
from monai_dtsc.storage import FORMAT, write_json

CARDS, MATRIX, DOTS, DOUBTFUL = 5, 40, 800, 0.2
# Paths and patterns can name patients or sites.
PRIVATE_KEYS = {
    "dataset_dir",
    "labels",
    "more_labels",
    "output_dir",
    "cache_dir",
    "weights",
    "include",
    "exclude",
    "patient_pattern",
    "label_pattern",
    "sequences",
}


def _matrix_cases(labels: np.ndarray) -> np.ndarray:
    """The places of up to MATRIX cases, even over the labels and sorted by them."""
    chosen = round_robin(labels)[:MATRIX]
    return chosen[np.argsort(labels[chosen], kind="stable")]


def _main_labels(cohort: Cohort, cases: pd.DataFrame) -> np.ndarray:
    """For a chart, a case with several findings counts under its first."""
    labels = cases["label"].str.partition("|")[0] if cohort.multi_label else cases["label"]
    return labels.to_numpy(str)


def _feature_charts(
    cohort: Cohort, cases: dict[str, pd.DataFrame], outputs: dict[str, Output], side: str | None
) -> dict[str, str]:
    features, labels = F.normalize(outputs["train"].features), _main_labels(cohort, cases["train"])
    shown = np.random.default_rng(0).permutation(len(labels))[:DOTS]
    made = {"scatter": charts.scatter(features[shown].numpy(), labels[shown])}
    if side:
        held = _main_labels(cohort, cases[side])
        rows, columns = _matrix_cases(held), _matrix_cases(labels[labels != ""])
        cosines = F.normalize(outputs[side].features[rows]) @ features[torch.from_numpy(labels != "")][columns].T
        made["similarity"] = charts.similarity(cosines.numpy(), held[rows], labels[labels != ""][columns])
    return made


def _cards(
    model: Model, cohort: Cohort, references: References, cases: pd.DataFrame, logits: torch.Tensor, limit: float
) -> list[dict[str, Any]]:
    """The cases that the model gets wrong most firmly, with less than `limit` of doubt."""
    probabilities, marks = model.probabilities(logits), cohort.marks(cases)
    wrong = (decide(probabilities, model.description.thresholds) != marks) & (marks >= 0)
    wrong &= (marks == 0) | cohort.multi_label  # with one class a case, it is the class said that counts
    belief = np.where(wrong, np.where(marks == 1, probabilities, 1 - probabilities), np.inf).min(axis=1)
    chosen = [place for place in np.argsort(belief)[:CARDS] if belief[place] < limit]
    dataset = cohort.dataset(cases)
    return [
        explain(model, references, dataset[place]["image"], *cases[["image", "label"]].iloc[place]) for place in chosen
    ]


def write_report(
    folder: Path,
    model: Model,
    cohort: Cohort,
    cases: dict[str, pd.DataFrame],
    outputs: dict[str, Output],
    references: References,
    metrics: dict[str, Any],
    record: dict[str, Any],
) -> None:
    """`cases` and `outputs` are by side; those of "train" are a sample."""
    side = next((side for side in ("test", "val") if metrics[side]), None)
    history = record["history"]
    losses = [
        (row["step"], {name: value for name, value in row.items() if name != "step"}) for row in history["losses"]
    ]
    drawn = {"losses": charts.by_step(losses, "weighted loss term")}
    for name, y in (("auc", "validation AUC"), ("disagreements", "cases decided unlike the student")):
        if any(row[name] for row in history["validation"]):
            drawn[name] = charts.by_step([(row["step"], row[name]) for row in history["validation"]], y, "o")
    mistakes = []
    if side:
        labeled = torch.tensor((cases[side]["label"] != "").tolist())
        cases, outputs = (
            cases | {side: cases[side][labeled.numpy()]},
            outputs | {side: Output(*(part[labeled] for part in outputs[side]))},
        )
        probabilities, marks = model.probabilities(outputs[side].logits), cohort.marks(cases[side])
        drawn["roc"] = charts.roc(probabilities, marks, cohort.classes)
        drawn["reliability"] = charts.reliability(probabilities, marks, cohort.multi_label)
        mistakes = _cards(model, cohort, references, cases[side], outputs[side].logits, np.inf)
    drawn |= _feature_charts(cohort, cases, outputs, side)
    others = [name for name in ("train", "val") if name in outputs and name != side]
    logits = torch.cat([outputs[name].logits for name in others])
    settings = {
        key: value for key, value in record["settings"].items() if key != "presets" and value not in (None, [], {})
    }
    content = {
        "format": FORMAT,
        "metrics": metrics,
        "side": side,
        "by_class": cohort.by_class().reset_index().to_numpy().tolist(),
        "charts": drawn,
        "settings": {key: value for key, value in settings.items() if key not in PRIVATE_KEYS},
        "method_args": record["parts"].get("method_args"),
        "versions": {**record["versions"], "precision": record["precision"], "steps": record["steps"]},
        "private": {
            "settings": {key: value for key, value in settings.items() if key in PRIVATE_KEYS},
            "mistakes": mistakes,
            "doubtful": _cards(
                model, cohort, references, pd.concat([cases[name] for name in others]), logits, DOUBTFUL
            ),
        },
    }
    write_json(folder / "report.json", content)
    write_page(
        folder / "report.html", "report.html", **content | ({"private": None} if settings["shareable_report"] else {})
    )
