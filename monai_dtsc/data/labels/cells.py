"""Label cells that hold more than a name: lists, vectors of 1 and 0, and findings with a separator."""

import re
from collections.abc import Collection, Mapping

import pandas as pd

from monai_dtsc.data.labels.marks import findings_label
from monai_dtsc.data.missing_values import is_missing
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.errors import InputError, option
from monai_dtsc.tasks import NO_FINDING

_LIST = re.compile(r"\[.*\]|\(['\"].*\)|\{['\"][^:]*\}")
_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,;]+))[,;]?""")
_VECTOR = {"1": "1", "true": "1", "0": "0", "false": "0", "-1": "-1", "nan": "-1", "null": "-1", "none": "-1"}


def plain(cell: str) -> str:
    """A name with single spaces, or a whole number without the decimals that a spreadsheet gave it."""
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", " ".join(cell.split()))


def _items(cell: str) -> list[str]:
    inside = cell[1:-1].strip()
    if re.fullmatch(r"[-\d. ]+", inside):  # as NumPy prints an array
        return [plain(item) for item in inside.split()]
    return [plain("".join(groups)) for groups in _ITEM.findall(inside)]


def read_lists(cells: pd.Series, names: Mapping[str, str]) -> tuple[pd.Series, bool]:
    """Labels, with the items of each list joined by "|", and whether any list holds other than one class.

    Lists of one length that hold only 1, 0 and -1 have a place for each class. Any other list names its classes.
    `names` gives the class that a number stands for.
    """
    labels = {cell: plain(cell) for cell in cells.unique()}
    lists = {cell: _items(label) for cell, label in labels.items() if _LIST.fullmatch(label)}
    labels = {cell: names.get(label, label) for cell, label in labels.items()}
    lengths = {len(items) for items in lists.values()}
    are_vectors = len(lengths) == 1 and min(lengths) > 1
    are_vectors = are_vectors and all(item.lower() in _VECTOR for items in lists.values() for item in items)
    for cell, items in lists.items():
        if are_vectors:
            marks = {names.get(str(place), str(place)): _VECTOR[item.lower()] for place, item in enumerate(items)}
            present, unknown = ([name for name in marks if marks[name] == mark] for mark in ("1", "-1"))
            labels[cell] = findings_label(present, unknown) if len(unknown) < len(marks) else ""
        elif items:
            labels[cell] = "|".join(dict.fromkeys(names.get(item, item) for item in items if not is_missing(item)))
        else:
            labels[cell] = NO_FINDING
    several = any("|" in labels[cell] or (labels[cell] == NO_FINDING and len(lists[cell]) != 1) for cell in lists)
    return cells.map(labels).astype(object), several


def holds_lists(cells: pd.Series) -> bool:
    return any(_LIST.fullmatch(cell) for cell in cells.unique())


def check_separator(labels: pd.Series, settings: ReadSettings, known: Collection[str]) -> None:
    """Refuse labels that seem to be several findings, joined by something other than `label_separator`."""
    names = {name.casefold(): name for name in sorted(labels.unique()) if not is_missing(name)}
    settled = {name.casefold() for name in (*known, *settings.classes)}
    for folded, name in names.items():
        found = re.search(r"[;,+]|(?<=\d) (?=\d)", name)
        if not found or folded in settled:
            continue
        parts = [part.strip() for part in folded.split(found[0])]
        if all(parts) and any(part in names for part in parts):
            whole = {each: each for each in names.values() if found[0] in each}
            keep = option("classes", settings.classes | whole) if settings.multi_label else "--multi_label false"
            raise InputError(
                f"The label '{name}' may be several findings. If so, give {option('label_separator', found[0])}. "
                f"If it is one name, give {keep}."
            )
