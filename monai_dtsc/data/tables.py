"""Tables as people and spreadsheets save them. Every cell is text."""

import csv
import gzip
import io
import math
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Collection
from contextlib import closing
from functools import cache
from pathlib import Path

import openpyxl
import pandas as pd
from charset_normalizer import from_bytes

from monai_dtsc.errors import InputError, some
from monai_dtsc.storage import FORMULA, csv_text, write_text

TABLE_ENDINGS = (".csv", ".tsv", ".xlsx", ".json", ".csv.gz", ".tsv.gz")
MAX_BYTES, MAX_ROWS, MAX_CELLS = 2**28, 5_000_000, 30_000_000


def simple(name: str) -> str:
    """A column's name without letter case, accents, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name).casefold())


def words_in(name: str) -> list[str]:
    """The words and numbers of a name, in lower case: `trainSet_2` has train, set and 2."""
    name = unicodedata.normalize("NFKC", name)
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def clean(cell: object) -> str:
    """A cell as text, without the spaces and invisible characters around it."""
    text = unicodedata.normalize("NFC", str(cell)).replace("\xa0", " ").strip(" \t\r\n\0\ufeff\u200b")
    return text[1:] if text[:1] == "'" and FORMULA.match(text[1:]) else text


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_text(path, csv_text(table))


def _check_size(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InputError(f"it has more than {limit:,} {unit}. Delete stray cells, and the columns that you do not need")


def read_bytes(path: Path) -> bytes:
    """The content of a table's file, unpacked if it ends in .gz."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    _check_size(len(content), MAX_BYTES, "bytes")
    return content


def _decode(content: bytes) -> str:
    # The library tries UTF-8 first, and keeps it unless a sample looks untidy. With no sample to speak of, it keeps it.
    match = from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match).strip("\0"):
        raise ValueError("it is not text")
    return str(match)


def _split_text(text: str) -> list[list[str]]:
    """Split by the separator that gives the most rows of one width."""

    def rows(part: str, separator: str) -> list[list[str]]:
        return list(csv.reader(io.StringIO(part, newline=None), delimiter=separator, skipinitialspace=True))

    def agreement(separator: str) -> tuple[int, int]:
        widths = Counter(len(row) for row in rows(text[:50_000], separator) if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    separator = max(",;\t|", key=agreement)
    lines = max(text.count("\n"), text.count("\r"))
    _check_size(lines, MAX_ROWS, "rows")
    _check_size(lines + text.count(separator), MAX_CELLS, "cells")
    return rows(text, separator)


def _read_sheets(path: Path) -> list[list[list[object]]]:
    """A sheet states its size, which is checked first. Cells are counted too, as that statement may be wrong."""
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()), MAX_BYTES, "bytes when unpacked")
    sheets: list[list[list[object]]] = []
    cells = 0
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)) as book:
        for sheet in book.worksheets:
            unit = f"cells up to the last one used in sheet {sheet.title}"
            _check_size((sheet.max_row or 0) * (sheet.max_column or 0), MAX_CELLS, unit)
            sheet.reset_dimensions()
            sheets.append([])
            for row in sheet.iter_rows(values_only=True):
                cells += len(row)
                _check_size(cells, MAX_CELLS, unit)
                _check_size(len(sheets[-1]), MAX_ROWS, "rows")
                sheets[-1].append([_as_shown(cell) for cell in row])
    return sheets


def _as_shown(cell: object) -> object:
    if cell is None:
        return ""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15 else cell


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def read_cells(path: Path) -> list[list[list[str]]]:
    """The rows of each sheet."""
    try:
        sheets = _read_sheets(path) if _is_workbook(path) else [_split_text(_decode(read_bytes(path)))]
    except InputError as error:
        raise InputError(f"Cannot read the table {path}: {error}.") from None
    except Exception as error:
        raise InputError(f"Cannot read the table {path}: {error}. Save it as CSV (UTF-8) or .xlsx.") from error
    cleaned = cache(clean)  # most cells repeat, and then share one string
    return [[[cleaned(str(cell)) for cell in row] for row in rows] for rows in sheets]


def read_table(path: Path, headings: Collection[str]) -> pd.DataFrame:
    """Indexed by row number. The header is the first full row with one of `headings` (in `simple` form)."""
    sheets = [rows for rows in read_cells(path) if any(map(any, rows))]
    if not sheets:
        raise InputError(f"{path.name} is empty. It needs a header, and a row for each labelled image.")
    headed = [(rows, top) for rows in sheets if (top := _header_row(rows, headings)) is not None]
    if len(headed) > 1:
        raise InputError(f"{path.name} has {len(headed)} sheets of cases. Save the one that you mean as its own file.")
    rows, top = headed[0] if headed else (sheets[0], _header_row(sheets[0], None) or 0)
    header = rows[top]
    while header and not header[-1]:
        header = header[:-1]
    named = {place: name for place, name in enumerate(header) if name}
    if repeated := [name for name, count in Counter(map(str.casefold, named.values())).items() if count > 1]:
        raise InputError(f"{path.name} has two columns named {some(repeated)}. Rename or remove one.")
    if len(rows) * len(named) > MAX_CELLS:
        raise InputError(f"{path.name} has more than {MAX_CELLS:,} cells. Delete the columns that you do not need.")
    body = {}
    for number, row in enumerate(rows[top + 1 :], top + 2):
        if any(row[len(rows[top]) :]) and not _is_workbook(path):
            raise InputError(
                f"{path.name}, row {number}: more cells than the header has. Put text with a separator in quotes."
            )
        cells = [row[place] if place < len(row) else "" for place in named]
        if any(cells) and cells != list(named.values()):
            body[number] = cells
    return pd.DataFrame(list(body.values()), list(body), list(named.values()), dtype=object)


def _header_row(rows: list[list[str]], headings: Collection[str] | None) -> int | None:
    """Of the first rows that could be the header, the fullest: a title or a note is shorter."""
    possible = [
        top for top, row in enumerate(rows[:30]) if headings is None or any(simple(cell) in headings for cell in row)
    ]
    return max(possible, key=lambda top: sum(map(bool, rows[top])), default=None)
