"""From probabilities and labels to what metrics.json holds. Training and inference share this."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from monai_dtsc.data.splits.split import column_named
from monai_dtsc.errors import InputError
from monai_dtsc.metrics import by_patient, decide, score
from monai_dtsc.reports.pages import with_interval
from monai_dtsc.tasks import MultiClass, MultiLabel
from monai_dtsc.training.settings import ScoreSettings

MAX_PARTS = 30


def _column(cases: pd.DataFrame, name: str) -> pd.Series:
    values = column_named(cases, name).replace("", "(empty)")
    return values.groupby(values.str.casefold()).transform("min")


def check_scoring(cases: pd.DataFrame, settings: ScoreSettings) -> None:
    for name in settings.breakdown:
        if (count := _column(cases, name).nunique()) > MAX_PARTS:
            raise InputError(
                f"breakdown: column {name} has {count} values, and the limit is {MAX_PARTS}. Group them first."
            )


def score_cases(
    probabilities: np.ndarray,
    cases: pd.DataFrame,
    classes: Sequence[str],
    thresholds: Sequence[float] | None,
    settings: ScoreSettings,
) -> dict[str, Any] | None:
    """None if no case has a label. `thresholds` marks multi-label data."""
    marks = (MultiClass() if thresholds is None else MultiLabel()).encode(cases["label"], classes)
    labeled = marks.max(axis=1) >= 0

    def part(chosen: np.ndarray) -> dict[str, Any]:
        said, truth, patients = probabilities[chosen], marks[chosen], cases["group"].to_numpy()[chosen]
        if settings.score_by == "patient":
            said, truth, patients = by_patient(said, truth, patients)
        return score(said, decide(said, thresholds), truth, patients, classes, exclusive=thresholds is None)

    if not labeled.any():
        return None
    result: dict[str, Any] = part(labeled) | {"scored_by": settings.score_by}
    for name in settings.breakdown:
        values = _column(cases, name).to_numpy()
        result.setdefault("by", {})[name] = {
            value: part(labeled & (values == value)) for value in sorted(set(values[labeled]))
        }
    return result


def headline(title: str, scores: dict[str, Any]) -> str:
    names = {"accuracy": "accuracy", "auc": "AUC", "precision": "precision", "recall": "recall", "f1": "F1"}
    line = ", ".join(f"{text} {with_interval(scores, name)}" for name, text in names.items())
    each = ", ".join(
        f"{name} {'undefined' if row['auc'] is None else format(row['auc'], '.3f')}"
        for name, row in scores["per_class"].items()
    )
    return f"{title}, {scores['cases']} cases (95% intervals): {line}.\n  AUC by class: {each}."


def cautions(title: str, scores: dict[str, Any]) -> list[str]:
    """What a reader of these scores must not miss."""
    notes = []
    if scores["undefined"]:
        notes.append(
            f"{title}: AUC is undefined for {', '.join(scores['undefined'])}, so the means are over the other classes."
        )
    confusion = np.array(scores.get("confusion", [[]]))
    if confusion.any(axis=0).sum() == 1 < confusion.any(axis=1).sum():
        name = list(scores["per_class"])[confusion.sum(axis=0).argmax()]
        notes.append(f"{title}: the model predicts one class, {name}, for every case. Do not use it.")
    return notes
