"""Labels that are not published as a table with one row for each case: datalists, MedMNIST, MRNet and RSNA."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd

from monai_dtsc.data.labels.cells import plain
from monai_dtsc.data.labels.marks import findings_label
from monai_dtsc.data.tables import clean, read_bytes, read_cells, simple
from monai_dtsc.errors import InputError
from monai_dtsc.io.npz import check_archive
from monai_dtsc.io.scan import Source

PUBLISHED = re.compile(
    r"(Data_Entry_2017\w*|ISIC\w+_GroundTruth\w*|HAM10000_metadata|stage_\d_train|train[-_]abnormal)\.csv"
    r"|data(set|list)\.json"
)


def is_mrnet(path: Path) -> bool:
    return bool(re.fullmatch(r"train[-_]abnormal\.csv", path.name))


def read_mrnet(path: Path) -> pd.DataFrame:
    """MRNet keeps a table without a header for each split and finding. Each exam counts as a patient."""
    marks: dict[str, dict[str, str]] = {}
    for file in sorted(path.parent.iterdir()):
        if found := re.fullmatch(r"(?:train|valid)[-_](abnormal|acl|meniscus)\.csv", file.name):
            for number, row in enumerate(read_cells(file)[0], 1):
                if any(row) and (len(row) != 2 or not row[0].isdecimal()):
                    raise InputError(
                        f"{file.name}, row {number}: MRNet's rows are an exam's number and 0 or 1, with no header."
                    )
                if any(row):
                    marks.setdefault(row[0].zfill(4), {})[found[1]] = row[1]
    table = pd.DataFrame.from_dict(marks, "index", dtype=object).fillna("").reset_index(names="patient")
    return table.set_axis(range(1, len(table) + 1))


def widen(table: pd.DataFrame, keys: list[str], finding: str, mark: str, path: Path) -> pd.DataFrame:
    """From a row for each case and finding, with its `mark`, to a column for each finding."""
    long = table[table[finding] != ""].drop_duplicates([*keys, finding, mark])
    if (torn := long.duplicated([*keys, finding])).any():
        raise InputError(f"{path.name}, row {torn.idxmax()}: it disagrees with an earlier row. Correct or remove one.")
    wide = long.pivot(index=keys, columns=finding, values=mark)
    firsts = table.drop_duplicates(keys).drop(columns=[finding, mark, *wide.columns], errors="ignore")
    return firsts.join(wide, on=keys).fillna("").astype(object)


def split_rsna_ids(table: pd.DataFrame) -> pd.DataFrame:
    """RSNA's `ID,Label` joins the image and the finding, as in ID_0a1b2c_epidural,0. Other tables stay as they are."""
    if list(map(simple, table.columns)) != ["id", "label"] or table.empty:
        return table
    parts = table.iloc[:, 0].str.extract(r"^(?P<image>ID_[0-9a-zA-Z]+)_(?P<finding>[a-z]+)$")
    return table if parts.isna().any(axis=None) else parts.assign(label=table.iloc[:, 1]).astype(object)


def read_datalist(path: Path) -> tuple[pd.DataFrame, dict[str, str]]:
    """A MONAI Decathlon datalist as a table, and the names of its classes. The images of one entry are its channels."""
    try:
        content = json.loads(read_bytes(path))
        names = content.get("labels") if isinstance(content.get("labels"), dict) else {}
        if all(isinstance(number, int) for number in names.values()):  # nnU-Net puts the name first
            names = {str(number): name for name, number in names.items()}
        rows = []
        for section in ("training", "validation", "test", "testing", "unlabeled"):
            for number, entry in enumerate(content.get(section, [])):
                entry = {"image": entry} if isinstance(entry, str) else dict(entry)
                label, images = entry.pop("label", None), entry.pop("image")
                for image in [images] if isinstance(images, str) else images:
                    visit = "" if isinstance(images, str) else f"{section}{number}"
                    rows.append({**entry, "image": image, "label": label, "split": section, "_visit": visit})
        table = pd.DataFrame(rows, range(1, len(rows) + 1), dtype=object)
        table = table[["image", *table.columns.drop("image")]].fillna("").map(clean).astype(object)
        return table, {number: clean(name) for number, name in names.items()}
    except InputError as error:
        raise InputError(f"Cannot read the datalist {path}: {error}.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}). Correct it.") from error
    except (ValueError, KeyError, TypeError, AttributeError, OSError, RecursionError) as error:
        raise InputError(f'{path} is not a datalist: it needs "training": [{{"image": ..., "label": ...}}].') from error


def _labels_of(marks: np.ndarray) -> list[str]:
    """Each row of `marks` is a class, or has 1, 0 or -1 for each finding."""
    labels: dict[bytes, str] = {}  # equal rows share their text
    for row in marks:
        if row.tobytes() in labels:
            continue
        if row.size == 1:
            labels[row.tobytes()] = plain(str(row.item()))
        else:
            present, unknown = (np.flatnonzero(each).astype(str).tolist() for each in (row > 0, ~(row >= 0)))
            labels[row.tobytes()] = findings_label(present, unknown) if len(unknown) < row.size else ""
    return [labels[row.tobytes()] for row in marks]


def from_medmnist(file: Path) -> tuple[pd.DataFrame, bool]:
    """The cases of a MedMNIST archive, and whether their labels are findings."""
    check_archive(file)
    rows: list[tuple[object, ...]] = []
    multi_label = False
    try:
        with np.load(file) as arrays:
            for side in ("train", "val", "test"):
                marks = arrays[f"{side}_labels"]
                multi_label = multi_label or marks[:1].size > 1
                for row, label in enumerate(_labels_of(marks)):
                    name = f"{side}/{row:06d}"
                    rows.append((name, [name], (Source((str(file),), (f"{side}_images", row)),), {}, side, label))
    except Exception as error:
        raise InputError(f"Cannot read the labels in {file}: {error}. Save it again in MedMNIST's layout.") from error
    cases = pd.DataFrame(rows, columns=["image", "paths", "sources", "tags", "split", "label"], dtype=object)
    return cases.assign(kept=True), multi_label
