"""Which tables hold the labels, and which of their rows have no image."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from monai_dtsc.data.discover.selection import Selection
from monai_dtsc.data.labels.columns import ROLES, LabelTable, column_named, find_labels, given_column, open_table
from monai_dtsc.data.labels.joining import Joined, describe_unmatched
from monai_dtsc.data.labels.layouts import PUBLISHED
from monai_dtsc.data.labels.sides import side_in
from monai_dtsc.data.missing_values import is_blank
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.tables import TABLE_ENDINGS, simple
from monai_dtsc.errors import InputError, option, some, unknown

log = logging.getLogger(__name__)


def _classes_in(path: Path, settings: ReadSettings) -> set[str]:
    """The labels that a table would give, in lower case. A table that cannot be read gives none."""
    try:
        table = open_table(path, settings)
        find_labels(table, settings, ())
        labels = table.labels(settings, table.multi_label).unique() if table.label_columns and table.key else ()
    except InputError:
        return set()
    return {label.casefold() for label in labels if not is_blank(label)}


def choose_tables(root: Path, paths: list[str], folders: pd.Series, settings: ReadSettings) -> list[Path]:
    """The tables that lie in the folder, if they are what holds the labels. `folders` is each case's class folder."""
    tables = [path for path in paths if "/" not in path and path.lower().endswith(TABLE_ENDINGS)]
    tables = [
        name for name in tables if not name.lower().endswith(".json") or b'"training"' in (root / name).read_bytes()
    ]
    chosen = [name for name in tables if name.lower() in [f"labels{ending}" for ending in TABLE_ENDINGS]]
    chosen = chosen or [name for name in tables if PUBLISHED.fullmatch(name)]
    sides = {side_in(name): name for name in tables}
    by_side = [sides[side] for side in ("train", "val", "test", "") if side in sides]
    if len(by_side) < len(tables):
        by_side = []
    names = {name.casefold() for name in folders.unique()} - {""}
    if not chosen and 1 < len(names) <= max(2, len(folders) / 2):
        for name in tables:
            if others := _classes_in(root / name, settings) - names:
                labels = option("labels", ",".join(str(root / each) for each in by_side or [name]))
                raise InputError(
                    f"The folders give the classes {some(sorted(names))}, and {name} gives {some(sorted(others))}. "
                    f"Use the table with {labels}. To use the folders, move it out of {root}."
                )
        if tables:
            log.info(f"Not read: {some(tables)}. To take labels or patients from a table, pass it as --labels.")
        return []
    if not chosen and by_side:
        return [root / name for name in by_side]
    chosen = chosen or tables
    if len(chosen) > 1:
        likely = next((name for name in chosen if _classes_in(root / name, settings)), chosen[0])
        raise InputError(
            f"{root} holds several tables ({some(chosen, 6)}). Name those to read, with commas between them, "
            f"as in {option('labels', root / likely)}."
        )
    if unread := [name for name in tables if name not in chosen]:
        log.info(f"Labels come from {chosen[0]}. Other tables in the folder: {some(unread, 6)}.")
    return [root / name for name in chosen]


def read_tables(files: list[Path], settings: ReadSettings, known: Sequence[str] = ()) -> list[LabelTable]:
    """The tables, with their labels found. A key that names a column applies to each table that has it."""
    beside = [file.with_name(file.name.replace("_GroundTruth", "_Metadata")) for file in files]  # ISIC's lesion ids
    tables = [open_table(file, settings) for file in dict.fromkeys([*files, *filter(Path.exists, beside)])]
    columns = [column for table in tables for column in table.cells]
    for name in (*settings.label_column, *(given_column(settings, role) for role in ROLES)) if tables else ():
        if name and column_named(columns, name) is None:
            raise unknown(f"column of {some(table.name for table in tables)}:", name, set(columns))
    first = None
    for table in tables:
        if first is None:
            find_labels(table, settings, known, guess=not known)
            first = table if table.label_columns else None
        else:
            later = settings.model_copy(update={"multi_label": True}) if first.multi_label else settings
            find_labels(table, later, [*known, *(first.label_columns if first.has_marks else ())], guess=False)
    if tables and known and first is None:
        log.info(f"{tables[0].name} has no label column, and none named like {some(known)}, so nothing is scored.")
    sides = [side_in(table.name) for table in tables]
    for table, side in zip(tables, sides, strict=True):
        by_name = side in ("val", "test") and len(set(sides)) > 1 and given_column(settings, "split") != ""
        if by_name and table.sides is None:
            table.sides = pd.Series(side, table.cells.index, dtype=object)
    return tables


def keep_label_tables(joined: list[Joined]) -> list[Joined]:
    """The first table with labels, and those that continue it: they have its label columns, or other cases."""
    chosen: list[Joined] = []
    for each in joined:
        table = each.table
        if not table.label_columns:
            continue
        first = chosen[0].table if chosen else table
        same = set(map(simple, table.label_columns)) & set(map(simple, first.label_columns))
        if same or (table.has_marks and first.has_marks) or not each.case_of.isin(chosen[0].case_of).any():
            chosen.append(each)
        else:
            log.info(f"Labels come from {first.name}, and not from {some(table.label_columns)} in {table.name}.")
            table.label_columns = []
    return chosen


def missing_rows(joined: list[Joined], cases: pd.DataFrame, selection: Selection) -> list[tuple[str, str]]:
    """The rows with labels that match no case, and why. The other tables may list more cases than are there."""
    main = [each for each in joined if each.table.label_columns] or joined[:1]
    listed = pd.Series(cases.index.isin(pd.concat([each.case_of for each in main])))
    missing = []
    for each in joined:
        table, rows = each.table, each.unmatched
        rows = rows[selection.keeps_rows(table.cells.loc[rows], table.key if table.by == "image" else None)]
        if table.key:
            says = [column for column in (*table.label_columns, *table.roles.values()) if column != table.key]
            rows = rows[(table.cells.loc[rows, [table.key, *says]] != "").any(axis=1)]
        if any(each is other for other in main):
            missing += describe_unmatched(each, rows, cases, listed)
        elif each.case_of.empty and len(rows):
            raise nothing_matches(describe_unmatched(each, rows[:1], cases, listed & False)[0], table.name)
        else:
            if len(rows):
                log.info(f"{table.name}: {len(rows)} rows match no image, such as row {rows[0]}.")
            if alone := each.case_of[~listed.to_numpy()[each.case_of]].nunique():
                log.warning(f"{table.name} gives no labels, so the {alone} cases that only it lists are unlabelled.")
    return missing


def nothing_matches(example: tuple[str, str], name: str) -> InputError:
    return InputError(
        f"No row of {name} matches an image: {' '.join(example)}. Write the names as the files have them, name another "
        "column in image_column, or add the table that links them to the files to labels."
    )
