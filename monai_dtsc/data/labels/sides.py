"""Recognising the sides of a split, in cells and in the names of folders and tables."""

import re
from functools import lru_cache

import pandas as pd

from monai_dtsc.data.labels.marks import PRESENT, holds_marks, read_marks
from monai_dtsc.data.missing_values import is_blank
from monai_dtsc.data.tables import simple, words_in
from monai_dtsc.errors import InputError, option, some

_WORDS = {
    "train": "train training trainset trainingset traindata trainval",
    "val": "val valid validation validate dev development tune tuning valset validset validationset valdata",
    "test": "test testing testset testingset testdata holdout heldout",
    "": "unlabeled unlabelled unlabel unannotated nolabel nolabels unlabeleddata unlabelleddata",
}
SIDES = {word: side for side, words in _WORDS.items() for word in words.split()}
_SHORT = {"tr": "train", "trn": "train", "va": "val", "te": "test", "ts": "test", "tst": "test"}
_SHORT |= {"eval": "val", "evaluation": "val", "external": "test"}
_FILLERS = {"set", "sets", "data", "dataset", "split", "cohort", "part", "fold", "folder", "dir", "labeled", "labelled"}
_FILLERS |= {"image", "images", "img", "imgs", "scans", "cases", "files", "internal", "external", "final", "and"}


def _words(name: str) -> list[str]:
    return re.sub(r"\b(hold|held|no|un) (?=out\b|label)", r"\1", " ".join(words_in(name))).split()


def side_in(name: str) -> str | None:
    """The side that a word of `name` stands for: "" for unlabelled, and None if there is none or they differ."""
    sides = {SIDES[word] for word in _words(name) if word in SIDES}
    if "" in sides:
        return "test" if "test" in sides else "val" if "val" in sides else ""
    if sides == {"train", "val"}:
        return "train"
    return sides.pop() if len(sides) == 1 else None


def is_unlabeled(name: str) -> bool:
    return any(SIDES.get(word) == "" for word in _words(name))


def besides_side(name: str) -> str:
    """What a name says apart from its side: `seg` for `seg_train_images`."""
    return " ".join(word for word in _words(name) if not (word in SIDES or word in _FILLERS or word.isdigit()))


@lru_cache(maxsize=4096)
def side_named(name: str) -> str | None:
    """The side of a name that says nothing else, such as `Training Set`, `val2017` or `unlabeled_xrays`."""
    if simple(name) in SIDES:
        return SIDES[simple(name)]
    side = side_in(name)
    return side if side == "" or not besides_side(name) else None


def _side_of_cell(cell: str) -> str | None:
    return "" if is_blank(cell) else _SHORT.get(cell.casefold(), side_in(cell))


def _holds_sides(cells: pd.Series) -> bool:
    """Whether a column's values are sides. `valid` and `invalid` are not, nor are notes that mention a test.

    Among a few values one plain side is enough: `read_sides` then asks about the others.
    """
    counts = cells[cells != ""].value_counts()
    counts = counts[[not is_blank(cell) for cell in counts.index]]
    if len(counts) > 100:
        return False
    named = {cell: side for cell in counts.index if (side := _side_of_cell(cell))}
    if len(set(named.values())) > 1 and "train" in named.values():
        return 2 * counts[list(named)].sum() >= counts.sum() or len(counts) <= 5
    plain = [cell for cell in named if side_named(cell) and cell.casefold() != "valid"]
    return bool(plain) and (len(named) == len(counts) or len(counts) <= 5)


def _flags_a_side(column: str, cells: pd.Series) -> bool:
    """Whether a column such as `is_test` holds 1 and 0."""
    name = " ".join(word for word in words_in(column) if word not in ("is", "in", "for"))
    return (bool(side_named(name)) or simple(name) in ("traintest", "testtrain")) and holds_marks(cells)


def find_split_column(table: pd.DataFrame, name: str) -> str | None:
    """The column whose values are sides, whatever its heading. `name` is the table's, for messages."""
    found = [column for column in table if _holds_sides(table[column])]
    if len({tuple(table[column].map(_side_of_cell)) for column in found}) > 1:
        raise InputError(
            f"{name}: {some(found)} could each be the split. Choose one, as in {option('split_column', found[0])}."
        )
    if found:
        return found[0]
    for column in table:
        if _flags_a_side(column, table[column]):
            if simple(column) in ("istest", "istrain"):
                return column
            yes = f"give {option('split_column', column)}" if side_in(column) else "write train and test in its cells"
            raise InputError(f"{name}: does {column} mark the split? If so, {yes}. If not, give --split_column none.")
    return None


def read_sides(cells: pd.Series, name: str) -> pd.Series:
    """Each cell of a split column as train, val, test or ""."""
    column = str(cells.name)
    if _flags_a_side(column, cells) and (side := side_in(column)):
        other = "test" if side == "train" else ""
        return read_marks(cells).map(lambda mark: side if mark == PRESENT else other).where(cells != "", "")
    sides = cells.map({cell: _side_of_cell(cell) for cell in cells.unique()})
    if sides.isna().any():
        row = sides.isna().idxmax()
        raise InputError(
            f"{name}, row {row}: {column} is '{cells[row]}'. Write train, val, test or nothing there. "
            "If the column is no split, give --split_column none."
        )
    return sides
