"""Where labels come from: class folders, file names, tables or a MedMNIST archive."""

import logging
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd

from monai_dtsc.data.discover.patients import patient_in_name
from monai_dtsc.data.labels.columns import SIDES, LabelTable, read_labels
from monai_dtsc.data.labels.layouts import PUBLISHED
from monai_dtsc.data.labels.matching import join
from monai_dtsc.data.labels.tables import TABLE_ENDINGS
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.errors import InputError, some
from monai_dtsc.io.npz import check_archive
from monai_dtsc.io.scan import Source
from monai_dtsc.tasks import NO_FINDING

log = logging.getLogger(__name__)


def from_folders(cases: pd.DataFrame) -> pd.DataFrame:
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


def from_medmnist(file: Path) -> tuple[pd.DataFrame, bool]:
    rows: list[tuple[object, ...]] = []
    multi_label = False
    check_archive(file)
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


def choose_tables(root: Path, paths: list[str], folders: pd.Series, settings: ReadSettings) -> list[Path]:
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


def read_tables(files: list[Path], settings: ReadSettings) -> list[LabelTable]:
    """ISIC keeps its lesion ids in a second table, beside the labels."""
    beside = [file.with_name(file.name.replace("_GroundTruth", "_Metadata")) for file in files]
    files = list(dict.fromkeys([*files, *(file for file in beside if file.exists())]))
    return [read_labels(file, settings, main=file == files[0]) for file in files]


def apply_tables(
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


def from_names(cases: pd.DataFrame, pattern: str) -> list[str]:
    """The class in each labelled case's path, or else the one that it has."""
    found = [re.search(pattern, paths[0]) for paths in cases["paths"]]
    return [
        match[match.lastindex or 0].lower() if match and label else label
        for match, label in zip(found, cases["label"], strict=True)
    ]


def holds_findings(labels: pd.Series, separator: str) -> bool:
    """Whether a table's labels are joined by `separator`. Classes that seem joined by something else are doubtful."""
    names = set(labels.unique()) - {""}
    if any(separator in name for name in names):
        return True
    for name in sorted(names):
        found = re.search(r"[;,+]", name)
        if found and {part.strip() for part in name.split(found[0])} <= names:
            raise InputError(
                f"The label '{name}' may be several findings. If so, set label_separator to '{found[0]}'; "
                "if it is a class of its own, set multi_label to false."
            )
    return False
