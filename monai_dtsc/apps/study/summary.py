"""From a study's finished runs to its verdict and its table."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_dtsc.apps.study.outputs import write_outputs
from monai_dtsc.apps.study.plan import BASELINE, BOUND, Arm, Run, Study
from monai_dtsc.data.labels.tables import read_table, write_table
from monai_dtsc.metrics import mean_auc
from monai_dtsc.metrics.paired import holm, paired_test, verdict
from monai_dtsc.storage import read_versioned
from monai_dtsc.tasks import MultiClass, MultiLabel

SCORES = ("accuracy", "balanced_accuracy", "auc", "auprc", "f1")
WHERE = {"val": "validation data", "test": "the test split", "folds": "cross-validation folds"}


def _mean_and_spread(values: list[float]) -> tuple[float, float]:
    series = pd.Series(values, dtype=float)
    return series.mean(), series.std()


def _out_of_fold(runs: list[Run], folder: Path, classes: list[str]) -> list[float]:
    """Write each seed's pooled predictions, and return their AUCs. Only for seeds whose folds are all done."""
    aucs, folds = [], {run.fold for run in runs}
    (folder / "out_of_fold").mkdir(exist_ok=True)
    for seed in {run.seed for run in runs}:
        mine = [run for run in runs if run.seed == seed]
        if len(mine) == len(folds):
            pooled = pd.concat(
                read_table(folder / "runs" / run.name / "predictions.csv", {"image"}).assign(fold=run.fold)
                for run in mine
            )
            write_table(folder / "out_of_fold" / f"{mine[0].name.rpartition('-')[0]}.csv", pooled)
            multi_label = read_versioned(folder / "runs" / mine[0].name / "model.json")["thresholds"] is not None
            aucs.append(
                mean_auc(
                    pooled[[f"p_{name}" for name in classes]].to_numpy(float),
                    (MultiLabel() if multi_label else MultiClass()).encode(pooled["label"], classes),
                )
            )
    return aucs


def compare_scores(scores: dict[Arm, dict[Any, float]], overlap: float) -> dict[Arm, dict[str, Any]]:
    """Each method against its baseline, paired by seed and fold. The methods are one family of comparisons."""
    tests = {}
    for arm, own in scores.items():
        base = scores.get(arm.baseline(), {})
        if arm.name not in (BASELINE, BOUND):
            tests[arm] = paired_test([own[pair] - base[pair] for pair in own if pair in base], overlap)
    adjusted = holm([test.p for test in tests.values()])
    return {
        arm: {**test._asdict(), "p_holm": p, "verdict": verdict(test.difference, p)}
        for (arm, test), p in zip(tests.items(), adjusted, strict=True)
    }


def first_line(results: dict[Arm, dict[str, Any]], metric: str, where: str) -> str:
    said = {word: [arm for arm in results if results[arm]["verdict"] == word] for word in ("helped", "hurt")}
    phrases = [
        f"{word} with "
        + ", ".join(
            f"{' '.join(filter(None, [arm.name, arm.setting_text]))} at {100 * arm.fraction:g}% of the labels "
            f"({100 * results[arm]['difference']:+.1f} points)"
            for arm in arms
        )
        for word, arms in said.items()
        if arms
    ]
    if not phrases:
        return (
            f"Training with the unlabelled data cannot be told apart from training without it, by {metric} on {where}."
        )
    rest = " The other settings cannot be told apart from supervised training." * (
        sum(map(len, said.values())) < len(results)
    )
    return f"The unlabelled data {', and '.join(phrases)}, by {metric} on {where}.{rest}"


def summarize(study: Study, runs: list[Run], folder: Path, side: str, failed: int) -> tuple[str, list[Arm]]:
    """Write the outputs. Returns them as text, and the arms from best to worst."""
    by_arm: dict[Arm, list[Run]] = defaultdict(list)
    metrics = {run.name: read_versioned(folder / "runs" / run.name / "metrics.json") for run in runs}
    for run in runs:
        by_arm[run.arm].append(run)

    def value(run: Run, name: str) -> float:
        number = (metrics[run.name]["val" if side == "val" else "test"] or {}).get(name)
        return math.nan if number is None else number

    scores = {
        arm: {(run.seed, run.fold): value(run, study.metric) for run in own if not math.isnan(value(run, study.metric))}
        for arm, own in by_arm.items()
    }
    folds = len({run.fold for run in runs})
    results = compare_scores(scores, 1 / (folds - 1) if folds > 1 else 0)
    rows = []
    for arm, own in by_arm.items():
        facts = pd.DataFrame([metrics[run.name] | metrics[run.name]["counts"] for run in own])
        row: dict[str, Any] = {
            "method": arm.name,
            "label_fraction": arm.fraction,
            **dict(arm.setting),
            "setting": arm.setting_text,
            "runs": len(own),
        }
        for name in SCORES:
            row[name], row[f"{name}_sd"] = _mean_and_spread([value(run, name) for run in own])
        if side == "folds":
            row["pooled_auc"], row["pooled_auc_sd"] = _mean_and_spread(
                _out_of_fold(own, folder, metrics[own[0].name]["classes"])
            )
        row |= results.get(arm, {})
        row |= {
            name: facts[name].mean() for name in ("labeled_train", "labeled_val", "unlabeled_train", "training_seconds")
        }
        rows.append(row | {"peak_memory_mb": facts["peak_memory_mb"].max()})
    table = pd.DataFrame(rows)

    sample = next(iter(metrics.values()))
    notes = [f"{failed} of the runs failed, and are left out."] * bool(failed)
    notes += ["This is generated demonstration data."] * sample["demonstration"]
    notes += [note for note in sample["warnings"] if note.startswith(("LEAKY", "Patient separation"))]
    notes += ["Fewer than 3 seeds or folds say little about the spread."] * (len(study.seeds) * folds < 3)
    table = table.assign(leaky=True) if sample["leaky"] else table
    text = write_outputs(
        folder,
        "test" if side == "test" else "results",
        table,
        first_line(results, study.metric, WHERE[side]),
        notes,
        study,
        side,
    )
    order = np.argsort(-table[study.metric].fillna(0).to_numpy(), kind="stable")
    return text, [list(by_arm)[place] for place in order]
