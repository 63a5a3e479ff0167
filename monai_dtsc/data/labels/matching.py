"""Joining the rows of a labels table to the cases on disk."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from monai_dtsc.data.discover.files import DICOM_ENDINGS
from monai_dtsc.data.labels.columns import LabelTable
from monai_dtsc.errors import InputError, some
from monai_dtsc.io.readers import READERS, ending_of


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _stem(path: str) -> str:
    ending = ending_of(path)
    return path[: -len(ending)] if ending in READERS or ending in DICOM_ENDINGS else path


def _by_path(cases: pd.DataFrame, root: Path, table_folder: Path) -> Callable[[str], list[int]]:
    whole = [not sources[0].member for sources in cases["sources"]]  # frames are named like files in a folder
    exact = {path: case for case, paths in enumerate(cases["paths"]) if whole[case] for path in paths}
    exact |= {name: case for case, name in enumerate(cases["image"])}
    beside = os.path.relpath(table_folder, root)
    loose: dict[
        str, dict[str, set[int]]
    ] = {}  # by the end of a path: the files or folders that end so, and their cases

    def index() -> None:
        for path, case in exact.items():
            parts = _fold(path).split("/")
            for end in range(1, len(parts) + 1):
                for start in range(end):
                    tail = "/".join(parts[start:end])
                    for name in {tail, _stem(tail)}:
                        loose.setdefault(name, {}).setdefault("/".join(path.split("/")[:end]), set()).add(case)

    def find(key: str) -> list[int]:
        key = posixpath.normpath(key.replace("\\", "/"))
        if key in exact and beside == ".":
            return [exact[key]]
        for path in (os.path.relpath(os.path.join(root, beside, key), root), key):
            if path in exact:
                return [exact[path]]
        if not loose:
            index()
        places = loose.get(_fold(os.path.relpath(key, root) if os.path.isabs(key) else key), {})
        places = {
            place: found for place, found in places.items() if cases["kept"].to_numpy()[list(found)].any()
        } or places
        if len(places) > 1:
            raise InputError(f"{key} could be {some(sorted(places))}. Give its whole path, or exclude the others.")
        return sorted(case for found in places.values() for case in found)

    return find


def _by_id(cases: pd.DataFrame, by: str) -> Callable[[str], list[int]]:
    index = defaultdict(set)
    for case, (tags, named, paths) in enumerate(zip(cases["tags"], cases["named"], cases["paths"], strict=True)):
        for value in (tags.get("PatientID"), named, *_stem(paths[0]).split("/")) if by == "patient" else [tags.get(by)]:
            index[_fold(value or "")].add(case)
    return lambda key: sorted(index.get(_fold(key), ()))


def join(cases: pd.DataFrame, table: LabelTable, root: Path) -> tuple[pd.DataFrame, list[tuple[str, str]]]:
    """The table's values for each case ("" where it is not listed), and each row that matches nothing with why."""
    find = _by_path(cases, root, table.path.parent) if table.by == "image" else _by_id(cases, table.by)
    decisive = [name for name in ("label", "patient", "split") if name in table.values]
    said = dict(zip(table.values.index, map(tuple, table.values[decisive].map(str.casefold).to_numpy()), strict=True))
    rows: list[int | None] = [None] * len(cases)
    missing = []
    for row, key in table.keys.items():
        where = f"{table.path.name}, row {row}"
        if not key:
            if any(said[row]):
                raise InputError(f"{where}: its {table.keys.name} is empty. Fill it in, or remove the row.")
            continue
        try:
            found = find(key)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if not found:
            missing.append(
                (key, f"{'does not exist' if table.by == 'image' else f'is the {table.by} of no image'} ({where})")
            )
        for case in found:
            if rows[case] is not None and said[rows[case]] != said[row]:
                raise InputError(
                    f"{table.path.name}: rows {rows[case]} and {row} disagree about {cases['image'].iloc[case]}. "
                    "Correct or remove one."
                )
            rows[case] = row
    values = table.values.reindex(rows).fillna("").set_axis(cases.index)
    return values.assign(in_table=[row is not None for row in rows]), missing
