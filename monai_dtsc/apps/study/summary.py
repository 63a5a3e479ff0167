"""From a study's finished runs to its verdict and its table."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_dtsc.apps.study.outputs import write_outputs
from monai_dtsc.apps.study.plan import BASELINE, BOUND, Arm, Run, Study
from monai_dtsc.data.tables import read_table, write_table
from monai_dtsc.errors import some
from monai_dtsc.metrics import mean_auc
from monai_dtsc.metrics.paired import NO_VERDICT, cross_validated_test, holm, paired_test, verdict
from monai_dtsc.model.migrations import read_model
from monai_dtsc.storage import read_versioned
from monai_dtsc.tasks import TASKS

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
            task = TASKS[read_model(folder / "runs" / mine[0].name)[0]["task"]]()
            aucs.append(
                mean_auc(
                    pooled[[f"p_{name}" for name in classes]].to_numpy(float),
                    task.encode(pooled["label"], classes),
                )
            )
    return aucs


def compare_scores(scores: dict[Arm, dict[Any, float]], overlap: float) -> dict[Arm, dict[str, Any]]:
    """Test each method against its baseline. The methods are one family of comparisons.

    An arm's scores are keyed by (seed, fold), where the fold is None without cross-validation.
    """
    tests = {}
    for arm, own in scores.items():
        if arm.name in (BASELINE, BOUND):
            continue
        base = scores.get(arm.baseline(), {})
        differences = {pair: own[pair] - base[pair] for pair in own if pair in base}
        if any(isinstance(pair, tuple) and pair[1] is not None for pair in differences):
            tests[arm] = cross_validated_test(differences, overlap)
        else:
            tests[arm] = paired_test(list(differences.values()), overlap)
    adjusted = holm([test.p for test in tests.values()])
    return {
        arm: {**test._asdict(), "p_holm": p, "verdict": verdict(test.difference, p)}
        for (arm, test), p in zip(tests.items(), adjusted, strict=True)
    }


def _arm_text(arm: Arm) -> str:
    return f"{' '.join(filter(None, [arm.name, arm.setting_text]))} at {100 * arm.fraction:g}% of the labels"


def first_line(results: dict[Arm, dict[str, Any]], metric: str, where: str) -> str:
    """Say whether the unlabelled data helped, given the results of the arms that used it."""
    if not results:
        return "There is no verdict, because no finished run trained on unlabelled data."
    by_verdict: dict[str, list[Arm]] = defaultdict(list)
    for arm, result in results.items():
        by_verdict[result["verdict"]].append(arm)
    untested = by_verdict.pop(NO_VERDICT, [])
    if not by_verdict:
        return (
            "There is no verdict on the unlabelled data. It takes two or more seeds or folds on which a method and "
            "its baseline both have a score, and gains that are not all the same."
        )
    phrases = []
    for word in ("helped", "hurt"):
        if arms := by_verdict.pop(word, []):
            gains = (f"{_arm_text(arm)} ({100 * results[arm]['difference']:+.1f} points)" for arm in arms)
            phrases.append(f"{word} with {', '.join(gains)}")
    if phrases:
        line = f"The unlabelled data {', and '.join(phrases)}, by {metric} on {where}."
    else:
        line = (
            f"Training with the unlabelled data cannot be told apart from training without it, by {metric} on {where}."
        )
    if untested:
        line += f" There is no verdict on {some(map(_arm_text, untested))}."
    if phrases and by_verdict:
        line += " The other settings cannot be told apart from supervised training."
    return line


def collapsed(scores: dict[str, Any]) -> bool:
    """Whether a run gave every case the same answer, though their labels differ."""
    rates = [(row["recall"], row["specificity"]) for row in scores.get("per_class", {}).values()]
    rates = [pair for pair in rates if None not in pair]
    return bool(rates) and all(pair in ((0, 1), (1, 0)) for pair in rates)


def _notes(sample: dict[str, Any], failed: int, collapsed_runs: list[str], repeats: int) -> list[str]:
    """What a reader of the table must not miss. `sample` is one run's metrics."""
    notes = []
    if collapsed_runs:
        notes.append(
            f"{len(collapsed_runs)} of the runs collapsed to one class, giving every case the same answer: "
            f"{some(collapsed_runs, 6)}. Their scores count in the means and the gains."
        )
    if failed:
        notes.append(f"{failed} of the runs failed, and are left out.")
    if sample["demonstration"]:
        notes.append("This is generated demonstration data.")
    notes += [note for note in sample["warnings"] if note.startswith(("LEAKY", "Patient separation"))]
    if repeats < 3:
        notes.append("Fewer than 3 seeds or folds say little about the spread.")
    return notes


def summarize(study: Study, runs: list[Run], folder: Path, side: str, failed: int) -> tuple[str, list[Arm]]:
    """Write the outputs. Returns them as text, and the arms from best to worst."""
    by_arm: dict[Arm, list[Run]] = defaultdict(list)
    metrics = {run.name: read_versioned(folder / "runs" / run.name / "metrics.json") for run in runs}
    for run in runs:
        by_arm[run.arm].append(run)

    scored = {name: each["val" if side == "val" else "test"] or {} for name, each in metrics.items()}
    collapsed_runs = [name for name in scored if collapsed(scored[name])]

    def value(run: Run, name: str) -> float:
        number = scored[run.name].get(name)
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
            "collapsed": sum(run.name in collapsed_runs for run in own),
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
    notes = _notes(sample, failed, collapsed_runs, folds if side == "folds" else len(study.seeds))
    with_unlabeled = {
        run.arm
        for run in runs
        if metrics[run.name]["method"] != BASELINE and metrics[run.name]["counts"]["unlabeled_train"]
    }
    line = first_line({arm: results[arm] for arm in results if arm in with_unlabeled}, study.metric, WHERE[side])
    table = table.assign(leaky=True) if sample["leaky"] else table
    text = write_outputs(folder, "test" if side == "test" else "results", table, line, notes, study, side)
    order = np.argsort(-table[study.metric].fillna(0).to_numpy(), kind="stable")
    return text, [list(by_arm)[place] for place in order]
