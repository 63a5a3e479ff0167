"""From no labels: `suggest` against random choice, each scored by a probe with and without self-training.

python benchmarks/labelling.py DATA [--count 40] [--rounds 3] [--draws 3] [--backbone NAME]

DATA has a labels.csv with the columns image, label and split, which stands in for the person labelling. The scores are
on its validation split, whose labels play no part in any choice or fit. Its test labels are not read.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import monai_dtsc
from monai_dtsc.apps.training import open_bundle, settings_of
from monai_dtsc.data.features import CachedFeatures
from monai_dtsc.methods.probe import ProbeRecipe
from monai_dtsc.training.probe import fit_probe
from monai_dtsc.training.probe.encoder import features_without_run
from monai_dtsc.training.reading import cohort_for


def scores_with(labels: pd.Series, features: CachedFeatures) -> list[dict[str, Any]]:
    """Validation scores when only the training cases in `labels` have one."""
    cohort = features.cohort
    training, held_out = cohort.side("train"), cohort.side("val", True)
    cohort.cases.loc[training.index, "label"] = training["image"].map(labels).fillna("")
    marks, rows = cohort.marks(held_out), []
    for recipe in (ProbeRecipe(rounds=0), ProbeRecipe()):
        predicted = fit_probe(cohort, features, recipe)(features(held_out)).softmax(dim=1).numpy()
        balanced = balanced_accuracy_score(marks.argmax(axis=1), predicted.argmax(axis=1))
        scores = {"auc": 100 * roc_auc_score(marks, predicted), "balanced_accuracy": 100 * balanced}
        rows.append({"labels": len(labels), "self_training": recipe.rounds > 0, **scores})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--count", type=int, default=40, help="labels a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--backbone", default="convnext_tiny.fb_in22k")
    given = parser.parse_args()
    logging.disable(logging.INFO)
    table = pd.read_csv(given.data / "labels.csv", dtype=str)
    truth, rows = table[table["split"] == "train"].set_index("image")["label"], []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        table.assign(label=table["label"].where(table["split"] == "val")).to_csv(scratch / "start.csv", index=False)
        keys = {"labels": scratch / "start.csv", "backbone": given.backbone}
        config = open_bundle(None, {"dataset_dir": given.data, **keys})
        settings = settings_of(config)
        features = features_without_run(config, settings, cohort_for(settings, needs_labels=False))
        for seed in range(given.draws):
            shuffled = features.cohort.side("train")["image"].sample(frac=1, random_state=seed)
            tables, suggested = [], []
            for number in range(given.rounds):
                out = scratch / f"{seed}-{number}.csv"
                asked = monai_dtsc.suggest(given.data, given.count, out, more_labels=tables, seed=seed, **keys)
                asked.assign(label=asked["image"].map(truth)).to_csv(out, index=False)
                tables.append(str(out))
                suggested += list(asked["image"])
                for choice, images in (("random", shuffled[: len(suggested)]), ("suggest", suggested)):
                    rows += [row | {"choice": choice} for row in scores_with(truth[list(images)], features)]
    print(pd.DataFrame(rows).groupby(["labels", "choice", "self_training"]).agg(["mean", "std"]).round(1).to_string())


if __name__ == "__main__":
    main()
