"""What each held-out label is used for. No case both chooses a model's weights and calibrates them."""

import pandas as pd

from monai_dtsc.data.settings import DataSettings
from monai_dtsc.data.splits.split import deal
from monai_dtsc.tasks import Task

CROSS_FOLDS = 5


def assign_roles(cases: pd.DataFrame, settings: DataSettings, task: Task, cross_fit: bool) -> pd.DataFrame:
    """Adds three columns.

    `cross_fold` is the fold in which a labelled training case is held out, or -1. `chooses` and `calibrates` mark the
    two halves of the validation patients.
    """
    labeled = cases[cases["label"] != ""]
    unseen = labeled[(labeled["split"] == "train") & ~labeled["seen"]]
    dealt = unseen if cross_fit and unseen["group"].nunique() > 1 else unseen[:0]
    folds = deal(dealt, CROSS_FOLDS, task, settings.split_seed).reindex(cases.index, fill_value=-1)
    halves = deal(labeled[labeled["split"] == "val"], 2, task, settings.split_seed).reindex(cases.index, fill_value=-1)
    if not settings.halve_val:
        return cases.assign(cross_fold=folds, chooses=halves >= 0, calibrates=halves >= 0)
    return cases.assign(cross_fold=folds, chooses=halves == 1, calibrates=halves == 0)
