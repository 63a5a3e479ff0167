"""From probabilities and labels to what metrics.json holds. Training and inference share this."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from monai_dtsc.data.splits.split import column_named
from monai_dtsc.errors import InputError
from monai_dtsc.metrics import by_patient, score
from monai_dtsc.model.decisions import Decider
from monai_dtsc.model.settings import ScoreSettings
from monai_dtsc.model.wording import highlighted_classes, with_interval

MAX_PARTS = 30
REVIEW_SHARES = np.linspace(0, 1, 21)


class Scored(NamedTuple):
    """Cases with their calibrated probabilities. Predictions out of fold have no features of the final network."""

    cases: pd.DataFrame
    probabilities: np.ndarray
    features: Tensor | None


def _column(cases: pd.DataFrame, name: str) -> pd.Series:
    values = column_named(cases, name).replace("", "(empty)")
    return values.groupby(values.str.casefold()).transform("min")


def check_scoring(cases: pd.DataFrame, settings: ScoreSettings) -> None:
    for name in settings.breakdown:
        if (count := _column(cases, name).nunique()) > MAX_PARTS:
            raise InputError(
                f"breakdown: column {name} has {count} values, and the limit is {MAX_PARTS}. Group them first."
            )


def _with_headline_class(scores: dict[str, Any], decider: Decider) -> dict[str, Any]:
    """Sensitivity and specificity become the positive class's own.

    With two classes and no positive one they are left out, since each would be the mean of the two.
    """
    positive = decider.positive[0] if len(decider.positive) == 1 else None
    if positive is not None or (decider.task.exclusive and len(decider.classes) == 2):
        own = scores["per_class"].get(positive, {"intervals": {}})
        for name in ("sensitivity", "specificity"):
            scores[name], scores["intervals"][name] = own.get(name), own["intervals"].get(name)
    return scores | {"positive": positive}


def _review(probabilities: np.ndarray, marks: np.ndarray, decider: Decider) -> dict[str, Any]:
    """How many wrong predictions are left once the uncertain cases, or the most doubtful ones, have been reviewed."""
    wrong = ((decider.decide(probabilities) != marks) & (marks >= 0)).any(axis=1)
    _, doubt, uncertain = decider.flags(probabilities)
    by_doubt = wrong[np.argsort(-doubt)]
    return {
        "share": float(uncertain.mean()),
        "errors": int(wrong.sum()),
        "errors_left": int((wrong & ~uncertain).sum()),
        "curve": [[round(share, 2), int(by_doubt[round(share * len(wrong)) :].sum())] for share in REVIEW_SHARES],
    }


def score_cases(
    probabilities: np.ndarray, cases: pd.DataFrame, decider: Decider, settings: ScoreSettings
) -> dict[str, Any] | None:
    """None if no case has a label."""
    marks = decider.task.encode(cases["label"], decider.classes)
    labeled = marks.max(axis=1, initial=-1) >= 0
    if not labeled.any():
        return None

    def part(chosen: np.ndarray) -> dict[str, Any]:
        given, truth, patients = probabilities[chosen], marks[chosen], cases["group"].to_numpy()[chosen]
        if settings.score_by == "patient":
            given, truth, patients = by_patient(given, truth, patients)
        decisions, exclusive = decider.decide(given), decider.task.exclusive
        scores = score(decider.reported(given), decisions, truth, patients, decider.classes, exclusive)
        return _with_headline_class(scores, decider)

    result: dict[str, Any] = part(labeled) | {"scored_by": settings.score_by}
    for row, present, possible in zip(
        result["per_class"].values(), marks.T == 1, decider.flags(probabilities).possible.T, strict=True
    ):
        row["coverage"] = float(possible[present].mean()) if present.any() else None
    result["review"] = _review(probabilities[labeled], marks[labeled], decider)
    result["operating_points"] = {name: dict(point) for name, point in decider.calibration.operating_points.items()}
    for name in settings.breakdown:
        values = _column(cases, name).to_numpy()
        result.setdefault("by", {})[name] = {
            value: part(labeled & (values == value)) for value in sorted(set(values[labeled]))
        }
    return result


def headline(title: str, scores: dict[str, Any]) -> str:
    names = {"accuracy": "accuracy", "auc": "AUC", "precision": "precision", "recall": "recall", "f1": "F1"}
    means = ", ".join(f"{text} {with_interval(scores, name)}" for name, text in names.items())
    rows = scores["per_class"]
    each = ", ".join(f"{name} {with_interval(row | {'intervals': {}}, 'auc')}" for name, row in rows.items())
    lines = [f"{title}, {scores['cases']} cases (95% intervals): {means}.", f"AUC by class: {each}."]
    for name in highlighted_classes(scores):
        sensitivity, specificity = (with_interval(rows[name], key) for key in ("sensitivity", "specificity"))
        lines.append(f"{name}: sensitivity {sensitivity}, specificity {specificity}.")
    return "\n  ".join(lines)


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
