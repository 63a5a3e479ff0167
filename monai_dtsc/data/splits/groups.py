"""Which cases must stay on one side of a split."""

import logging

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from monai_dtsc.data.cache import Cache, digest, read_cached
from monai_dtsc.data.catalog import ID_COLUMNS
from monai_dtsc.data.discover.patients import canonical_id
from monai_dtsc.data.splits.near_copies import NEAR, near_pairs

log = logging.getLogger(__name__)
MANY_SUBFOLDERS = 10  # so many below the class folders are taken for patients


def components(count: int, links: np.ndarray) -> np.ndarray:
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), (count, count))
    return connected_components(graph, directed=False)[1]


def links_by(values: pd.Series) -> np.ndarray:
    """Each case with the first one that has its value: (links, 2). "" links nothing."""
    _, firsts, codes = np.unique(pd.factorize(values.str.casefold())[0], return_index=True, return_inverse=True)
    return np.stack([np.arange(len(values)), firsts[codes]], axis=1)[(values != "").to_numpy()]


def _swallows_classes(groups: np.ndarray, labels: pd.Series) -> bool:
    """Whether most labelled cases lie in a group that is most of their class: then likeness marks no patient."""
    labeled = pd.DataFrame({"group": groups, "label": labels.to_numpy()}).query("label != ''")
    together = labeled.groupby(["label", "group"])["group"].transform("size")
    return ((together > 0.6 * labeled.groupby("label")["group"].transform("size")) & (together > 1)).mean() >= 0.5


def add_groups(cases: pd.DataFrame, cache: Cache) -> pd.DataFrame:
    """Adds `certain`, shared by cases of one patient or with identical pixels, and `group`, by near-copies too."""
    ids = [cases[column].map(canonical_id) for column in (*ID_COLUMNS, "patient")]
    links = np.concatenate([links_by(values) for values in (*ids, cases["content"])])
    certain = groups = components(len(cases), links)
    nameless = (cases["patient"] == "").to_numpy()
    if nameless.any():
        if cases["subfolder"][nameless].nunique() >= MANY_SUBFOLDERS:
            links = np.concatenate([links, links_by(cases["subfolder"].where(nameless, ""))])
        distinct = np.flatnonzero(~pd.DataFrame({"content": cases["content"], "nameless": nameless}).duplicated())

        def search() -> list[tuple[int, int, float]]:
            thumbnails = read_cached(
                cases["segment"].to_numpy()[distinct], cases["slot"].to_numpy()[distinct], "thumbnail"
            )
            return near_pairs(thumbnails, np.flatnonzero(nameless[distinct]))

        pairs = np.array(cache.once(digest("near", list(cases["content"]), nameless.tolist()), search)).reshape(-1, 3)
        for limit in (NEAR, 0.9, 0.97, 0.995, np.inf):
            groups = components(
                len(cases), np.concatenate([links, distinct[pairs[pairs[:, 2] > limit, :2].astype(int)]])
            )
            if not len(pairs) or not _swallows_classes(groups, cases["label"]):
                break
        if limit > NEAR:
            log.warning(
                "Whole classes look alike, so only the closest copies were grouped. Give patient ids if you can."
            )
    return cases.assign(certain=certain, group=groups)
