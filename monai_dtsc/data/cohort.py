"""Everything that training needs to know about the data: cases, pixels, labels and sides."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_dtsc.data.cache import Cache
from monai_dtsc.data.catalog import MANY_CLASSES, Catalog, read_catalog, read_more_labels
from monai_dtsc.data.loaders import CaseDataset
from monai_dtsc.data.settings import DataSettings, ReadSettings
from monai_dtsc.data.splits.groups import add_groups, stored_groups
from monai_dtsc.data.splits.roles import assign_roles
from monai_dtsc.data.splits.seen import Seen, cached_sketches, checksum
from monai_dtsc.data.splits.split import split_cases
from monai_dtsc.data.survey import survey_and_decode
from monai_dtsc.errors import InputError, option, some
from monai_dtsc.tasks import Task
from monai_dtsc.transforms import Preprocess

log = logging.getLogger(__name__)
_LABEL_KEYS = {"multi_label", "label_separator", "classes", "blank", "uncertain", "disagreement"}


@dataclass
class Cohort:
    cases: pd.DataFrame  # readable, with split, group and label
    left_out: pd.DataFrame  # image and note, of skipped files and dropped classes
    classes: list[str]
    task: Task
    preprocess: Preprocess
    origin: str
    leaky: bool
    seen: Seen  # by the weights that the run starts from
    cache: Cache

    @property
    def cross_folds(self) -> int:
        """How many folds the run cross-fits; 0 for a plain split."""
        return int(self.cases["cross_fold"].max()) + 1

    @property
    def verified(self) -> bool:
        """Whether every case in use has a patient id."""
        return bool((self.cases["patient"][self.cases["split"] != "unused"] != "").all())

    def side(self, split: str, labeled: bool | None = None) -> pd.DataFrame:
        cases = self.cases[self.cases["split"] == split]
        return cases if labeled is None else cases[(cases["label"] != "") == labeled]

    def marks(self, cases: pd.DataFrame) -> np.ndarray:
        return self.task.encode(cases["label"], self.classes)

    def dataset(self, cases: pd.DataFrame, labeled: bool = False) -> CaseDataset:
        labels = self.task.as_labels(self.marks(cases)) if labeled else None
        return CaseDataset(cases["segment"].to_numpy(), cases["slot"].to_numpy(), labels, self.preprocess.spacing)

    def counts(self) -> dict[str, Any]:
        counts = {f"labeled_{side}": len(self.side(side, True)) for side in ("train", "val", "test")}
        counts["unlabeled_train"] = len(self.side("train", False))
        return counts | {"unused": len(self.cases) + len(self.left_out) - sum(counts.values())}

    def by_class(self) -> pd.DataFrame:
        sides = {side: self.side(side, True) for side in ("train", "val", "test")}
        table = pd.DataFrame(
            {side: (self.marks(cases) == 1).sum(axis=0) for side, cases in sides.items()}, self.classes
        )
        totals = {side: [len(cases), cases["group"].nunique()] for side, cases in sides.items()}
        return pd.concat(
            [table, pd.DataFrame(totals, ["(all labelled)", "(patients)" if self.verified else "(groups)"])]
        )

    def by_finding(self) -> pd.DataFrame:
        """For each finding, how many labelled cases have it, do not have it, and do not say."""
        marks = self.marks(self.cases[self.cases["label"] != ""])
        counts = {
            name: (marks == mark).sum(axis=0) for name, mark in (("positive", 1), ("negative", 0), ("unknown", -1))
        }
        return pd.DataFrame(counts, self.classes)

    def table(self) -> pd.DataFrame:
        """What split.csv holds. The checksum covers a case's pixels and its label."""
        cases = self.cases.assign(labeled=self.cases["label"] != "", group=self.cases["group"].astype(str))
        cases["checksum"] = [checksum(*pair) for pair in zip(cases["content"], cases["label"], strict=True)]
        roles = {"fold " + str(fold): cases["cross_fold"] == fold for fold in range(self.cross_folds)}
        roles |= {"choosing": cases["chooses"], "calibrating": cases["calibrates"]}
        cases["held_out_for"] = np.select(list(roles.values()), list(roles), "")
        columns = ["image", "patient", "split", "labeled", "held_out_for", "group", "note", "checksum"]
        table = pd.concat([cases[columns], self.left_out.assign(split="unused", labeled=False)]).fillna("")
        return table.assign(leaky=True) if self.leaky else table

    def summary(self) -> str:
        counts = self.counts()
        notes = pd.concat(
            [self.cases["note"], self.left_out["note"].str.partition(":")[0] if len(self.left_out) else None]
        )
        findings = () if self.task.exclusive else self.by_finding().itertuples()
        shapes = self.cases["shape"].value_counts()
        return "\n".join(
            [
                f"{sum(counts.values())} cases, with labels from {self.origin}: {counts['labeled_train']} labelled and "
                f"{counts['unlabeled_train']} unlabelled for training, {counts['labeled_val']} for validation, "
                f"{counts['labeled_test']} for test, {counts['unused']} neither trained on nor scored.",
                *(f"  {count} unused: {note}" for note, count in notes[notes != ""].value_counts().items()),
                self.by_class().to_string(),
                *(f"{name}: {yes} positive, {no} negative, {unknown} unknown" for name, yes, no, unknown in findings),
                f"Sizes: {some(f'{shape} ({count})' for shape, count in shapes.items())}. "
                f"Exact copies: {self.cases['content'].duplicated().sum()}.",
                f"Input: {self.preprocess.channels} x {' x '.join(map(str, self.preprocess.size))}"
                + (f", window {list(self.preprocess.window)}." if self.preprocess.window else "."),
                *self.warnings(),
            ]
        )

    def warnings(self) -> list[str]:
        notes = []
        if self.leaky:
            notes.append("LEAKY: the split shares patients or images between its sides, so the scores are too high.")
        if not self.verified:
            notes.append(
                "Patient separation is unverified: some cases have no patient id, and were grouped by likeness."
            )
        if not self.seen.complete:
            notes.append(
                "The starting weights do not record the cases that they have seen, so it is not known whether held-out "
                "cases are among them. If they are, the scores are too high."
            )
        return notes


def _refuse_problems(problems: list[tuple[str, str]], can_skip: bool) -> None:
    by_reason: dict[str, list[str]] = {}
    for image, reason in problems:
        by_reason.setdefault(reason.partition("(")[0], []).append(f"  {image}: {reason}")
    lines = [f"{len(problems)} of the cases cannot be used:"]
    for each in by_reason.values():
        lines += each[:100]
        if len(each) > 100:
            lines.append(f"  ... and {len(each) - 100} more")
    skip = ", or leave them out with --skip_unreadable true, which records them in split.csv" if can_skip else ""
    raise InputError(
        "\n".join([*lines, f"Paths are read from the table's folder, or from dataset_dir. Fix these{skip}."])
    )


def _are_measurements(classes: list[str]) -> bool:
    """Whether the classes look like ages or sizes: numbers, and more of them than a scale of grades has."""
    found = [re.fullmatch(r"(-?\d+(?:[.,]\d+)?) ?[a-zA-Z%]{0,6}", name) for name in classes]
    numbers = {float(match[1].replace(",", ".")) for match in found if match}
    if len(numbers) < 0.9 * len(classes):
        return False
    if not all(number.is_integer() for number in numbers):
        return len(numbers) > 5
    is_numbering = min(numbers) in (0, 1) and max(numbers) - min(numbers) < len(numbers)
    return len(numbers) > (20 if is_numbering else 10)


def _check_classes(catalog: Catalog, labels: pd.Series, settings: DataSettings) -> None:
    """Refuse labels that nothing can be learned from, or that are not classes at all."""
    task, found = catalog.task, catalog.task.classes_in(labels)
    labeled = labels[labels != ""]
    start = f"The labels from {catalog.origin} in {catalog.root} give {len(found)} classes ({some(found)})"
    if len(found) < task.min_classes:
        if catalog.missing:
            _refuse_problems(catalog.missing, can_skip=False)
        raise InputError(
            f"{start} for {len(labels)} cases. Put the images in a folder for each class, or add a labels.csv with the "
            "columns image and label."
        )
    if task.exclusive and _are_measurements(found) and not settings.many_classes:
        raise InputError(
            f"{start}, which look like measurements. Regression is not supported: write ranges in the table, or name "
            "another column in label_column. If each number is a class, give --many_classes true."
        )
    if (
        len(found) > max(MANY_CLASSES, len(labeled) if not task.exclusive else len(labeled) / 2)
        and not settings.many_classes
    ):
        raise InputError(
            f"{start} for {len(labels)} cases. Put the images in a folder for each class, or add a labels.csv with the "
            "columns image and label. If these are the classes, give --many_classes true."
        )
    if not task.exclusive and not (task.encode(labeled, found) == 0).any():
        raise InputError(
            f"In {catalog.origin}, no case is without any of the findings ({some(found)}). Label some that are. "
            "If an empty cell means that a finding is absent, give --blank absent."
        )


def _add_labels(cases: pd.DataFrame, labels: pd.Series) -> None:
    """Labels that came after the split was made, which therefore stays as it was. None is a class that is dropped."""
    given = labels != ""
    wrong = given & ((cases["split"] != "train") | ((cases["label"] != "") & (cases["label"] != labels)))
    if wrong.any():
        raise InputError(
            f"more_labels: {some(cases['image'][wrong])} is not an unlabelled training case. "
            "Use the data and the keys of the run that suggested it."
        )
    cases.loc[given, "label"] = labels[given].fillna("")
    cases.loc[labels.isna(), ["split", "note"]] = "unused", "its class is dropped"


def _later_labels(cases: pd.DataFrame, file: str, catalog: Catalog, classes: list[str]) -> pd.Series:
    """The labels in one table of `more_labels`, where the data's own labels have settled the classes."""
    reading = ReadSettings(multi_label=not catalog.task.exclusive)
    labels = read_more_labels([file], catalog.root, cases, reading, classes)[0]
    if new := set(catalog.task.classes_in(labels)) - set(classes):
        raise InputError(
            f"more_labels: {some(sorted(new))} in {Path(file).name} is not one of {some(classes, 20)}. Correct it."
        )
    return labels


def _first_labels(cases: pd.DataFrame, catalog: Catalog, settings: DataSettings) -> tuple[pd.Series, Catalog]:
    """The labels in `more_labels`, where they are the first. They then name the classes, and may set the task."""
    if not settings.more_labels:
        return pd.Series("", cases.index, object), catalog
    if settings.test_size or settings.val_size:
        log.warning(
            "test_size and val_size hold out none of more_labels, which are no random sample. "
            "For a test split, label random cases and put them on the side test."
        )
    reading = ReadSettings(**settings.model_dump(include=_LABEL_KEYS))
    own = catalog.task.classes_in(cases["label"])
    if own or not catalog.task.exclusive:
        reading.multi_label = not catalog.task.exclusive
    labels, task = read_more_labels(settings.more_labels, catalog.root, cases, reading, own)
    return labels, replace(catalog, task=task, origin=some(Path(file).name for file in settings.more_labels))


def load_cohort(
    settings: DataSettings,
    image_size: Callable[[int], int | Sequence[int]],
    seen: Seen | None = None,
    needs_labels: bool = True,
) -> Cohort:
    """`image_size` gives the input's size for 2 or 3 spatial dimensions. Cases that are `seen` are never held out.

    Unless it `needs_labels`, the cohort may have too few to train on, or none.
    """
    seen = seen or Seen()
    place = settings.dataset_dir or str(Path(settings.labels[0]).parent)
    cache = Cache(settings.cache_dir, place)
    in_loop = bool(settings.more_labels) or not needs_labels  # that of suggesting and labelling
    awaits_labels = in_loop and settings.label_fraction == 1 and not settings.many_classes
    catalog = read_catalog(settings, cache, awaits_labels=awaits_labels)
    dropped = catalog.cases["label"].isna()
    cases = catalog.cases[~dropped]
    from_nothing = in_loop and len(catalog.task.classes_in(cases["label"])) < catalog.task.min_classes
    if not from_nothing:
        _check_classes(catalog, cases["label"], settings)
    preprocess, decoded = survey_and_decode(cases["sources"], settings, cache, image_size)
    cases = cases.assign(**decoded.assign(problem=cases["problem"].where(cases["problem"] != "", decoded["problem"])))
    bad = cases["problem"] != ""
    problems = [*catalog.missing, *zip(cases["image"][bad], cases["problem"][bad], strict=True)]
    if problems and (not settings.skip_unreadable or bad.all()):
        _refuse_problems(problems, can_skip=not bad.all())
    left_out = [(image, f"skipped: {reason}") for image, reason in problems]
    left_out += [(image, "its class is dropped") for image in catalog.cases["image"][dropped]]

    cases = cases[~bad].reset_index(drop=True)
    labels = cases["label"]
    if from_nothing:
        first, catalog = _first_labels(cases, catalog, settings)
        labels = labels.where(labels != "", first.fillna(""))
        if needs_labels:
            _check_classes(catalog, labels, settings)
    cases = add_groups(cases.assign(label=labels), cache).assign(label=cases["label"])
    classes = catalog.task.classes_in(labels)
    if settings.groups_from:
        cases["group"] = stored_groups(cases, Path(settings.groups_from))
    cases["seen"] = seen.among(cases, cached_sketches(cases)) if seen.checksums else False
    if cases["seen"].any():
        log.info(
            f"The starting weights have seen {cases['seen'].sum()} of the cases or their patients. None is held out."
        )
    cases, leaky, cross_fit = split_cases(cases, settings, catalog.task)
    if from_nothing:
        _add_labels(cases, first)
    else:
        for file in settings.more_labels:
            _add_labels(cases, _later_labels(cases, file, catalog, classes))
    cases = assign_roles(cases, settings, catalog.task, cross_fit)
    unused = pd.DataFrame(left_out, columns=["image", "note"], dtype=object)
    cohort = Cohort(cases, unused, classes, catalog.task, preprocess, catalog.origin, leaky, seen, cache)
    if not needs_labels:
        return cohort
    taught = catalog.task.classes_in(cohort.side("train", True)["label"])
    untaught = sorted(set(classes) - set(taught))
    if len(taught) < catalog.task.min_classes or (untaught and catalog.task.exclusive and settings.fold is None):
        ways = ["Correct the labels"]
        if (catalog.cases["split"] != "").any() and not settings.resplit:
            ways.append("split afresh with --resplit true")
        if len(taught) >= catalog.task.min_classes:
            ways.append(f"drop the class with {option('classes', settings.classes | dict.fromkeys(untaught))}")
        raise InputError(f"No labelled training case has the class {some(untaught or classes)}. {', or '.join(ways)}.")
    return cohort
