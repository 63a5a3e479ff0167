"""Which cases must stay on one side of a split."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from monai_dtsc.data.cache import Cache, digest, read_cached
from monai_dtsc.data.discover.patients import ID_COLUMNS, canonical_id
from monai_dtsc.data.near_copies import NEAR, near_pairs
from monai_dtsc.data.splits.links import components, links_by, swallows_classes
from monai_dtsc.data.tables import read_table
from monai_dtsc.errors import InputError

log = logging.getLogger(__name__)


def _near_copies(cases: pd.DataFrame, cache: Cache) -> tuple[np.ndarray, np.ndarray]:
    """Return the links from cases without an id to their near-copies, (links, 2), and each link's correlation."""
    nameless = (cases["patient"] == "").to_numpy()
    distinct = np.flatnonzero(~pd.DataFrame({"content": cases["content"], "nameless": nameless}).duplicated())

    def search() -> list[tuple[int, int, float]]:
        thumbnails = read_cached(cases["segment"].to_numpy()[distinct], cases["slot"].to_numpy()[distinct], "thumbnail")
        return near_pairs(thumbnails, np.flatnonzero(nameless[distinct]))

    pairs = np.array(cache.once(digest("near", list(cases["content"]), nameless.tolist()), search)).reshape(-1, 3)
    return distinct[pairs[:, :2].astype(int)], pairs[:, 2]


def add_groups(cases: pd.DataFrame, cache: Cache) -> pd.DataFrame:
    """Add two columns that number groups of cases.

    `certain` is shared by cases of one patient or one file, or with identical pixels. `group` is also shared by the
    cases of a likely patient, and by near-copies.
    """
    ids = [cases[column].map(canonical_id) for column in (*ID_COLUMNS, "patient")]
    files = pd.Series([paths[0] for paths in cases["paths"]])
    shared_files = files.where(files.duplicated(keep=False), "")  # the frames of one file
    links = np.concatenate([links_by(values) for values in (*ids, cases["content"], shared_files)])
    certain = components(len(cases), links)
    links = np.concatenate([links, links_by(cases["likely_patient"])])
    groups = components(len(cases), links)
    if (cases["patient"] == "").any():
        copies, correlations = _near_copies(cases, cache)
        labels = cases["label"] if cases["label"].any() else pd.Series("all", cases.index)  # one class, if none has one
        for limit in (NEAR, 0.9, 0.97, 0.995, np.inf):
            groups = components(len(cases), np.concatenate([links, copies[correlations > limit]]))
            if not len(copies) or not swallows_classes(groups, labels):
                break
        if limit > NEAR:
            log.warning(
                "Whole classes look alike, so only the closest copies were grouped. Give patient ids if you can."
            )
    return cases.assign(certain=certain, group=groups)


def stored_groups(cases: pd.DataFrame, split_file: Path) -> pd.Series:
    """The groups that an earlier run's split.csv records, so that its split can be made again."""
    stored = read_table(split_file, {"image"})
    if not {"image", "group"} <= set(stored):
        raise InputError(f"groups_from: {split_file} is not a run's split.csv. Give one.")
    names = cases["image"].str.normalize("NFC").str.strip()
    groups = names.map(dict(zip(stored["image"], stored["group"], strict=True))).fillna("")
    return pd.Series(pd.factorize(groups.where(groups != "", "new " + cases["group"].astype(str)))[0], cases.index)
