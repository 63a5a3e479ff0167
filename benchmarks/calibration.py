"""Whether a cross-fitted run's probabilities, sets, operating point and scores hold on cases that it never saw.

python benchmarks/calibration.py BUNDLE DATA OUT --labels 120 [--draws 10] [--held_out test] [--KEY VALUE ...]

DATA has a labels.csv with a split. Each draw takes whole training patients until it has that many labels, and 300 cases
of other patients as unlabelled. A run reads nothing else. Finished runs are kept in OUT, so that they can be scored
first on `val` and then on `test`.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
from commands import metrics_of
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import monai_dtsc
from monai_dtsc.apps.cli import read_keys
from monai_dtsc.training.process import reuse_freed_memory

UNLABELED, COMMON = 300, 20


def draw(cases: pd.DataFrame, labels: int, seed: int) -> pd.DataFrame:
    """The first patient of each class comes first, so that no class is missing."""
    patients = np.random.default_rng(seed).permutation(cases["group"].unique())
    cases = cases.iloc[np.argsort(pd.Index(patients).get_indexer(cases["group"]), kind="stable")]
    first = cases["group"].isin(cases.drop_duplicates("label")["group"])
    labeled = pd.concat([cases[first], cases[~first]])[:labels]
    unlabeled = cases[~cases["group"].isin(labeled["group"])][:UNLABELED]
    return pd.concat([labeled, unlabeled.assign(label="")]).drop(columns=["split", "group"])


def measure(table: pd.DataFrame, metrics: dict, positive: str | None) -> dict[str, float]:
    names, scores = metrics["classes"], metrics["val"]
    auc = np.mean([roc_auc_score(table["label"] == name, table[f"p_{name}"]) for name in names])
    low, high = scores["intervals"]["auc"]
    wrong = table["prediction"] != table["label"]
    row = {
        "labels that trained": metrics["counts"]["labeled_train"] / 100,
        "held-out AUC": auc,
        "cross-validated AUC": scores["auc"],
        "its interval holds the held-out AUC": float(low <= auc <= high),
        "accuracy": 1 - wrong.mean(),
        "balanced accuracy": balanced_accuracy_score(table["label"], table["prediction"]),
        "reviewed": table["review"].mean(),
        "errors that are reviewed": table["review"][wrong].mean(),
        "unlike training": table["unlike_training"].mean(),
    }
    if positive:
        said, sick = table["prediction"] == positive, table["label"] == positive
        row |= {"sensitivity": said[sick].mean(), "specificity": 1 - said[~sick].mean()}
    for name in names:
        own = table[table["label"] == name]
        row[f"coverage of {name}"] = own["possible"].map(lambda text, name=name: name in text.split("|")).mean()
        if scores["per_class"][name]["cases"] >= COMMON:
            row[f"mean probability over prevalence, {name}"] = table[f"p_{name}"].mean() / (len(own) / len(table))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("bundle")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--labels", type=int, required=True)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--held_out", choices=["val", "test"], default="test")
    given, rest = parser.parse_known_args()
    keys = read_keys(rest)
    logging.getLogger("monai_dtsc").setLevel(logging.ERROR)
    reuse_freed_memory()
    cases = pd.read_csv(given.data / "labels.csv", dtype=str)
    cases["label"] = cases["label"].replace(keys.pop("classes", {}))
    cases["group"] = cases["patient"] if "patient" in cases else cases["image"]
    given.out.mkdir(parents=True, exist_ok=True)

    def listed(name: str, rows: pd.DataFrame) -> Path:
        """A folder that holds just these cases, as links."""
        folder = given.out / name
        for image in rows["image"] if not folder.exists() else ():
            (folder / image).parent.mkdir(parents=True, exist_ok=True)
            (folder / image).symlink_to((given.data / image).absolute())
        rows[rows.columns.intersection(["image", "label", "patient"])].to_csv(folder / "labels.csv", index=False)
        return folder

    held_out, rows = listed(given.held_out, cases[cases["split"] == given.held_out]), []
    for seed in range(given.draws):
        data, run = (
            listed(f"data{seed}", draw(cases[cases["split"] == "train"], given.labels, seed)),
            given.out / f"run{seed}",
        )
        model = monai_dtsc.train(given.bundle, dataset_dir=data, output_dir=run, seed=seed, **keys)
        rows.append(measure(model.predict(held_out, workers=0), metrics_of(run), keys.get("positive")))
    print((100 * pd.DataFrame(rows)).agg(["mean", "std", "count"]).T.round(1).to_string())


if __name__ == "__main__":
    main()
