"""Finding the cases on disk that the names in a table stand for."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from pathlib import Path

import pandas as pd

from monai_dtsc.data.labels.sides import side_in
from monai_dtsc.errors import InputError, option, some
from monai_dtsc.io.cases import DICOM_ENDINGS
from monai_dtsc.io.readers import READERS, ending_of

SCIENTIFIC = re.compile(r"\d[.,]?(\d*)[eE]\+(\d{1,2})")
Places = Mapping[str, set[int]]  # the files or folders that a name fits, each with its cases


class AmbiguousName(InputError):
    """A name in a table fits several files or folders."""

    def __init__(self, key: str, places: Collection[str]) -> None:
        first, *others = sorted(places, key=lambda place: (place.count("/"), place))
        shared = [len(os.path.commonprefix([first.split("/"), other.split("/")])) for other in others]
        apart = sorted({"/".join(other.split("/")[: depth + 1]) for other, depth in zip(others, shared, strict=True)})
        remedy = f", as in {option('exclude', apart)}" if len(apart) <= 5 else ""
        super().__init__(
            f"{key} could be {some([first, *others])}. Give its whole path, or exclude the others{remedy}."
        )
        self.key = key


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _stem(path: str) -> str:
    ending = ending_of(path)
    return path[: -len(ending)] if ending in READERS or ending in DICOM_ENDINGS else path


def plain_id(text: str) -> str:
    """An id without what a spreadsheet may change: `007`, `7` and `7.0` are all `7`.

    `1.25E+2` is `125`. `1.2E+11` has lost digits, so it stays as it is, and matches nothing.
    """
    if (found := SCIENTIFIC.fullmatch(text)) and len(found[1]) == int(found[2]):
        return str(int(Decimal(text.replace(",", "."))))
    found = re.fullmatch(r"(\d+)(?:[.,]0+)?", text)
    return found[1].lstrip("0") or "0" if found else _fold(text)


def _by_number(keys: Iterable[str], names: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """For each key, the only name that is the same number, unless the table has that name too."""
    spellings = defaultdict(set)
    for name in names:
        if name[:1].isdigit():
            spellings[plain_id(name)].add(name)
    alike = {key: spellings.get(plain_id(key), set()) for key in keys}
    return {key: min(names) for key, names in alike.items() if len(names) == 1 and min(names) not in taken}


def _by_tail(tails: Collection[str], paths: Places) -> dict[str, Places]:
    """The files and folders whose paths end in each of `tails`, in any letter case and with or without an ending."""
    depths = {tail.count("/") + 1 for tail in tails}
    found: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for path, cases in paths.items() if tails else ():
        parts, folded = path.split("/"), _fold(path).split("/")
        for depth in depths:
            for end in range(depth, len(parts) + 1):
                tail = "/".join(folded[end - depth : end])
                for name in {tail, _stem(tail)} if end == len(parts) else (tail,):
                    if name in tails:
                        found[name]["/".join(parts[:end])].update(cases)
    return dict(found)


def _shortened(key: str, homes: Collection[str], shared: int) -> list[str]:
    """A path without leading folders that say only where the data lay when the table was made.

    Those end in the data folder's own name, or are the `shared` ones that every row starts with, short of a side.
    """
    parts = key.split("/")
    return [
        "/".join(parts[start:])
        for start in range(1, len(parts))
        if parts[start - 1] in homes or (start <= shared and not side_in(parts[start - 1]))
    ]


def match_paths(keys: Collection[str], cases: pd.DataFrame, root: Path, table_folder: Path) -> dict[str, list[int]]:
    """The positions of the cases that each key names. Keys that name none are left out."""
    paths: dict[str, set[int]] = defaultdict(set)  # the frames of one file may be several cases
    for case, (name, files) in enumerate(zip(cases["image"], cases["paths"], strict=True)):
        for path in (name, *files):
            paths[path].add(case)
    beside = os.path.relpath(table_folder, root)
    found: dict[str, list[int]] = {}
    written, left = [], {}
    for key in keys:
        path = posixpath.normpath(key.replace("\\", "/"))
        written.append(_fold(path))
        from_table = path
        if beside != "." or path.startswith(("/", "../")):
            from_table = os.path.relpath(os.path.join(root, beside, path), root)
        if from_table in paths or path in paths:
            found[key] = sorted(paths[from_table if from_table in paths else path])
        elif os.path.isabs(path) and not from_table.startswith("../"):
            left[key] = _fold(from_table)
        else:
            left[key] = _fold(path)

    places = _by_tail(set(left.values()), paths)
    if lost := [tail for tail in left.values() if tail not in places]:
        homes = {_fold(root.name), _fold(table_folder.name)}
        shared = len(os.path.commonprefix([path.split("/")[:-1] for path in written]))
        shorter = {tail: _shortened(tail, homes, shared) for tail in lost}
        ends = _by_tail({short for each in shorter.values() for short in each}, paths)
        for tail, each in shorter.items():
            for short in each:
                starts = (short, _fold(posixpath.normpath(f"{beside}/{short}")))
                fits = ends.get(short, {})
                if whole := {at: fits[at] for at in fits if _fold(at) in starts or _fold(_stem(at)) in starts}:
                    places[tail] = whole
                    break
        names = {_stem(part) for path in paths for part in _fold(path).split("/")}
        taken = {_stem(path.rpartition("/")[2]) for path in written}
        numbers = _by_number({_stem(tail) for tail in lost if tail not in places}, names, taken)
        ends = _by_tail(set(numbers.values()), paths)
        places |= {tail: ends.get(numbers[_stem(tail)], {}) for tail in lost if _stem(tail) in numbers}

    kept = cases["kept"].to_numpy()
    for key, tail in left.items():
        fits = places.get(tail, {})
        wanted = {place: each for place, each in fits.items() if kept[list(each)].any()}
        if len(wanted) > 1:
            raise AmbiguousName(key, wanted)
        if fits:
            found[key] = sorted(case for each in (wanted or fits).values() for case in each)
    return found


def ids_of(cases: pd.DataFrame, by: str) -> list[list[str]]:
    """The ids that each case answers to. `by` is "patient" or a DICOM tag."""
    if by != "patient":
        return [[tags.get(by, "")] for tags in cases["tags"]]
    rows = zip(cases["tags"], cases["named"], cases["paths"], strict=True)
    return [[tags.get("PatientID", ""), named, *_stem(paths[0]).split("/")] for tags, named, paths in rows]


def match_ids(keys: Collection[str], cases: pd.DataFrame, by: str) -> dict[str, list[int]]:
    """Like `match_paths`, for keys that are patient ids or the values of a DICOM tag."""
    index = defaultdict(set)
    for case, ids in enumerate(ids_of(cases, by)):
        for name in filter(None, ids):
            index[_fold(name)].add(case)
    names = {key: _fold(key) for key in keys if _fold(key) in index}
    names |= _by_number([key for key in keys if key not in names], index, set(names.values()))
    return {key: sorted(index[name]) for key, name in names.items()}
