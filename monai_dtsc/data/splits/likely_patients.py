"""Groups of cases that look like patients, for data that has no ids.

Grouping too much only makes a split coarser, whereas grouping too little makes its scores too high. So a clue is
followed whenever its groups have the shape of patients and leave the data fit to be split.
"""

import logging
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from monai_dtsc.data.discover.clues import Clue, column_clues, numbered_patients, path_clues
from monai_dtsc.data.discover.patients import NO_PATTERN, canonical_id
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.splits.links import components, links_by, swallows_classes

log = logging.getLogger(__name__)
MANY_GROUPS = 10  # sites, scanners and classes are usually fewer
FEW_GROUPS = 4  # enough for pairs such as left and right, or for names such as P01
SMALL_GROUP = 12  # cases


def _sizes(values: pd.Series) -> np.ndarray:
    return values[values != ""].value_counts(sort=False).to_numpy()


def _typical(sizes: np.ndarray) -> float:
    """The mean size of the group that a case lies in."""
    return (sizes**2).sum() / max(1, sizes.sum())


def _is_small(values: pd.Series) -> bool:
    return _typical(_sizes(values)) <= SMALL_GROUP


def _shaped_like_patients(values: pd.Series) -> bool:
    """Whether there are many groups, and no few of them hold most of the cases."""
    sizes = _sizes(values)
    shared = sizes[sizes > 1]
    if not len(shared):
        return False
    effective = sizes.sum() / _typical(sizes)  # so many groups of one size would be as coarse
    if _typical(shared) <= 3 or all(re.fullmatch(r"(p|case|id)\d+|", value) for value in values.unique()):
        return len(sizes) >= FEW_GROUPS and effective >= FEW_GROUPS - 1
    many = len(shared) >= MANY_GROUPS or (len(sizes) >= MANY_GROUPS and _typical(shared) <= SMALL_GROUP)
    return many and effective >= MANY_GROUPS / 2


def _cases_belong_together(values: pd.Series, labels: pd.Series) -> bool:
    """Whether a group's cases mostly lie next to each other, or share their label far more often than by chance."""
    cases = pd.DataFrame({"value": values, "label": labels, "place": range(len(values))})[values != ""]
    if (cases.groupby("value")["place"].diff().dropna() == 1).mean() > 0.5:
        return True
    labeled = cases[cases["label"] != ""]
    pairs, agreeing = (
        (sizes * (sizes - 1)).sum()
        for sizes in (labeled.value_counts("value"), labeled.value_counts(["value", "label"]))
    )
    chance = (labeled["label"].value_counts(normalize=True) ** 2).sum()
    return bool(agreeing > pairs * (1 + chance) / 2)


def _crosses_split(values: pd.Series, sides: pd.Series) -> bool:
    placed = (values != "") & (sides != "")
    return bool((sides[placed].groupby(values[placed]).nunique() > 1).any())


def _clues(cases: pd.DataFrame, settings: ReadSettings) -> Iterator[Clue]:
    """The most trustworthy first, since a clue that was followed may rule out a later one."""
    convincing, plausible, doubtful = [], [], []
    for clue in column_clues(cases) if (settings.patient_column or "").lower() != "none" else ():
        if not _shaped_like_patients(clue.values):
            continue
        small = _is_small(clue.values)
        together = _cases_belong_together(clue.values, cases["label"])
        if clue.id_like and (small or together):
            convincing.append(clue)
        elif clue.id_like or together:
            plausible.append(clue)
        elif small and not _crosses_split(clue.values, cases["split"]):
            doubtful.append(clue)  # perhaps a measurement, which must not get a given split refused
    yield from convincing
    if settings.patient_pattern != NO_PATTERN:
        yield from path_clues(cases, file_names=settings.patient_pattern is None)
    yield from plausible + doubtful


def _where_needed(values: pd.Series, ids: pd.Series) -> pd.Series:
    """Blank the values whose cases all have an id, and those that two ids share."""
    codes, nameless = pd.factorize(values)[0], ids == ""
    distinct = pd.Series(pd.factorize(ids)[0], ids.index).mask(nameless).groupby(codes).transform("nunique")
    return values.where(nameless.groupby(codes).transform("any") & (distinct <= 1), "")


def _report(clue: Clue, values: pd.Series, images: pd.Series) -> None:
    shared = values[(values != "") & values.duplicated(keep=False)]
    if len(shared):
        first, second = images[values == shared.iloc[0]].iloc[:2]
        key = "patient_column" if clue.source.startswith("the column") else "patient_pattern"
        log.info(
            f"Taken for patients, by {clue.source}: {shared.nunique()} groups that hold {len(shared)} cases, such as "
            f"{first} and {second}. If they are not patients, set {key} to none."
        )


def likely_patients(cases: pd.DataFrame, settings: ReadSettings) -> pd.Series:
    """Return a text that cases share if their paths or the table's other columns suggest one patient, or else "".

    The log says what was grouped by what.
    """
    cases = cases.assign(label=cases["label"].fillna(""))
    ids = cases["patient"].map(canonical_id)
    links = np.empty((0, 2), int)
    given = ids.where((cases["listed"] != "") | (cases["named"] != ""), "")
    if settings.patient_pattern is None and (given == "").any():
        clue = numbered_patients(cases)  # it outranks DICOM's ids, which some anonymisers draw anew for each file
        values = _where_needed(clue.values, given)
        if len(_sizes(values)) > 1:
            _report(clue, values, cases["image"])
            links, ids = links_by(values), values.where(values != "", ids)

    groups = components(len(cases), links)
    for clue in _clues(cases, settings) if (ids == "").any() else ():
        values = _where_needed(clue.values, ids) if _shaped_like_patients(clue.values) else None
        if values is None or not (_is_small(values) or _shaped_like_patients(values)):
            continue
        own = links_by(values)
        together = np.concatenate([links, own])
        joined = components(len(cases), together)
        if joined.max() == groups.max() or swallows_classes(joined, cases["label"]):
            continue
        # Patients and their visits nest. A clue that cuts across the earlier ones, as a slice's number does, would
        # chain them into groups far larger than either's.
        coarsest = max(_typical(np.bincount(each)) for each in (groups, components(len(cases), own)))
        if _typical(np.bincount(joined)) <= 2 * coarsest:
            _report(clue, values, cases["image"])
            links, groups = together, joined
    return pd.Series(groups.astype(str), cases.index, dtype=object).where(np.bincount(groups)[groups] > 1, "")
