"""NoTeacher's experiments in which the classes are spread differently among labelled and unlabelled cases."""

import numpy as np
import pandas as pd

from monai_dtsc.errors import InputError
from monai_dtsc.seeds import derive_seed

# The quarters of each class's cases that are left unlabelled.
SETUPS = {"DM-3311": (3, 3, 1, 1), "DM-1133": (1, 1, 3, 3), "DM-1313": (1, 3, 1, 3)}


def draw_mismatch(cases: pd.DataFrame, setup: str, classes: list[str], seed: int) -> None:
    """Cut the training cases, by patient, to the same number for each class, and hide the set-up's share of labels."""
    training = cases[cases["split"] == "train"]
    found = sorted(set(training["label"]) - {""})
    if len(classes) != 4 or sorted(classes) != found:
        raise InputError(
            f"mismatch_classes must list the data's four classes in order, and the data has {', '.join(found)}. "
            "Drop the others with the key classes."
        )
    quarter = min((training["label"] == name).sum() for name in classes) / 4
    cases.loc[training.index, ["split", "note"]] = "unused", "not drawn for the mismatch"
    for name, hidden in zip(classes, SETUPS[setup], strict=True):
        own = training[training["label"] == name]
        sizes = own["group"].value_counts().sort_index().sample(frac=1, random_state=derive_seed(seed, name))
        before = own["group"].map(sizes.cumsum() - sizes)
        cases.loc[own.index[before < 4 * quarter], ["split", "note"]] = "train", ""
        cases.loc[own.index[before >= np.ceil((4 - hidden) * quarter)], "label"] = ""
