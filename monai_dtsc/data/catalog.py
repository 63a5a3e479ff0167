"""The one way in: from `dataset_dir` and its keys to cases with labels and patients. No pixel is decoded here."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from monai_dtsc.data.cache import Cache
from monai_dtsc.data.discover.files import find_cases, list_files
from monai_dtsc.data.discover.modalities import check_kinds, stack_sequences
from monai_dtsc.data.discover.patients import named_patients, real_ids
from monai_dtsc.data.labels.columns import LabelTable
from monai_dtsc.data.labels.sources import (
    apply_tables,
    choose_tables,
    from_folders,
    from_medmnist,
    from_names,
    holds_findings,
    read_tables,
)
from monai_dtsc.data.labels.spelling import tidy
from monai_dtsc.data.labels.tables import TABLE_ENDINGS
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.splits.likely_patients import likely_patients
from monai_dtsc.errors import InputError, some, unknown
from monai_dtsc.tasks import MultiClass, MultiLabel, Task

log = logging.getLogger(__name__)
ID_COLUMNS = ("listed", "named", "tagged")  # a patient's id in the table, in the file's name, and in its DICOM header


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
    return (
        (place.parent, None, [place, *tables])
        if place.suffix.lower() in TABLE_ENDINGS
        else (place.parent, place, tables)
    )


def _paths_in(root: Path, tables: list[LabelTable], only_listed: bool) -> list[str]:
    """The files under `root`, and those outside it that the table points to."""
    keys = list(tables[0].keys) if tables and tables[0].by == "image" else []
    keys = keys if only_listed else [key for key in keys if key.startswith(("/", "../"))]
    listed = {os.path.relpath(tables[0].path.parent / key, root) for key in keys}
    present = {path for path in listed if os.path.isfile(os.path.join(root, path))}
    if only_listed and listed and present == listed:
        return sorted(present)
    return list_files(root) + sorted(path for path in present if path.startswith(".."))


def _labeled_cases(settings: ReadSettings, cache: Cache | None, training: bool) -> Catalog:
    """With labels as they were written, and cases that a filter leaves out still there."""
    root, file, table_files = _locate(settings)
    tables = read_tables(table_files, settings)
    only_listed = not training and not file and not Path(settings.dataset_dir or "-").is_dir()
    paths = [file.name] if file else _paths_in(root, tables, only_listed)
    cases = find_cases(root, paths, settings, cache)
    archives = [path for path in paths if path.lower().endswith(".npz")]
    if cases.empty and len(archives) == 1:
        cases, multi_label = from_medmnist(root / archives[0])
        return Catalog(root, cases.assign(named=""), [], _task(multi_label), archives[0])
    if not cases["kept"].any():
        why = "include and exclude leave none" if len(cases) else "the formats are listed in docs/data.md"
        raise InputError(f"No images in {file or root}: {why}.")

    cases = from_folders(cases).assign(named=named_patients(cases["paths"], settings.patient_pattern))
    tables = tables or read_tables(choose_tables(root, paths, cases["label"], settings), settings)
    if not tables:
        labels = from_names(cases, settings.label_pattern) if settings.label_pattern else list(cases["label"])
        origin = "class folders" + " and file names" * (labels != list(cases["label"]))
        return Catalog(root, cases.assign(label=labels), [], _task(settings.multi_label), origin)
    if training and not any("label" in table.values for table in tables):
        columns = some((name.removeprefix("column:") for name in tables[0].values), 12)
        raise InputError(
            f"{tables[0].path.name}: no column is clearly the label (of {columns}). "
            "Set label_column to it, or to a list if each class has a column."
        )
    if training and set(tables[0].values) == {"label", "patient", "column:doubt"}:
        raise InputError(
            f"{tables[0].path.name} holds suggestions, and would replace your labels. Pass it as --more_labels."
        )
    cases, missing = apply_tables(cases, tables, root)
    if only_listed:
        cases["kept"] &= cases["in_table"]
    multi_label = tables[0].multi_label or bool(settings.multi_label)
    if not multi_label and settings.multi_label is None:
        multi_label = holds_findings(cases["label"], settings.label_separator)
    origin = some((table.path.name for table in tables), 9)
    return Catalog(
        root, cases, [] if file else missing, _task(multi_label), origin
    )  # a table may cover more than the one file


def read_catalog(settings: ReadSettings, cache: Cache | None = None, known: Sequence[str] = ()) -> Catalog:
    """`known` is the classes of a trained model. With it labels are optional, and a table alone lists the cases."""
    catalog = _labeled_cases(settings, cache, training=not known)
    kept = catalog.cases["kept"]
    if not kept.all():
        log.info(f"Left out by include and exclude, or not listed: {(~kept).sum()}.")
    cases = stack_sequences(catalog.cases[kept].assign(problem=""), settings.sequences).reset_index(drop=True)
    if cases.empty:
        raise InputError(
            f"No case in {catalog.root} is left. Check sequences, and that the table's paths start from its folder."
        )
    check_kinds(cases, settings.allow_mixed)

    separator = settings.label_separator if catalog.task.separator else None
    spelled = {name.strip().casefold() for label in cases["label"].unique() for name in label.split(separator or "\0")}
    for name in settings.classes if not known else ():
        if name.casefold() not in spelled:
            raise unknown("class in the key classes:", name, spelled - {""})
    cases["label"] = tidy(cases["label"], separator, settings.classes, known)

    cases["tagged"] = [tags.get("PatientID", "") for tags in cases["tags"]]
    cases["patient"] = ""
    for column in ID_COLUMNS:
        cases[column] = real_ids(cases[column]) if column in cases else ""
        cases["patient"] = cases["patient"].where(cases["patient"] != "", cases[column])
    cases["likely_patient"] = likely_patients(cases, settings)
    return replace(catalog, cases=cases)
