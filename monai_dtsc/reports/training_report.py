"""report.html. Its content is also kept in report.json, from which a copy that is safe to pass on can be made."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from monai_dtsc.data import Cohort, with_transform
from monai_dtsc.data.sampling import round_robin
from monai_dtsc.model.references import References
from monai_dtsc.model.scoring import Scored
from monai_dtsc.model.trained import Model
from monai_dtsc.networks import LinearProbe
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
    "groups_from",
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
    separator = cohort.task.separator
    return (cases["label"].str.partition(separator)[0] if separator else cases["label"]).to_numpy(str)


def _feature_charts(cohort: Cohort, train: Scored, held_out: Scored | None) -> dict[str, str]:
    assert train.features is not None
    features, labels = F.normalize(train.features), _main_labels(cohort, train.cases)
    shown = np.random.default_rng(0).permutation(len(labels))[:DOTS]
    made = {"scatter": charts.scatter(features[shown].numpy(), labels[shown])}
    if held_out is not None and held_out.features is not None:
        held = _main_labels(cohort, held_out.cases)
        rows, columns = _matrix_cases(held), _matrix_cases(labels[labels != ""])
        cosines = F.normalize(held_out.features[rows]) @ features[torch.from_numpy(labels != "")][columns].T
        made["similarity"] = charts.similarity(cosines.numpy(), held[rows], labels[labels != ""][columns])
    return made


def _labeled_only(scored: Scored) -> Scored:
    rows = np.flatnonzero(scored.cases["label"] != "")
    return Scored(
        scored.cases.iloc[rows], scored.probabilities[rows], None if scored.features is None else scored.features[rows]
    )


def _cards(
    model: Model, cohort: Cohort, references: References, sides: list[Scored], limit: float
) -> list[dict[str, Any]]:
    """The cases that are predicted wrongly most firmly, with less than `limit` of probability left for their label."""
    cases, probabilities = (
        pd.concat([side.cases for side in sides]),
        np.concatenate([side.probabilities for side in sides]),
    )
    marks = cohort.marks(cases)
    wrong = (model.decider.decide(probabilities) != marks) & (marks >= 0)
    if cohort.task.exclusive:
        wrong &= marks == 0  # it is the class predicted that counts
    belief = np.where(wrong, np.where(marks == 1, probabilities, 1 - probabilities), np.inf).min(axis=1)
    chosen = [place for place in np.argsort(belief)[:CARDS] if belief[place] < limit]
    images, labels = list(cases["image"]), list(cases["label"])
    dataset = with_transform(cohort.dataset(cases), model.transform)
    with_map = not isinstance(model.network, LinearProbe)  # the maps would take longer than all the rest of its run
    return [
        explain(
            model, references, dataset[place]["image"], images[place], labels[place], probabilities[place], with_map
        )
        for place in chosen
    ]


def write_report(
    folder: Path,
    model: Model,
    cohort: Cohort,
    sides: dict[str, Scored],
    references: References,
    metrics: dict[str, Any],
    record: dict[str, Any],
) -> None:
    """The cases of `sides["train"]` are a sample."""
    side = next((side for side in ("test", "val") if metrics[side]), None)
    history = record["history"]
    losses = [
        (row["step"], {name: value for name, value in row.items() if name != "step"}) for row in history["losses"]
    ]
    drawn = {"losses": charts.by_step(losses, "weighted loss term")}
    for name, y in (
        ("auc", f"validation {metrics['chosen'].get('metric', 'auc')}"),
        ("disagreements", "cases decided unlike the student"),
    ):
        if any(row[name] for row in history["validation"]):
            drawn[name] = charts.by_step([(row["step"], row[name]) for row in history["validation"]], y, "o")
    mistakes, held_out = [], _labeled_only(sides[side]) if side else None
    if side and held_out:
        marks, review = cohort.marks(held_out.cases), metrics[side]["review"]
        drawn["roc"] = charts.roc(held_out.probabilities, marks, cohort.classes)
        drawn["reliability"] = charts.reliability(held_out.probabilities, marks, cohort.task.exclusive)
        drawn["review"] = charts.review(review["curve"], review["share"], review["errors_left"])
        mistakes = _cards(model, cohort, references, [held_out], np.inf)
    drawn |= _feature_charts(cohort, sides["train"], held_out)
    others = [sides[name] for name in ("train", "val") if name in sides and name != side]
    settings = record["settings"] | record["optimizer"]
    settings = {key: value for key, value in settings.items() if key != "presets" and value not in (None, [], {})}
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
            "doubtful": _cards(model, cohort, references, others, DOUBTFUL),
        },
    }
    write_json(folder / "report.json", content)
    write_page(
        folder / "report.html", "report.html", **content | ({"private": None} if settings["shareable_report"] else {})
    )
