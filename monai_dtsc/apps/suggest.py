"""Which unlabelled cases are most worth labelling next."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import torch.nn.functional as F
from sklearn.cluster import MiniBatchKMeans

from monai_dtsc.arguments import Count, checked
from monai_dtsc.console import logging_to_console
from monai_dtsc.data import with_transform
from monai_dtsc.data.sampling import round_robin
from monai_dtsc.data.tables import write_table
from monai_dtsc.errors import InputError
from monai_dtsc.model.forward import forward
from monai_dtsc.model.trained import load_model
from monai_dtsc.training.reading import cohort_of_run

log = logging.getLogger(__name__)
SHORTLIST = 5


def choose(doubt: np.ndarray, features: np.ndarray, patients: np.ndarray, count: int) -> np.ndarray:
    """Shortlist the most doubtful, one a patient while that is enough. Take the centres of their clusters."""
    order = np.argsort(-doubt, kind="stable")
    order = order[round_robin(patients[order])][: max(count, min(SHORTLIST * count, len(set(patients))))]
    if len(order) > count:
        clusters = MiniBatchKMeans(count, n_init=1, random_state=0).fit(
            features[order], sample_weight=doubt[order] + 1e-6
        )
        distances = np.linalg.norm(features[order] - clusters.cluster_centers_[clusters.labels_], axis=1)
        rank = pd.Series(distances).groupby(clusters.labels_).rank(method="first").to_numpy()
        order = order[np.argsort(rank, kind="stable")[:count]]
    return order[np.argsort(-doubt[order], kind="stable")]


@logging_to_console()
def suggest(
    run: str | Path,
    count: int = 50,
    out: str | Path | None = None,
    dataset_dir: str | Path | None = None,
    trust_code: bool = False,
) -> pd.DataFrame:
    """Write a table of the unlabelled cases that are most worth labelling next, and return its rows.

    Args:
        run: a finished run's folder.
        count: how many cases.
        out: a new file. The default is suggestions.csv in the run's folder.
        dataset_dir: where the data is, if it has moved.
        trust_code: as in `load_model`.

    Example:
        table = monai_dtsc.suggest("runs/first", count=30)
    """
    run, count = Path(run), checked("count", Count, count)
    out = Path(out or run / "suggestions.csv")
    if out.exists():
        raise InputError(f"{out} exists, and may hold your labels. Choose another file with --out.")
    cohort, _ = cohort_of_run(run, None if dataset_dir is None else str(dataset_dir))
    cases, model = cohort.side("train", False), load_model(run, trust_code=trust_code)
    if cases.empty:
        raise InputError(f"Every training case of {run} has a label.")
    output = forward(
        model.network, with_transform(cohort.dataset(cases), model.transform), model.description.feature_layer
    )
    likeliest = model.task.choices(output.logits).exp().topk(2, dim=2).values
    doubt = (1 - (likeliest[..., 0] - likeliest[..., 1])).mean(dim=1).numpy()
    chosen = choose(doubt, F.normalize(output.features).numpy(), cases["group"].to_numpy(), count)
    # Without the model's guess, which would sway the reader.
    table = cases.iloc[chosen].assign(doubt=doubt[chosen].round(3))[["image", "label", "patient", "doubt"]]
    write_table(out, table)
    log.info(
        f"Wrote {len(table)} cases to {out}. Fill in the column label, "
        f"and add --more_labels {out} to the run's command."
    )
    return table.reset_index(drop=True)
