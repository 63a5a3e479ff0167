"""The one way in: from `dataset_dir` and its keys to cases with labels and patients. No pixel is decoded here."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from monai_dtsc.data.cache import Cache
from monai_dtsc.data.columns import SIDES, LabelTable, read_labels
from monai_dtsc.data.files import find_cases, list_files
from monai_dtsc.data.findings import NO_FINDING, tidy
from monai_dtsc.data.kinds import check_kinds, stack_sequences
from monai_dtsc.data.layouts import PUBLISHED
from monai_dtsc.data.matching import join
from monai_dtsc.data.patients import named_patients, patient_in_name, real_ids
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.tables import TABLE_ENDINGS
from monai_dtsc.errors import InputError, some, unknown
from monai_dtsc.transforms.scan import Source

log = logging.getLogger(__name__)
ID_COLUMNS = ("listed", "named", "tagged")  # a patient's id in the table, in the file's name, and in its DICOM header


@dataclass
class Catalog:
    """`cases` has image, sources, label (None if its class is dropped), patient, split, problem, and more."""

    root: Path
    cases: pd.DataFrame
    missing: list[tuple[str, str]]  # rows of a table that match nothing, and why
    multi_label: bool
    origin: str  # of the labels


def _from_folders(cases: pd.DataFrame) -> pd.DataFrame:
    """The `split`, `label` and `subfolder` that each case's folders suggest."""
    sides, below = [], []
    for paths in cases["paths"]:
        folders = paths[0].split("/")[:-1]
        marked = [place for place, name in enumerate(folders) if name.lower() in SIDES]
        sides.append(SIDES[folders[marked[-1]].lower()] if marked else "")
        below.append(folders if not marked else folders[marked[-1] + 1 :] if sides[-1] else [])
    wrapper = os.path.commonprefix([folders[:-1] for folders in below if folders])
    below = [folders[len(wrapper) :] for folders in below]
    labels = [folders[0] if folders and not patient_in_name(folders[0], None) else "" for folders in below]
    subfolders = [folders[1] if len(folders) > 1 else "" for folders in below]
    return cases.assign(split=sides, label=labels, subfolder=subfolders)


def _from_medmnist(file: Path) -> tuple[pd.DataFrame, bool]:
    rows: list[tuple[object, ...]] = []
    multi_label = False
    try:
        with np.load(file) as arrays:
            for side in ("train", "val", "test"):
                marks = arrays[f"{side}_labels"].reshape(len(arrays[f"{side}_labels"]), -1)
                multi_label = marks.shape[1] > 1
                for row, mark in enumerate(marks):
                    label = "|".join(map(str, np.flatnonzero(mark))) or NO_FINDING if multi_label else str(mark[0])
                    name = f"{side}/{row:06d}"
                    rows.append((name, [name], (Source((str(file),), (f"{side}_images", row)),), {}, side, label))
    except Exception as error:
        raise InputError(
            f"{file} is not a MedMNIST file: it needs train_images, train_labels, val_... and test_...."
        ) from error
    cases = pd.DataFrame(rows, columns=["image", "paths", "sources", "tags", "split", "label"], dtype=object)
    return cases.assign(kept=True, subfolder=""), multi_label


def _labels_in(path: Path, settings: ReadSettings) -> set[str]:
    try:
        return {label.casefold() for label in read_labels(path, settings).values.get("label", ())} - {""}
    except InputError:
        return set()


def _choose_tables(root: Path, paths: list[str], folders: pd.Series, settings: ReadSettings) -> list[Path]:
    """The table that lies in the folder, if it is what holds the labels. `folders` is each case's class folder."""
    tables = [path for path in paths if "/" not in path and path.lower().endswith(TABLE_ENDINGS)]
    tables = [
        name for name in tables if not name.lower().endswith(".json") or b'"training"' in (root / name).read_bytes()
    ]
    chosen = [name for name in tables if Path(name).stem.lower() == "labels"]
    chosen = chosen or [name for name in tables if PUBLISHED.fullmatch(name)]
    names = {name.casefold() for name in folders.unique()} - {""}
    if not chosen and 1 < len(names) <= max(2, len(folders) / 2):
        for name in tables:
            if others := _labels_in(root / name, settings) - names:
                raise InputError(
                    f"The folders give the classes {some(sorted(names))}, and {name} gives {some(sorted(others))}. "
                    f"Pass it as --labels, or move it out of {root} to use the folders."
                )
        if tables:
            log.info(f"Not read: {some(tables)}. To take labels or patients from a table, pass it as --labels.")
        return []
    chosen = chosen or tables
    if len(chosen) > 1:
        raise InputError(f"{root} holds several tables ({some(chosen, 6)}). Pass the one with the labels as --labels.")
    return [root / name for name in chosen]


def _read_tables(files: list[Path], settings: ReadSettings) -> list[LabelTable]:
    """ISIC keeps its lesion ids in a second table, beside the labels."""
    beside = [file.with_name(file.name.replace("_GroundTruth", "_Metadata")) for file in files]
    files = list(dict.fromkeys([*files, *(file for file in beside if file.exists())]))
    return [read_labels(file, settings, main=file == files[0]) for file in files]


def _apply_tables(
    cases: pd.DataFrame, tables: list[LabelTable], root: Path
) -> tuple[pd.DataFrame, list[tuple[str, str]]]:
    """The first table wins over later ones, and all over folders. Only rows of the first must match a case."""
    joined, missing = join(cases, tables[0], root)
    for table in tables[1:]:
        more, unmatched = join(cases, table, root)
        if len(unmatched) == len(table.keys):
            raise InputError(
                f"No row of {table.path.name} matches an image, such as {some(table.keys, 1)}. Set image_column."
            )
        for name in more:
            joined[name] = joined[name].where(joined[name] != "", more[name]) if name in joined else more[name]
    if "split" in joined:
        joined["split"] = joined["split"].where(joined["split"] != "", cases["split"])
    joined = joined.rename(columns={"patient": "listed"})
    return cases.assign(label="", subfolder="").assign(**joined), missing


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


def read_catalog(settings: ReadSettings, cache: Cache | None = None, known: Sequence[str] = ()) -> Catalog:
    """`known` is the classes of a trained model. With it labels are optional, and a table alone lists the cases."""
    root, file, table_files = _locate(settings)
    paths = [file.name] if file else list_files(root)
    tables = _read_tables(table_files, settings)
    if tables and tables[0].by == "image" and not file:  # a table may point outside the folder
        outside = [key for key in tables[0].keys if key.startswith(("/", "../"))]
        outside = [os.path.relpath(tables[0].path.parent / key, root) for key in outside]
        paths += sorted(
            {path for path in outside if path.startswith("..") and os.path.isfile(os.path.join(root, path))}
        )
    cases = find_cases(root, paths, settings, cache)
    archives = [path for path in paths if path.lower().endswith(".npz")]
    multi_label, origin = False, "class folders"
    missing: list[tuple[str, str]] = []
    if cases.empty and len(archives) == 1:
        (cases, multi_label), origin = _from_medmnist(root / archives[0]), archives[0]
        cases["named"] = ""
    elif not cases["kept"].any():
        why = "include and exclude leave none" if len(cases) else "the formats are listed in docs/data.md"
        raise InputError(f"No images in {file or root}: {why}.")
    else:
        cases = _from_folders(cases).assign(named=named_patients(cases["paths"], settings.patient_pattern))
        if not tables:
            tables = _read_tables(_choose_tables(root, paths, cases["label"], settings), settings)
        if tables:
            cases, missing = _apply_tables(cases, tables, root)
            if file:
                missing = []  # the table may cover more than the one file asked for
            elif known and not Path(settings.dataset_dir or "-").is_dir():
                cases["kept"] &= cases["in_table"]
            origin, multi_label = some((table.path.name for table in tables), 9), tables[0].multi_label
            if not known and not any("label" in table.values for table in tables):
                columns = some((name.removeprefix("column:") for name in tables[0].values), 12)
                raise InputError(
                    f"{tables[0].path.name}: no column is clearly the label (of {columns}). "
                    "Set label_column to it, or to a list if each class has a column."
                )
        elif settings.label_pattern:
            found = [re.search(settings.label_pattern, paths[0]) for paths in cases["paths"]]
            cases["label"] = [
                match[match.lastindex or 0].lower() if match and label else label
                for match, label in zip(found, cases["label"], strict=True)
            ]
            origin += " and file names" * any(found)

    if not cases["kept"].all():
        log.info(f"Left out by include and exclude, or not listed: {(~cases['kept']).sum()}.")
    cases = stack_sequences(cases[cases["kept"]].assign(problem=""), settings.sequences).reset_index(drop=True)
    if cases.empty:
        raise InputError(
            f"No case in {root} is left. Check sequences, and that the table's paths start from its folder."
        )
    check_kinds(cases, settings.allow_mixed)

    if settings.multi_label is not None:
        multi_label = multi_label or settings.multi_label
    else:
        multi_label = multi_label or (
            bool(tables) and any(settings.label_separator in label for label in cases["label"].unique())
        )
    separator = settings.label_separator if multi_label else None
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
    return Catalog(root, cases, missing, multi_label, origin)
