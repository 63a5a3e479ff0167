"""Tables as people and spreadsheets save them. Every cell is text."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd
from charset_normalizer import from_bytes

from monai_dtsc.errors import InputError, some
from monai_dtsc.storage import write_text

TABLE_ENDINGS = (".csv", ".tsv", ".xlsx", ".json")
_FORMULA = re.compile(r"[=+\-@\t\r](?!\d+\.?\d*$).", re.DOTALL)


def simple(name: str) -> str:
    """A column's name without letter case, accents, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name).casefold())


def _clean(cell: object) -> str:
    text = unicodedata.normalize("NFC", str(cell)).replace("\xa0", " ").strip(" \t\r\n\0\ufeff\u200b")
    return text[1:] if text[:1] == "'" and _FORMULA.match(text[1:]) else text


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_table` takes off."""

    def guard(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    write_text(path, table.map(guard).rename(columns=guard).to_csv(index=False, lineterminator="\n"))


def _split_text(text: str) -> list[list[str]]:
    """By the separator that gives the most rows of one width."""

    def rows(part: str, separator: str) -> list[list[str]]:
        return list(csv.reader(io.StringIO(part, newline=None), delimiter=separator, skipinitialspace=True))

    def agreement(separator: str) -> tuple[int, int]:
        widths = Counter(len(row) for row in rows(text[:50_000], separator) if len(row) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    return rows(text, max(",;\t|", key=agreement))


def read_cells(path: Path) -> list[list[list[str]]]:
    """The rows of each sheet."""
    try:
        if path.suffix.lower() == ".xlsx":
            sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False).values()
            grids = [sheet.to_numpy().tolist() for sheet in sheets]
        else:
            text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
            if text is None:
                raise ValueError("it is not text")
            grids = [_split_text(str(text))]
    except Exception as error:
        raise InputError(f"Cannot read the table {path}: {error}. Save it as CSV (UTF-8) or .xlsx.") from error
    return [[[_clean(cell) for cell in row] for row in grid] for grid in grids]


def read_table(path: Path, headings: Collection[str]) -> pd.DataFrame:
    """Indexed by row number. The header is the first full row with one of `headings` (in `simple` form)."""
    if path.suffix.lower() == ".json":
        return _read_datalist(path)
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
    body = {}
    for number, row in enumerate(rows[top + 1 :], top + 2):
        if any(row[len(rows[top]) :]):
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


def _read_datalist(path: Path) -> pd.DataFrame:
    """A MONAI Decathlon datalist. The images of one entry are its channels."""
    try:
        content = json.loads(path.read_bytes())
        names = content.get("labels") if isinstance(content.get("labels"), dict) else {}
        rows = []
        for section in ("training", "validation", "test", "testing", "unlabeled"):
            for number, entry in enumerate(content.get(section, [])):
                entry = {"image": entry} if isinstance(entry, str) else dict(entry)
                label, images = entry.pop("label", None), entry.pop("image")
                if isinstance(label, list):
                    label = (
                        "|".join(names.get(str(k), str(k)) for k, value in enumerate(label) if value) or "No Finding"
                    )
                label = "" if label is None else names.get(str(label), str(label))
                for image in [images] if isinstance(images, str) else images:
                    visit = "" if isinstance(images, str) else f"{section}{number}"
                    rows.append({**entry, "image": image, "label": label, "split": section, "_visit": visit})
        table = pd.DataFrame(rows, range(1, len(rows) + 1), dtype=object)
        return table[["image", *table.columns.drop("image")]].fillna("").map(_clean)
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise InputError(f'{path} is not a datalist: it needs "training": [{{"image": ..., "label": ...}}].') from error
