"""The one way in: from `dataset_dir` and its keys to cases with labels and patients. No pixel is decoded here."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from monai_dtsc.data.cache import Cache
from monai_dtsc.data.discover.files import find_cases
from monai_dtsc.data.discover.modalities import check_kinds, stack_sequences
from monai_dtsc.data.discover.patients import ID_COLUMNS, named_patients, real_ids
from monai_dtsc.data.discover.selection import Selection, without_twins
from monai_dtsc.data.labels.columns import LabelTable, no_key
from monai_dtsc.data.labels.folders import from_folders, from_names, refuse_sides_as_classes
from monai_dtsc.data.labels.joining import join
from monai_dtsc.data.labels.layouts import from_medmnist
from monai_dtsc.data.labels.sources import choose_tables, keep_label_tables, missing_rows, nothing_matches, read_tables
from monai_dtsc.data.labels.spelling import Spelling
from monai_dtsc.data.labels.values import case_columns, case_labels
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.splits.likely_patients import likely_patients
from monai_dtsc.data.tables import TABLE_ENDINGS
from monai_dtsc.errors import InputError, option, some, unknown
from monai_dtsc.io.cases import list_files
from monai_dtsc.tasks import MultiClass, MultiLabel, Task

log = logging.getLogger(__name__)
FOLDERS, MANY_CLASSES = "class folders", 20


@dataclass
class Catalog:
    """`cases` has image, sources, label (None if its class is dropped), patient, split, problem, and more."""

    root: Path
    cases: pd.DataFrame
    missing: list[tuple[str, str]]  # rows of a table that match nothing, and why
    task: Task
    origin: str  # of the labels


def _task(multi_label: bool | None) -> Task:
    return MultiLabel() if multi_label else MultiClass()


def _locate(settings: ReadSettings) -> tuple[Path, Path | None, list[Path]]:
    """The folder that names start from, the one file meant if any, and the tables given."""
    tables = [Path(table) for table in settings.labels]
    for table in tables:
        if not table.is_file():
            raise InputError(f"labels: {table} does not exist. Give the path of a table.")
    place = Path(settings.dataset_dir) if settings.dataset_dir else tables[0].parent
    if not place.exists():
        raise InputError(f"dataset_dir: {place} does not exist. Give the folder that holds your images.")
    if place.is_dir():
        return place, None, tables
    if place.name.lower().endswith(TABLE_ENDINGS):
        return place.parent, None, [place, *tables]
    return place.parent, place, tables


def _paths_in(root: Path, tables: list[LabelTable], only_listed: bool) -> list[str]:
    """The files under `root`, and those outside it that the tables point to."""
    keys = [
        (table.path.parent, key.replace("\\", "/"))
        for table in tables
        if table.key and table.by == "image" and (table.label_columns or table is tables[0])
        for key in table.cells[table.key]
    ]
    listed = {
        os.path.relpath(folder / key, root) for folder, key in keys if only_listed or key.startswith(("/", "../"))
    }
    present = {path for path in listed if os.path.isfile(os.path.join(root, path))}
    if only_listed and listed and present == listed:
        return sorted(present)
    return list_files(root) + sorted(path for path in present if path.startswith(".."))


def _check_renamed(settings: ReadSettings, labels: Iterable[str], multi_label: bool) -> None:
    """A name in the key `classes` that no label has is a mistake in typing."""
    names = {name.strip() for label in labels for name in (label.split("|") if multi_label else [label])}
    folded = {spelling.casefold() for name in names for spelling in (name, name.removeprefix("?"))}
    for name in settings.classes if names - {""} else ():  # with no labels yet, it is meant for `more_labels`
        if name.casefold() not in folded:
            raise unknown("class in the key classes:", name, names - {""})


def _from_own_labels(catalog: Catalog, settings: ReadSettings, known: Sequence[str]) -> Catalog:
    """The catalog of cases that come with their labels, from folders or from an archive."""
    cases, multi_label = catalog.cases, not catalog.task.exclusive
    cases = cases.assign(kept=Selection(settings).keeps_cases(cases, []))
    written = cases["label"].str.replace(settings.label_separator, "|", regex=False) if multi_label else cases["label"]
    if not known:
        _check_renamed(settings, written.unique(), multi_label)
    written = written.where(cases["kept"], "")
    spelling = Spelling(written, multi_label, settings.classes, known)
    if not known:
        refuse_sides_as_classes(written, settings)
        spelling.refuse_doubtful(catalog.origin.capitalize())
    return replace(catalog, cases=cases.assign(written=written, label=spelling(written)))


def _no_label_column(table: LabelTable) -> InputError:
    counts = table.cells[table.others].nunique()
    example = f", as in {option('label_column', counts[counts > 1].idxmin())}" if (counts > 1).any() else ""
    return InputError(
        f"{table.name}: no column is clearly the label (of {some(table.others, 12) or 'none left'}). "
        f"Name it in label_column{example}, or give a list if each class has a column. "
        "If there are no labels yet, add an empty column named label."
    )


def _from_tables(
    root: Path, cases: pd.DataFrame, tables: list[LabelTable], settings: ReadSettings, known: Sequence[str]
) -> Catalog:
    """The catalog of cases whose labels are in tables. The tables win over folders."""
    is_a_list = tables[0].key is not None and not any(table.others for table in tables)  # of cases, with no labels yet
    if not known and not is_a_list and not any(table.label_columns for table in tables):
        raise _no_label_column(tables[0]) if tables[0].key else no_key(tables[0])
    if not known and set(tables[0].cells) == {"image", "label", "patient", "doubt"}:
        raise InputError(
            f"{tables[0].name} holds suggestions, and would replace your labels. "
            f"Take it out of labels, and give {option('more_labels', tables[0].path)}."
        )
    joined = join(tables, cases, root)
    labeled = keep_label_tables(joined)
    selection = Selection(settings)
    columns = [each.by_case(each.table.cells[column]) for each in joined for column in each.table.cells]
    cases = cases.assign(kept=selection.keeps_cases(cases, columns), label="", written="")
    missing = missing_rows(joined, cases, selection)
    if not known and missing and labeled and all(each.case_of.empty for each in labeled):
        raise nothing_matches(missing[0], some(each.table.name for each in labeled))

    multi_label = bool(settings.multi_label) or any(each.table.multi_label for each in labeled)
    if settings.multi_label is False and not any(each.table.has_marks for each in labeled):
        multi_label = False
    if labeled:
        labels, written = case_labels(labeled, cases, multi_label, settings, known)
        cases = cases.assign(**labels)
        if not known:
            _check_renamed(settings, written, multi_label)
    # A folder such as stage_2_test is held out only where it has labels to score.
    cases["split"] = cases["split"].mask(cases["paired"] & (cases["label"] == ""), "")
    cases = cases.assign(**case_columns(joined, cases))
    return Catalog(root, cases, missing, _task(multi_label), some((table.name for table in tables), 9))


def _labeled_cases(settings: ReadSettings, cache: Cache | None, known: Sequence[str]) -> Catalog:
    """Each case has its `label`, and that label as it was `written`. Cases that are not `kept` are still there."""
    root, file, table_files = _locate(settings)
    tables = read_tables(table_files, settings, known)
    only_listed = bool(known) and not file and not Path(settings.dataset_dir or "-").is_dir()
    paths = [file.name] if file else _paths_in(root, tables, only_listed)
    cases = without_twins(find_cases(root, paths, settings, cache))
    archives = [path for path in paths if path.lower().endswith(".npz")]
    if cases.empty and len(archives) == 1:
        cases, multi_label = from_medmnist(root / archives[0])
        catalog = Catalog(root, cases.assign(named=""), [], _task(multi_label), archives[0])
        return _from_own_labels(catalog, settings, known)
    if not cases["kept"].any():
        why = "include and exclude leave none" if len(cases) else "the formats are listed in docs/data.md"
        raise InputError(f"No images in {file or root}: {why}.")

    cases = from_folders(cases).assign(named=named_patients(cases["paths"], settings.patient_pattern))
    tables = tables or read_tables(choose_tables(root, paths, cases["label"], settings), settings, known)
    if not tables:
        labels = from_names(cases, settings.label_pattern) if settings.label_pattern else list(cases["label"])
        origin = FOLDERS if labels == list(cases["label"]) else "class folders and file names"
        catalog = Catalog(root, cases.assign(label=labels), [], _task(settings.multi_label), origin)
        return _from_own_labels(catalog, settings, known)
    catalog = _from_tables(root, cases, tables, settings, known)
    if only_listed:
        catalog.cases["kept"] &= catalog.cases["in_table"]
    return replace(catalog, missing=[]) if file else catalog  # a table may cover more than the one file


def read_more_labels(
    files: Sequence[str], root: Path, cases: pd.DataFrame, settings: ReadSettings, classes: Sequence[str]
) -> tuple[pd.Series, Task]:
    """The labels that tables give to some of `cases`, spelled like `classes`, and the task that they are for."""
    joined = join([read_tables([Path(file)], settings, classes)[0] for file in dict.fromkeys(files)], cases, root)
    for each in joined:
        if not each.table.label_columns:
            raise InputError(f"more_labels: {each.table.path} has no label column. Correct it.")
    if missing := missing_rows(joined, cases, Selection(settings)):
        raise InputError(f"more_labels: {' '.join(missing[0])}. Correct it.")
    multi_label = settings.multi_label
    if multi_label is None:
        multi_label = any(each.table.multi_label for each in joined)
    return case_labels(joined, cases, multi_label, settings, classes)[0]["label"], _task(multi_label)


def _without_false_classes(catalog: Catalog) -> Catalog:
    """Cases that are waiting for labels may lie in one folder, or in a folder each. Such folders are not classes."""
    names = catalog.cases["label"][catalog.cases["kept"]].dropna().unique()
    if catalog.origin != FOLDERS or "" in names or 1 < len(names) <= MANY_CLASSES:
        return catalog
    log.info(f"No case would be left to label, so the folder {some(names)} is not read as a class.")
    labels = catalog.cases["label"]
    return replace(catalog, cases=catalog.cases.assign(label=labels.where(labels.isna(), ""), written=""))


def read_catalog(
    settings: ReadSettings, cache: Cache | None = None, known: Sequence[str] = (), awaits_labels: bool = False
) -> Catalog:
    """`known` is the classes of a trained model. With it labels are optional, and a table alone lists the cases.

    `awaits_labels` says that some of the cases are expected to have no label.
    """
    catalog = _labeled_cases(settings, cache, known)
    if awaits_labels:
        catalog = _without_false_classes(catalog)
    kept = catalog.cases["kept"]
    if not kept.all():
        log.info(f"Left out by include and exclude, or not listed: {(~kept).sum()}.")
    cases = catalog.cases[kept]
    cases = cases.assign(problem="", dropped=cases["label"].isna(), label=cases["label"].fillna(""))
    cases = stack_sequences(cases, settings.sequences).reset_index(drop=True)
    if cases.empty:
        example = f" For one, {' '.join(catalog.missing[0])}." if catalog.missing else ""
        raise InputError(
            f"No case in {catalog.root} is left.{example} Check include, exclude and sequences, and that the table's "
            "paths start from its folder."
        )
    check_kinds(cases.assign(label=cases["written"]), settings.allow_mixed, settings.exclude)
    cases["label"] = cases["label"].astype(object).mask(cases.pop("dropped").astype(bool), None)

    cases["tagged"] = [tags.get("PatientID", "") for tags in cases["tags"]]
    cases["patient"] = ""
    for column in ID_COLUMNS:
        cases[column] = real_ids(cases[column]) if column in cases else ""
        cases["patient"] = cases["patient"].where(cases["patient"] != "", cases[column])
    cases["likely_patient"] = likely_patients(cases, settings)
    return replace(catalog, cases=cases)
