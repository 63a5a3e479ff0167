"""What a plain split costs beside training on every label, by the number of labelled patients.

python benchmarks/split_rule.py DATA [--draws 10]

A linear classifier on frozen features stands in for training, and is scored on DATA's validation split. A plain split
trains on 70% of the patients and calibrates on 5%.
"""

import argparse

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from monai_dtsc.data import DataSettings, load_cohort
from monai_dtsc.metrics import mean_auc
from monai_dtsc.metrics.calibration import patients_needed
from monai_dtsc.model.forward import forward
from monai_dtsc.networks import Classifier

TRAINED, CALIBRATED = 0.7, 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--draws", type=int, default=10)
    given = parser.parse_args()
    cohort = load_cohort(DataSettings.of({"dataset_dir": given.data}), lambda dims: 64)
    cases = cohort.cases[cohort.cases["split"].isin(["train", "val"])].reset_index(drop=True)
    network = Classifier("convnext_atto.d2_in1k", cohort.preprocess.channels, 2, (64, 64), weights="pretrained")
    features, marks = scale(forward(network, cohort.dataset(cases), None).features.numpy()), cohort.marks(cases)
    held_out, patients = (cases["split"] == "val").to_numpy(), cases["group"][cases["split"] == "train"].unique()

    def auc(chosen: np.ndarray) -> float:
        rows = cases["group"].isin(chosen).to_numpy()
        probe = LogisticRegression(C=0.01, class_weight="balanced").fit(features[rows], marks[rows].argmax(axis=1))
        probabilities = np.zeros(marks[held_out].shape)
        probabilities[:, probe.classes_] = probe.predict_proba(features[held_out])
        return 100 * mean_auc(probabilities, marks[held_out])

    def ruled_out(chosen: np.ndarray) -> int:
        counts = cases[cases["group"].isin(chosen)].groupby("label")["group"].nunique()
        return int((counts >= patients_needed(0.9)).sum())

    rows = []
    for count in (250, 500, 1000, 2000, 4000):
        for seed in range(given.draws if count <= len(patients) else 0):
            chosen = np.random.default_rng(seed).permutation(patients)[:count]
            rows.append(
                {
                    "patients": count,
                    "AUC lost": auc(chosen) - auc(chosen[: int(TRAINED * count)]),
                    "classes that can be ruled out, cross-fitted": ruled_out(chosen),
                    "with a plain split": ruled_out(chosen[-int(CALIBRATED * count) :]),
                }
            )
    print(pd.DataFrame(rows).groupby("patients").agg(["mean", "std"]).round(1).to_string())


if __name__ == "__main__":
    main()
