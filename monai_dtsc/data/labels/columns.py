"""What the columns of a labels table mean."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from monai_dtsc.data.discover.files import ID_TAGS, tag_named
from monai_dtsc.data.labels.layouts import is_mrnet, read_mrnet, widen_rsna
from monai_dtsc.data.labels.tables import read_table, simple
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.errors import InputError, some, unknown
from monai_dtsc.tasks import NO_FINDING, UNKNOWN

# Each role's usual names, in ranks: a name of an earlier rank wins, and two of one rank are doubtful.
_NAMES = {
    "image": [
        "image",
        "images img imagepath imgpath path filepath file filename imagefile "
        "imagefilename imagename imageid imageindex isicid scan",
    ],
    "label": ["label", "labels class classname category diagnosis dx target finding findings findinglabels"],
    "patient": ["patient", "patientid subject subjectid participant participantid ptid mrn", "lesion lesionid"],
    "split": ["split", "set subset partition"],
}
_TAG_NAMES = {simple(tag): tag for tag in ID_TAGS[:-1]} | {"accession": ID_TAGS[0], "accessionno": ID_TAGS[0]}
_PATIENT_LIKE = re.compile(
    r"(pat|patient|pt|subj|subject|person|case|p|r)(id|no|nr|num|number|code|name|key|uid)|person"
)
_SIDES = {
    "train": "train training",
    "val": "val valid validation validate dev",
    "test": "test testing",
    "": "unlabeled unlabelled",
}
SIDES = {word: side for side, words in _SIDES.items() for word in words.split()}


@dataclass
class LabelTable:
    path: Path
    keys: pd.Series  # by row number
    by: str  # "image", "patient" or a DICOM tag
    values: pd.DataFrame  # label, patient and split where the table has them, and its other columns as "column:NAME"
    multi_label: bool = False


def _named(table: pd.DataFrame, name: str, path: Path) -> str:
    for column in table.columns:
        if simple(column) == simple(name):
            return column
    raise unknown(f"column of {path.name}:", name, table.columns)


def _column(table: pd.DataFrame, role: str, given: str | None, path: Path) -> str | None:
    if given is not None:
        return None if given.lower() in ("", "none") else _named(table, given, path)
    for names in _NAMES[role]:
        found = [column for column in table.columns if simple(column) in names.split()]
        if len(found) > 1:
            raise InputError(f"{path.name}: {' and '.join(found)} could each be the {role}. Set {role}_column.")
        if found:
            return found[0]
    return None


def _marks(table: pd.DataFrame) -> pd.DataFrame:
    """1, 0, or -1 for not known. NaN where a cell is none of these."""

    def read(cells: pd.Series) -> pd.Series:
        texts = (
            cells.str.lower()
            .str.replace(",", ".")
            .replace({"": "-1", "true": "1", "yes": "1", "false": "0", "no": "0"})
        )
        numbers = pd.to_numeric(texts, errors="coerce")
        return numbers.where(numbers.isin([1, 0, -1]))

    return table.apply(read)


def _from_marks(table: pd.DataFrame, multi_label: bool | None, path: Path) -> tuple[list[str], bool]:
    """Labels from a column for each class, and whether they are findings."""
    marks = _marks(table)
    if marks.isna().any(axis=None):
        row, column = marks.isna().stack().idxmax()
        raise InputError(f"{path.name}, row {row}: {column} is '{table.at[row, column]}'. Give 1, 0, or nothing.")
    several = (marks == 1).sum(axis=1) > 1
    if several.any() and not multi_label:
        raise InputError(
            f"{path.name}, row {several.idxmax()}: more than one of {some(table.columns, 5)} is 1. "
            "If these are findings, set multi_label to true; otherwise name the class in label_column."
        )
    labels = []
    for row in marks.to_numpy():
        present = list(table.columns[row == 1])
        if multi_label and (row >= 0).any():
            present = (present or [NO_FINDING]) + [UNKNOWN + name for name in table.columns[row < 0]]
        labels.append("|".join(present))
    return labels, bool(multi_label)


def read_labels(path: Path, settings: ReadSettings, main: bool = True) -> LabelTable:
    """Column keys apply to whichever table has the column. Only the main table must."""
    given = {role: getattr(settings, f"{role}_column") for role in ("image", "patient", "split")}
    headings = {word for role in ("image", "patient") for names in _NAMES[role] for word in names.split()}
    headings |= {*_TAG_NAMES, "id", *(simple(name) for name in given.values() if name)}
    table = read_mrnet(path) if is_mrnet(path) else read_table(path, headings)
    if (wide := table if is_mrnet(path) else widen_rsna(table, path)) is not None:
        table, settings = wide, settings.model_copy(update={"multi_label": True})
    present = set(map(simple, table.columns))
    for role, name in given.items():
        if (
            name
            and name.lower() != "none"
            and simple(name) not in present
            and (not main or (role != "image" and len(settings.labels) > 1))
        ):
            given[role] = None
    roles = {role: _column(table, role, name, path) for role, name in given.items()}
    key, by = _key(table, roles, settings, path)
    rest = [column for column in table.columns if column not in (key, *roles.values(), "_visit")]
    doubtful = [column for column in rest if _PATIENT_LIKE.fullmatch(simple(column))]
    if doubtful and roles["patient"] is None and settings.patient_column is None:
        raise InputError(f"{path.name}: does {doubtful[0]} name the patient? Set patient_column to it, or to none.")

    values = table[rest].add_prefix("column:")
    multi_label = False
    columns: Sequence[str] = [_named(table, name, path) for name in settings.label_column] if main else []
    if not columns and (found := _column(table, "label", None, path)):
        columns = [found]
    if len(columns) == 1:
        values = values.drop(columns=f"column:{columns[0]}", errors="ignore")
        values["label"] = (
            table[columns[0]].str.replace(r"\s+", " ", regex=True).str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)
        )
    elif columns or (main and len(rest) > 1 and _marks(table[rest]).notna().mean().min() > 0.8):
        values["label"], multi_label = _from_marks(table[list(columns or rest)], settings.multi_label, path)
    if roles["patient"]:
        values["patient"] = table[roles["patient"]]
    if roles["split"]:
        sides = table[roles["split"]].map(lambda cell: SIDES.get(cell.lower()) if cell else "")
        if sides.isna().any():
            row = sides.isna().idxmax()
            raise InputError(
                f"{path.name}, row {row}: {roles['split']} is '{table.at[row, roles['split']]}'. "
                "Give train, val, test or nothing, or set split_column to none."
            )
        values["split"] = sides
    if "_visit" in table:
        values["visit"], values["sequence"] = table["_visit"], table.groupby("_visit").cumcount().astype(str)
    return LabelTable(path, table[key], by, values.astype(object), multi_label)


def _key(table: pd.DataFrame, roles: dict[str, str | None], settings: ReadSettings, path: Path) -> tuple[str, str]:
    """The column that says which cases a row is about, and what it is matched with."""
    names = {simple(column): column for column in table.columns}
    if settings.match_tag:
        return roles["image"] or _named(table, settings.match_tag, path), tag_named(settings.match_tag)
    if roles["image"]:
        return roles["image"], _TAG_NAMES.get(simple(roles["image"]), "image")
    for tag in (ID_TAGS[1], ID_TAGS[2], ID_TAGS[0], ID_TAGS[3]):  # the most specific first
        for name in names.keys() & {name for name in _TAG_NAMES if _TAG_NAMES[name] == tag}:
            return names[name], tag
    if "id" in names:
        return names["id"], "image"
    if roles["patient"]:
        return roles["patient"], "patient"
    raise InputError(
        f"{path.name}: no column names the images (the header reads: {some(table.columns, 8)}). "
        "Add a header row such as image,label, or set image_column."
    )
