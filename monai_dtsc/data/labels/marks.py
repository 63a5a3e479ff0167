"""Tables with a column for each class or finding, whose cells are marks such as 1, 0 and -1."""

import logging
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from monai_dtsc.data.missing_values import is_blank
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.tables import simple, words_in
from monai_dtsc.errors import InputError, option, some
from monai_dtsc.tasks import NO_FINDING, UNKNOWN

log = logging.getLogger(__name__)

PRESENT, ABSENT, UNCERTAIN, EMPTY, MISSING, NO_MARK = range(6)
_WORDS = {
    PRESENT: "true yes y + present positive pos wahr vrai verdadero",
    ABSENT: "false no n absent negative neg falsch faux falso",
    UNCERTAIN: "u uncertain equivocal",
}
_MARKS = {word: mark for mark, words in _WORDS.items() for word in words.split()}
_NUMBERS = {1.0: PRESENT, 0.0: ABSENT, -1.0: UNCERTAIN}
_NO_CLASS = {"remark", "remarks", "note", "notes", "comment", "comments", "weight", "id", "index", "fold"}
_NO_CLASS |= {"sex", "gender", "male", "female", "age", "verified", "reviewed", "checked", "qc"}


def _mark(cell: str) -> int:
    if not cell:
        return EMPTY
    cell = unicodedata.normalize("NFKC", cell)
    try:
        return _NUMBERS[float(cell.replace(",", ".").replace("−", "-"))]
    except (ValueError, KeyError):
        return MISSING if is_blank(cell) else _MARKS.get(cell.casefold(), NO_MARK)


def read_marks(cells: pd.Series) -> pd.Series:
    """What each cell of a column says.

    A minus sign is a missing mark, unless the column has plus signs too. An x is a tick where there is nothing else.
    """
    meanings = {cell: _mark(cell) for cell in cells.unique()}
    if "+" in meanings:
        meanings["-"] = ABSENT
    if {cell.lower() for cell in meanings} <= {"x", ""}:
        meanings |= {"x": PRESENT, "X": PRESENT}
    return cells.map(meanings).astype(np.int8)


def holds_marks(cells: pd.Series, share: float = 1.0) -> bool:
    """Whether a column is filled in somewhere, and at least `share` of what it holds are marks."""
    marks = read_marks(cells)
    filled = marks[~marks.isin([EMPTY, MISSING])]
    return len(filled) > 0 and bool((filled != NO_MARK).mean() >= share)


def means_no_finding(name: str, settings: ReadSettings) -> bool:
    renamed = {old.casefold(): new for old, new in settings.classes.items()}
    return simple(renamed.get(name.casefold()) or name) in ("nofinding", "nofindings")


def mark_columns(table: pd.DataFrame) -> list[str]:
    """The columns that hold classes or findings, and not notes, weights or facts about the patient."""

    def is_constant(column: str) -> bool:
        return len(table) >= 10 and bool((read_marks(table[column]) == PRESENT).all())

    def is_mostly_marks(column: str) -> bool:
        """Counts and grades hold many a 0 and 1 too. Other text among marks is more likely a slip."""
        others = table[column][read_marks(table[column]) == NO_MARK]
        return holds_marks(table[column], 0.8 if others.str.fullmatch(r"[\d.,]+").any() else 0.6)

    named = [column for column in table if not _NO_CLASS & set(words_in(column))]
    return [column for column in named if is_mostly_marks(column) and not is_constant(column)]


def _read_all(table: pd.DataFrame, name: str) -> np.ndarray:
    marks = np.stack([read_marks(table[column]) for column in table], axis=1)
    if (marks == NO_MARK).any():
        row, place = np.argwhere(marks == NO_MARK)[0]
        column, others = table.columns[place], list(table.columns.delete(place))
        can_go = len(others) > 1 and simple(column) != simple(NO_FINDING)
        remedy = f", or leave the column out with {option('label_column', others)}" if can_go else ""
        raise InputError(
            f"{name}, row {table.index[row]}: {column} is '{table.iat[row, place]}'. "
            f"Write 1, 0, -1 or nothing there{remedy}."
        )
    return marks


def are_findings(table: pd.DataFrame, settings: ReadSettings, name: str) -> bool:
    """Whether columns of marks are findings. They are classes if each row that is filled in chooses one."""
    if settings.multi_label:
        return True
    marks = _read_all(table, name)
    chosen = (marks == PRESENT).sum(axis=1)
    several, none = chosen > 1, (chosen == 0) & (marks == ABSENT).any(axis=1) & ~(marks == MISSING).any(axis=1)
    odd = several if settings.multi_label is False else several | none
    if not odd.any():
        return False
    if settings.multi_label is None and any(means_no_finding(column, settings) for column in table):
        return True
    if several.any():
        raise InputError(
            f"{name}, row {table.index[several.argmax()]}: more than one of {some(table.columns, 5)} is 1. If these "
            "are findings, give --multi_label true. Otherwise name the column of the class in label_column."
        )
    raise InputError(
        f"{name}, row {table.index[none.argmax()]}: none of {some(table.columns, 5)} is 1. If these are findings, give "
        "--multi_label true. If they are classes and such rows are unlabelled, give --multi_label false."
    )


def classes_from_marks(table: pd.DataFrame, name: str) -> list[str]:
    """The class of each row, in a table where at most one column of a row is 1."""
    chosen = _read_all(table, name) == PRESENT
    return list(np.where(chosen.any(axis=1), table.columns.to_numpy(object)[chosen.argmax(axis=1)], ""))


def findings_from_marks(table: pd.DataFrame, settings: ReadSettings, name: str) -> list[str]:
    """The label of each row, following the keys `blank` and `uncertain`."""
    marks = _read_all(table, name)
    is_finding = np.array([not means_no_finding(column, settings) for column in table])
    empty = marks == EMPTY
    if settings.blank == "absent":
        marks[empty] = ABSENT
    elif settings.blank == "auto" and (marks == UNCERTAIN).any() and empty.any():
        log.info(f"{name} has marks for uncertain, so an empty cell means absent. The key blank changes that.")
        marks[empty & (marks <= UNCERTAIN).any(axis=1, keepdims=True)] = ABSENT
    healthy = (marks[:, ~is_finding] == PRESENT).any(axis=1, keepdims=True)
    marks[empty & healthy] = ABSENT
    marks[marks == UNCERTAIN] = {"unknown": UNCERTAIN, "absent": ABSENT, "present": PRESENT}[settings.uncertain]

    names = table.columns.to_numpy(object)[is_finding]
    for finding in names:
        if "|" in finding or finding.startswith(UNKNOWN):
            raise InputError(f"{name}: a finding's name cannot hold | or start with ?, as '{finding}' does. Rename it.")
    distinct, places = np.unique(marks[:, is_finding], axis=0, return_inverse=True)
    labels = [
        findings_label(names[row == PRESENT], names[row > ABSENT]) if (row <= ABSENT).any() else "" for row in distinct
    ]
    return [labels[place] for place in places.ravel()]


def findings_label(present: Collection[str], unknown: Collection[str]) -> str:
    """The text that stands for a case's findings: `Edema|?Mass`. Those that it does not name are absent."""
    return "|".join(
        (sorted(present) or [NO_FINDING]) + sorted(UNKNOWN + name for name in unknown if name not in present)
    )


def findings_in(label: str) -> tuple[set[str], set[str]]:
    """The findings that a label calls present, and those that it calls unknown."""
    names: Sequence[str] = [name for name in label.split("|") if name and name != NO_FINDING]
    return {name for name in names if name[0] != UNKNOWN}, {name[1:] for name in names if name[0] == UNKNOWN}
