"""Choosing cases to label: typical ones while little is known, and doubtful ones after that."""

import warnings

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from monai_dtsc.data.sampling import round_robin

SHORTLIST = 5
CLUSTERED_CASES = 10_000  # the clusters of a larger pool are fitted to a sample


def _clusters(features: np.ndarray, count: int, seed: int, weights: np.ndarray | None = None) -> pd.DataFrame:
    """Each row's k-means `cluster`, and its `distance` from that cluster's centre."""
    random = np.random.default_rng(seed)
    sample = np.sort(random.permutation(len(features))[: max(CLUSTERED_CASES, count)])
    means = KMeans(count, n_init=1, max_iter=50, random_state=random.integers(2**32))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # copies leave clusters empty
        means.fit(features[sample], sample_weight=None if weights is None else weights[sample])
    cluster = means.predict(features)
    distance = np.linalg.norm(features - means.cluster_centers_[cluster], axis=1)
    return pd.DataFrame({"cluster": cluster, "distance": distance})


def choose_typical(
    features: np.ndarray, labeled: np.ndarray, patients: np.ndarray, count: int, seed: int = 0
) -> np.ndarray:
    """The places of the medoids of the largest clusters that have no `labeled` row yet.

    There is a cluster for each labelled row and each one wanted. A cluster passes over a patient who has been chosen
    already, while it has others.
    """
    rows = _clusters(features, min(len(features), count + int(labeled.sum())), seed).assign(labeled=labeled)
    by_cluster = rows.groupby("cluster")["labeled"]
    rows = rows.assign(labels=by_cluster.transform("sum"), size=by_cluster.transform("size"))[~labeled]
    rows = rows.sort_values(["labels", "size", "cluster", "distance"], ascending=[True, False, True, True])
    taken, medoids = set(patients[labeled]), []
    for _, members in rows.groupby("cluster", sort=False):
        medoids.append(next((place for place in members.index if patients[place] not in taken), members.index[0]))
        taken.add(patients[medoids[-1]])
    others = rows.drop(medoids)
    return np.concatenate([medoids, others.index[round_robin(others["cluster"].to_numpy())]]).astype(int)[:count]


def choose(doubt: np.ndarray, features: np.ndarray, patients: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Shortlist the most doubtful, one a patient while that is enough. Take the medoids of their clusters."""
    order = np.argsort(-doubt, kind="stable")
    order = order[round_robin(patients[order])][: max(count, min(SHORTLIST * count, len(set(patients))))]
    if len(order) > count:
        rows = _clusters(features[order], count, seed, doubt[order] + 1e-6).sort_values("distance")
        order = order[rows.index[round_robin(rows["cluster"].to_numpy())[:count]]]
    return order[np.argsort(-doubt[order], kind="stable")]
