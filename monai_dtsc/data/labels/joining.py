"""Joining the rows of tables to cases, directly or through another table."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import pandas as pd

from monai_dtsc.data.labels.columns import LabelTable, no_key
from monai_dtsc.data.labels.matching import SCIENTIFIC, AmbiguousName, ids_of, match_ids, match_paths, plain_id
from monai_dtsc.data.missing_values import is_missing
from monai_dtsc.data.tables import simple, words_in
from monai_dtsc.errors import InputError

log = logging.getLogger(__name__)

_ID_WORDS = {"id", "uid", "no", "nr", "num", "number", "key"}
_ID_NAME = re.compile(r"(study|exam|series|accession|visit|case|session|scan|lesion|slide)(instance)?(u?id|no|number)?")


@dataclass
class Joined:
    """A table, and the cases that its rows are about."""

    table: LabelTable
    case_of: pd.Series  # positions of cases, by row number; a row that covers several cases is repeated

    @property
    def unmatched(self) -> pd.Index:
        return self.table.cells.index.difference(self.case_of.index)

    def by_case(self, cells: pd.Series) -> pd.Series:
        """A column of the table, indexed by the positions of cases, which may repeat."""
        return cells.loc[self.case_of.index].set_axis(self.case_of.to_numpy())


def _id_columns(table: LabelTable) -> dict[str, str]:
    """The columns that could link two tables, by what they identify."""
    columns = {}
    for column in table.cells:
        words = words_in(column)
        if column == table.roles.get("patient"):
            columns["patient"] = column
        elif found := _ID_NAME.fullmatch(simple(column)):
            columns[found[1] + (found[2] or "")] = column
        elif words and words[-1] in _ID_WORDS and column != table.roles.get("reader") and words[0] != "class":
            columns[simple(column)] = column
    return columns


def _through(table: LabelTable, joined: list[Joined]) -> dict[int, list[int]]:
    """The cases of each row, by the ids that the table shares with one that is already joined."""
    own = _id_columns(table)
    link = max(joined, key=lambda other: len(own.keys() & _id_columns(other.table).keys()), default=None)
    if link is None:
        return {}
    theirs = _id_columns(link.table)
    shared = [name for name in own if name in theirs]
    if not shared or (table.key and table.key not in [own[name] for name in shared]):
        return {}

    def ids(cells: pd.DataFrame, columns: dict[str, str]) -> pd.Series:
        plain = [cells[columns[name]].map(plain_id) for name in shared]
        return pd.Series(list(zip(*plain, strict=True)), cells.index, dtype=object)

    index = defaultdict(set)
    for case, names in link.by_case(ids(link.table.cells, theirs)).items():
        if not any(is_missing(name) or SCIENTIFIC.fullmatch(name) for name in names):
            index[names].add(case)
    log.info(f"{table.name} is joined to {link.table.name} by {' and '.join(own[name] for name in shared)}.")
    return {row: sorted(index[names]) for row, names in ids(table.cells, own).items() if names in index}


def _directly(table: LabelTable, keys: pd.Series, cases: pd.DataFrame, root: Path) -> dict[int, list[int]]:
    distinct = [key for key in keys.unique() if key]
    try:
        if table.by == "image":
            found = match_paths(distinct, cases, root, table.path.parent)
        else:
            found = match_ids(distinct, cases, table.by)
    except AmbiguousName as error:
        raise InputError(f"{table.name}, row {(keys == error.key).idxmax()}: {error}") from None
    return {row: found[key] for row, key in keys.items() if key in found}


def join(tables: list[LabelTable], cases: pd.DataFrame, root: Path) -> list[Joined]:
    """Tables that name images are joined first, so that the others can reach the images through them."""

    def directness(table: LabelTable) -> tuple[bool, bool, int]:
        return "image" not in table.roles, table.by == "patient", -len(_id_columns(table))

    joined: list[Joined] = []
    for table in sorted(tables, key=directness):
        # A table with the same label columns lists other cases, and is no way to reach these.
        links = [each for each in joined if not set(each.table.label_columns) & set(table.label_columns)]
        found = {} if "image" in table.roles else _through(table, links)
        if not found and table.key is None:
            raise no_key(table)
        if table.key is not None and (not found or len(_id_columns(table)) == 1):
            found = _directly(table, table.cells[table.key].drop(list(found)), cases, root) | found
        rows = sorted(found)
        case_of = pd.Series(
            [case for row in rows for case in found[row]], [row for row in rows for _ in found[row]], dtype=int
        )
        joined.append(Joined(table, case_of))
    places = {table.path: place for place, table in enumerate(tables)}
    return sorted(joined, key=lambda each: places[each.table.path])


def describe_unmatched(joined: Joined, rows: pd.Index, cases: pd.DataFrame, listed: pd.Series) -> list[tuple[str, str]]:
    """The key of each of `rows`, and why it has no case. The first stands beside a case that no row is about."""
    table = joined.table
    keys = table.cells[table.key or next(iter(_id_columns(table).values()))][rows]
    reason = "does not exist" if table.by == "image" else f"is the {table.by} of no image"
    described: list[tuple[str, str]] = []
    for row, key in keys.items():
        where = f"{table.name}, row {row}"
        if not key:
            raise InputError(f"{where}: its {keys.name} is empty. Fill it in, or remove the row.")
        if SCIENTIFIC.fullmatch(key):
            where += "; a spreadsheet has rounded this id, so export the column again as text"
        if not described and not listed.all():
            spare = cases[~listed.to_numpy()].head(2000)
            names = list(spare["image"]) if table.by in ("image", "patient") else sum(ids_of(spare, table.by), [])
            if close := get_close_matches(key[-200:], list(filter(None, names)), 1, 0):
                where += f"; found without a row: {close[0]}"
        described.append((key, f"{reason} ({where})"))
    return described
