"""Splitting by patient. `split` ends as train, val, test or unused; `note` says why a case is unused."""

import logging
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from monai_dtsc.data.settings import DataSettings
from monai_dtsc.data.splits.mismatch import draw_mismatch
from monai_dtsc.data.tables import simple
from monai_dtsc.errors import InputError, some, unknown
from monai_dtsc.seeds import derive_seed
from monai_dtsc.tasks import Task

log = logging.getLogger(__name__)
CHANCE_LIKENESS = 0.02  # the share of held-out cases that may resemble a training case before a split is refused
VAL_SIZE, TEST_SIZE = 0.1, 0.2  # of a plain split
MANY_PATIENTS, MANY_OF_A_CLASS = 2000, 180  # half of VAL_SIZE of 180 are the 9 that a class needs to be ruled out
VERY_MANY_PATIENTS = 20_000
_NOT_PATIENTS = " If the groups that the log names are not patients, pass --patient_pattern none"


def column_named(cases: pd.DataFrame, name: str) -> pd.Series:
    """A column of the user's table."""
    columns = {simple(column[7:]): column for column in cases if column.startswith("column:")}
    if simple(name) not in columns:
        raise unknown("column", name, [column[7:] for column in columns.values()] or ["(the table has no others)"])
    return cases[columns[simple(name)]]


def strata(cases: pd.DataFrame, task: Task, seed: int) -> Iterator[np.ndarray]:
    """The labelled groups of each class, shuffled. A group counts for the rarest class in it."""
    names: dict[int, set[str]] = {}
    for group, label in cases.loc[cases["label"] != "", ["group", "label"]].drop_duplicates().to_numpy():
        names.setdefault(group, set()).update(task.names_in(label))
    counts = Counter(name for each in names.values() for name in each)
    strata: dict[str, list[int]] = {}
    for group, each in names.items():
        strata.setdefault(min(each, key=lambda name: (counts[name], name), default=""), []).append(group)
    for name in sorted(strata):
        yield np.random.default_rng(derive_seed(seed, name)).permutation(strata[name])


def _carve(cases: pd.DataFrame, side: str, share: float, task: Task, seed: int) -> None:
    """Move a share of each class's training groups to `side`: at least one, and never the last."""
    training = (cases["split"] == "train") & ~cases["seen"]
    for groups in strata(cases[training], task, derive_seed(seed, side)) if share else ():
        taken = groups[: min(len(groups) - 1, max(1, round(share * len(groups))))]
        cases.loc[training & cases["group"].isin(taken) & (cases["label"] != ""), "split"] = side


def _crossing(cases: pd.DataFrame, column: str) -> pd.DataFrame:
    placed = cases[(cases["split"] != "") & (cases["split"] != "unused")]
    return placed[placed.groupby(column)["split"].transform("nunique") > 1]


def _check_given(cases: pd.DataFrame, allow_leaks: bool) -> bool:
    """Refuse a given split that leaks, or return whether it does."""
    crossing, what = _crossing(cases, "certain"), "patients or identical images"
    if crossing.empty:
        crossing, what = (
            _crossing(cases, "group"),
            "near-copies (neighbouring slices, repeated shots) or likely patients",
        )
        if (crossing["split"] != "train").sum() <= CHANCE_LIKENESS * cases["split"].isin(["val", "test"]).sum():
            claim = crossing["split"].map({"train": 0, "val": 1, "test": 2})
            yielding = crossing.index[claim < claim.groupby(crossing["group"]).transform("max")]
            cases.loc[yielding, ["split", "note"]] = "unused", "looks like a case on another side of the split"
            return False
    if not allow_leaks:
        column = "certain" if what.startswith("patients") else "group"
        remedy = ""
        if column == "group" and (crossing["likely_patient"] != "").any():  # a column of real ids must stay in use
            remedy = _NOT_PATIENTS + ("." if (cases["listed"] != "").any() else " --patient_column none.")
        firsts = crossing.drop_duplicates([column, "split"])
        examples = [
            " and ".join(f"{image} ({side})" for image, side in group[["image", "split"]].to_numpy()[:2])
            for _, group in firsts[firsts[column].isin(firsts[column].unique()[:3])].groupby(column)
        ]
        raise InputError(
            f"The given split has {what} on two sides, in {crossing[column].nunique()} groups: {'; '.join(examples)}. "
            "Its scores would be too high. Split afresh with --resplit true, or keep it with --allow_leaks true, "
            "which marks every output as leaky." + remedy
        )
    return True


def deal(labeled: pd.DataFrame, parts: int, task: Task, seed: int) -> pd.Series:
    """Each case's part, from 0. Patients are dealt out in turn, class by class, so that the parts are alike."""
    groups = [group for stratum in strata(labeled, task, seed) for group in stratum]
    return labeled["group"].map({group: place % parts for place, group in enumerate(groups)}).astype(int)


def _will_cross_fit(cases: pd.DataFrame, settings: DataSettings, task: Task) -> bool:
    """By default a run cross-fits if labels are few, and no validation split is given or asked for."""
    asks_for_validation = settings.val_size is not None or settings.val_fraction < 1
    if settings.cross_fit and asks_for_validation:
        raise InputError("cross_fit uses no validation split. Leave out cross_fit, or val_size and val_fraction.")
    if settings.cross_fit is not None:
        return settings.cross_fit
    labeled = cases[cases["label"] != ""]
    if asks_for_validation or (labeled["split"] == "val").any():
        return False
    by_class = strata(labeled[labeled["split"] == "train"], task, settings.split_seed)
    patients = [len(groups) * settings.label_fraction for groups in by_class]
    has_rare_class = min(patients, default=0) < MANY_OF_A_CLASS
    return sum(patients) < (VERY_MANY_PATIENTS if has_rare_class else MANY_PATIENTS)


def assign_folds(cases: pd.DataFrame, settings: DataSettings, task: Task) -> pd.Series:
    """The fold of each labelled case that is not in the test split; -1 for the others."""
    pool = cases[(cases["label"] != "") & cases["split"].isin(["train", "val"]) & ~cases["seen"]]
    if settings.fold_column:
        values = column_named(pool, settings.fold_column).str.casefold()
        torn = pool["image"][(values.groupby(pool["group"]).transform("nunique") > 1) | (values == "")]
        if len(torn) or values.nunique() < 2:
            raise InputError(
                f"fold_column {settings.fold_column} needs two or more values, and one for each patient. "
                f"Check {some(torn) or 'it'}."
            )
        folds = pd.Series(pd.factorize(values, sort=True)[0], pool.index)
    else:
        assert settings.folds
        if (patients := pool["group"].nunique()) < settings.folds:
            raise InputError(f"folds is {settings.folds}, but only {patients} patients are labelled. Lower it.")
        folds = deal(pool, settings.folds, task, settings.split_seed)
    return folds.reindex(cases.index, fill_value=-1)


def split_cases(cases: pd.DataFrame, settings: DataSettings, task: Task) -> tuple[pd.DataFrame, bool, bool]:
    """The cases with their sides, whether the split leaks, and whether the run cross-fits.

    Labels that an experiment hides are erased. Cases that the starting weights have `seen` are never held out.
    """
    cases = cases.assign(note="", fold=-1)
    labeled = cases["label"] != ""
    if settings.val_as_test and not (cases["split"] == "test").any():
        cases["split"] = cases["split"].replace("val", "test")
    if settings.resplit:
        cases["split"] = ""
    elif 0 < (count := (cases["split"] == "val").sum()) < settings.min_val_cases:
        log.info(f"The {count} validation cases given are too few, so they join training and others are drawn.")
        cases.loc[cases["split"] == "val", "split"] = "train"
    cases.loc[~labeled & (cases["split"] == "train"), "split"] = ""
    leaky = _check_given(cases, settings.allow_leaks)

    held = cases[cases["split"].isin(["val", "test"])].groupby("group")["split"].first()
    free = cases["split"] == ""
    cases.loc[free, "split"] = cases["group"][free & labeled].map(held).reindex(cases.index[free]).fillna("train")
    cross_fit = _will_cross_fit(cases, settings, task)
    if cross_fit:
        cases["split"] = cases["split"].replace("val", "train")
    spoiled = cases["seen"] & cases["split"].isin(["val", "test"])
    cases.loc[spoiled, ["split", "note"]] = "unused", "held out, but the starting weights have seen it or its patient"
    given = set(cases["split"][labeled])
    if settings.folds or settings.fold_column:
        cases["fold"] = assign_folds(cases, settings, task)
        cases.loc[cases["fold"] >= 0, "split"] = "train"
        given = {"test"}
        if settings.fold is not None:
            if settings.fold > cases["fold"].max():
                raise InputError(f"fold is {settings.fold}, but the folds are 0 to {cases['fold'].max()}.")
            cases.loc[cases["split"] == "test", ["split", "note"]] = (
                "held",
                "the test split takes no part in cross-validation",
            )
            cases.loc[cases["fold"] == settings.fold, "split"] = "test"
    val_size, test_size = (0, 0) if cross_fit else (VAL_SIZE, TEST_SIZE)
    val_size = val_size if settings.val_size is None else settings.val_size
    test_size = test_size if settings.test_size is None else settings.test_size
    if "test" not in given:
        _carve(cases, "test", test_size, task, settings.split_seed)
        val_size /= 1 - test_size
    if "val" not in given:
        _carve(cases, "val", val_size, task, settings.split_seed)

    held_groups = cases["group"][cases["split"].isin(["val", "test", "held"])]
    related = (cases["split"] == "train") & ~labeled & cases["group"].isin(held_groups)
    cases.loc[related, ["split", "note"]] = "unused", "unlabelled, from a patient in validation or test"
    cases.loc[cases["split"] == "held", "split"] = "unused"
    if settings.mismatch:
        draw_mismatch(cases, settings.mismatch, settings.mismatch_classes, settings.seed)
    for side, fraction in (("train", settings.label_fraction), ("val", settings.val_fraction)):
        inside = cases["split"] == side
        for groups in strata(cases[inside], task, derive_seed(settings.seed, side)) if fraction < 1 else ():
            cases.loc[inside & cases["group"].isin(groups[max(1, round(fraction * len(groups))) :]), "label"] = ""
    cases.loc[cases["split"] == "unused", "label"] = ""
    return cases, leaky, cross_fit
