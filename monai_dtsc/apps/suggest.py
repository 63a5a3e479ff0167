"""Which unlabelled cases are most worth labelling next."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import torch.nn.functional as F
from sklearn.cluster import MiniBatchKMeans

from monai_dtsc.data.labels.tables import write_table
from monai_dtsc.data.sampling import round_robin
from monai_dtsc.errors import InputError
from monai_dtsc.model.forward import forward
from monai_dtsc.model.trained import load_model
from monai_dtsc.training.finished_run import reopen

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


def suggest(run: Path, count: int, out: Path | None, dataset_dir: str | None) -> Path:
    out = out or run / "suggestions.csv"
    if out.exists():
        raise InputError(f"{out} exists, and may hold your labels. Choose another file with --out.")
    cohort, _ = reopen(run, dataset_dir)
    cases, model = cohort.side("train", False), load_model(run)
    if cases.empty:
        raise InputError(f"Every training case of {run} has a label.")
    output = forward(model.network, cohort.dataset(cases), model.description.feature_layer)
    likeliest = model.task.choices(output.logits).exp().topk(2, dim=2).values
    doubt = (1 - (likeliest[..., 0] - likeliest[..., 1])).mean(dim=1).numpy()
    chosen = choose(doubt, F.normalize(output.features).numpy(), cases["group"].to_numpy(), count)
    # Without the model's guess, which would sway the reader.
    table = cases.iloc[chosen].assign(doubt=doubt[chosen].round(3))
    write_table(out, table[["image", "label", "patient", "doubt"]])
    log.info(
        f"Wrote {len(table)} cases to {out}. Fill in the column label, "
        f"and add --more_labels {out} to the run's command."
    )
    return out
