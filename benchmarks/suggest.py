"""5% of the labels at random and then as many by `suggest`, against 10% at random. Both arms have the same count.

python benchmarks/suggest.py BUNDLE DATA OUT    (DATA has a labels.csv, which stands in for the person labelling)
"""

import argparse
import subprocess
from pathlib import Path

import pandas as pd
from commands import BUNDLES, bundle_command, metrics_of

from monai_dtsc.apps.suggest import suggest
from monai_dtsc.metrics.paired import paired_test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--method", default="supervised")
    given = parser.parse_args()
    truth = pd.read_csv(given.data / "labels.csv", dtype=str).set_index("image")["label"]

    def train(name: str, seed: int, **keys: object) -> dict:
        keys |= {
            "preset": "screen",
            "dataset_dir": given.data,
            "output_dir": given.out / f"{name}{seed}",
            "seed": seed,
            "method": given.method,
        }
        subprocess.run(bundle_command(BUNDLES / given.bundle / "train.json", **keys), check=True, capture_output=True)
        return metrics_of(given.out / f"{name}{seed}")

    rows = []
    for seed in range(3):
        start, arms = (
            train("start", seed, label_fraction=0.05, score_test=False),
            {"random": train("random", seed, label_fraction=0.1)},
        )
        table = given.out / f"suggested{seed}.csv"
        if not table.exists():
            count = arms["random"]["counts"]["labeled_train"] - start["counts"]["labeled_train"]
            asked = suggest(given.out / f"start{seed}", count, table)
            asked.assign(label=asked["image"].map(truth)).to_csv(table, index=False)
        arms["suggested"] = train("suggested", seed, label_fraction=0.05, more_labels=table)
        rows.append({(score, arm): 100 * arms[arm]["test"][score] for arm in arms for score in ("accuracy", "auc")})
    scores = pd.DataFrame(rows)
    print(scores.agg(["mean", "std"]).round(1).to_string())
    for score in ("accuracy", "auc"):
        print(score, paired_test(list(scores[score, "suggested"] - scores[score, "random"])))


if __name__ == "__main__":
    main()
