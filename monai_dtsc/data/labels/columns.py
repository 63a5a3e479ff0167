"""What the columns of a labels table mean."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from monai_dtsc.data.discover.files import tag_named
from monai_dtsc.data.labels.cells import check_separator, holds_lists, read_lists
from monai_dtsc.data.labels.layouts import is_mrnet, read_datalist, read_mrnet, split_rsna_ids, widen
from monai_dtsc.data.labels.marks import (
    are_findings,
    classes_from_marks,
    findings_from_marks,
    holds_marks,
    mark_columns,
    means_no_finding,
)
from monai_dtsc.data.labels.sides import find_split_column, read_sides
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.tables import read_table, simple
from monai_dtsc.errors import InputError, option, some
from monai_dtsc.io.cases import ID_TAGS

log = logging.getLogger(__name__)

ROLES = ("image", "patient", "split", "reader")
# Each role's usual names, in ranks: a name of an earlier rank wins, and two of one rank are doubtful.
_NAMES = {
    "image": [
        "image",
        "images img imagepath imgpath path filepath file filename imagefile "
        "imagefilename imagename imageid imageindex isicid scan",
        "dicomid imgid imgname fname",
    ],
    "label": ["label", "labels class classname category diagnosis dx target finding findings findinglabels"],
    "patient": ["patient", "patientid subject subjectid participant participantid ptid mrn", "lesion lesionid"],
    "split": ["split"],
    "reader": [
        "reader readerid",
        "radid rater raterid annotator annotatorid radiologist radiologistid observer grader labeler labeller",
    ],
}
_SPLIT_LIKE = ("set", "subset", "partition")
_FINDING_NAMES = ("finding", "pathology", "observation", "abnormality", "condition", "disease", "classname", "label")
_MARK_NAMES = ("present", "presence", "ispresent", "value", "status", "answer", "positive", "label", "target")
_TAG_NAMES = {simple(tag): tag for tag in ID_TAGS[:-1]} | {"accession": ID_TAGS[0], "accessionno": ID_TAGS[0]}
_PATIENT_LIKE = re.compile(
    r"(pat|patient|pt|subj|subject|person|case|p|r)(id|no|nr|num|number|code|name|key|uid)|person"
)


@dataclass
class LabelTable:
    """A table and the meaning of its columns. Its rows are indexed by their numbers in the file."""

    path: Path
    cells: pd.DataFrame
    roles: dict[str, str]  # the columns that hold the image, patient, split and reader, where it has them
    key: str | None  # the column that says which cases a row is about
    by: str  # what that column is matched with: "image", "patient" or a DICOM tag
    sides: pd.Series | None
    class_names: dict[str, str] = field(default_factory=dict)  # of the numbers in a datalist
    label_columns: list[str] = field(default_factory=list)
    has_marks: bool = False  # whether each label column is a class or finding
    multi_label: bool = False

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def others(self) -> list[str]:
        """The columns that have no role, among them any with a class or finding."""
        taken = {self.key, "_visit", *(self.roles.get(role) for role in ("image", "patient", "split"))}
        if not self.has_marks:
            taken.update(self.label_columns)
        return [column for column in self.cells if column not in taken]

    def labels(self, settings: ReadSettings, multi_label: bool) -> pd.Series:
        """Each row's label as it was written. Findings are joined by "|"."""
        cells = self.cells[self.label_columns]
        if self.has_marks:
            read = (
                findings_from_marks(cells, settings, self.name) if multi_label else classes_from_marks(cells, self.name)
            )
            return pd.Series(read, cells.index, dtype=object)
        labels = read_lists(cells.iloc[:, 0], self.class_names)[0]
        if multi_label and not holds_lists(cells.iloc[:, 0]):
            return labels.str.replace(settings.label_separator, "|", regex=False)
        return labels


def column_named(columns: Collection[str], name: str) -> str | None:
    """The column with this name, or else the one that differs only in letter case, spaces or punctuation."""
    return name if name in columns else next((column for column in columns if simple(column) == simple(name)), None)


def _usual_column(columns: Collection[str], role: str, path: Path) -> str | None:
    for names in _NAMES[role]:
        found = [column for column in columns if simple(column) in names.split()]
        if len(found) > 1:
            raise InputError(
                f"{path.name}: {' and '.join(found)} could each be the {role}. "
                f"Choose one, as in {option(f'{role}_column', found[0])}."
            )
        if found:
            return found[0]
    return None


def given_column(settings: ReadSettings, role: str) -> str | None:
    """The column that a key names. It is "" where the key says that there is none, and None where it is not set."""
    name = getattr(settings, f"{role}_column")
    return "" if name is not None and name.lower() == "none" else name


def _key(cells: pd.DataFrame, roles: dict[str, str], settings: ReadSettings) -> tuple[str | None, str]:
    names = {simple(column): column for column in cells}
    if settings.match_tag and (column := roles.get("image") or column_named(cells.columns, settings.match_tag)):
        return column, tag_named(settings.match_tag)
    if "image" in roles:
        return roles["image"], _TAG_NAMES.get(simple(roles["image"]), "image")
    for tag in (ID_TAGS[1], ID_TAGS[2], ID_TAGS[0], ID_TAGS[3]):  # the most specific first
        for name in names:
            if _TAG_NAMES.get(name) == tag:
                return names[name], tag
    if "id" in names:
        return names["id"], "image"
    return roles.get("patient"), "patient"


def _read_cells(path: Path, settings: ReadSettings) -> tuple[pd.DataFrame, dict[str, str]]:
    if path.suffix.lower() == ".json":
        return read_datalist(path)
    if is_mrnet(path):
        return read_mrnet(path), {}
    headings = {word for role in ("image", "patient") for names in _NAMES[role] for word in names.split()}
    headings |= {*_TAG_NAMES, "id", "studyid", *(simple(given_column(settings, role) or "id") for role in ROLES)}
    return split_rsna_ids(read_table(path, headings)), {}


def open_table(path: Path, settings: ReadSettings) -> LabelTable:
    """Read a table, and find the columns that say which case, patient, side and reader a row is about."""
    cells, class_names = _read_cells(path, settings)
    if cells.empty:
        raise InputError(f"{path.name} has a header and no rows. It needs a row for each labelled image.")
    labels = {column_named(cells.columns, name) for name in settings.label_column}
    roles: dict[str, str] = {}
    for role in ROLES:
        name = given_column(settings, role)
        if name == "":
            continue
        free = [column for column in cells if column not in labels and column not in roles.values()]
        if column := (name and column_named(cells.columns, name)) or _usual_column(free, role, path):
            roles[role] = column
    key, by = _key(cells, roles, settings)
    rest = [column for column in cells if column not in (key, *roles.values(), *labels, "_visit")]
    if "split" not in roles and given_column(settings, "split") != "":
        by_name = next((column for column in rest if simple(column) in _SPLIT_LIKE), None)
        like_label = [column for column in rest if simple(column) in " ".join(_NAMES["label"]).split()]
        label = like_label if len(like_label) == 1 and not labels else []  # its classes may be control and test
        if column := find_split_column(cells[rest].drop(columns=label), path.name) or by_name:
            log.info(f"{path.name}: the column {column} gives the split.")
            roles["split"] = column
    doubtful = [column for column in rest if _PATIENT_LIKE.fullmatch(simple(column))]
    if doubtful and "patient" not in roles and settings.patient_column is None:
        raise InputError(
            f"{path.name}: does {doubtful[0]} name the patient? If so, give {option('patient_column', doubtful[0])}. "
            "If not, give --patient_column none."
        )
    table = LabelTable(path, cells, roles, key, by, None, class_names)
    if is_mrnet(path):
        table.label_columns, table.has_marks, table.multi_label = table.others, True, True
    _widen_if_long(table, settings)
    if "split" in roles:
        table.sides = read_sides(table.cells[roles["split"]], path.name)
    return table


def _widen_if_long(table: LabelTable, settings: ReadSettings) -> None:
    """A table such as `image,finding,present` has a row for each finding, whether it is present or not."""
    names = {simple(column): column for column in table.others}
    marks = [names[name] for name in _MARK_NAMES if name in names and holds_marks(table.cells[names[name]])]
    findings = [names[name] for name in _FINDING_NAMES if name in names and not holds_marks(table.cells[names[name]])]
    keys = [column for column in (table.key, table.roles.get("reader")) if column]
    if settings.label_column or not (marks and findings and table.key):
        return
    pairs = table.cells.drop_duplicates([*keys, findings[0]])
    if pairs.duplicated(keys).any():
        before = table.cells
        table.cells = widen(before, keys, findings[0], marks[0], table.path)
        table.label_columns = sorted(set(before[findings[0]]) - {""})
        table.has_marks = table.multi_label = True


def find_labels(table: LabelTable, settings: ReadSettings, known: Sequence[str], guess: bool = True) -> None:
    """Set the table's `label_columns`, which stay empty if it has none, and say how they are to be read.

    `known` holds the names of findings or classes to look for. Other columns of marks count only with `guess`.
    """
    if table.label_columns:
        return
    cells, free = table.cells, [column for column in table.others if column != table.roles.get("reader")]
    sought = {name.casefold() for name in (*known, *(settings.classes if known else ()))}
    familiar = [column for column in free if column.casefold() in sought]
    if settings.label_column:
        columns = [column for name in settings.label_column if (column := column_named(cells.columns, name))]
        table.has_marks = len(settings.label_column) > 1
    elif not (familiar and settings.multi_label) and (column := _usual_column(free, "label", table.path)):
        columns = [column]
    else:
        marked = {*mark_columns(cells[free]), *familiar} if guess or familiar else set()
        columns = [column for column in free if column in marked]
        columns = columns if len(columns) > 1 or settings.multi_label else []
        table.has_marks = True
        if columns:
            log.info(f"{table.name}: labels are read from the columns {some(columns, 30)}.")
    if not columns:
        return
    first = cells[columns[0]]
    if settings.multi_label and not table.has_marks and not sought & {cell.casefold() for cell in first.unique()}:
        table.has_marks = holds_marks(first, 0.8) and first.nunique() <= 10 and not _are_class_numbers(first)
    table.label_columns = columns
    if table.has_marks:
        table.multi_label = are_findings(cells[columns], settings, table.name)
        if table.multi_label:
            table.label_columns += [name for name in free if name not in columns and means_no_finding(name, settings)]
        return
    labels, table.multi_label = read_lists(first, table.class_names)
    if not holds_lists(first):
        table.multi_label = any(settings.label_separator in label for label in labels.unique())
        if not table.multi_label and settings.multi_label is not False:
            check_separator(labels, settings, known)


def _are_class_numbers(cells: pd.Series) -> bool:
    """Whether a column that is mostly 1 and 0 has other numbers too, as in `2` or `0|1`."""
    return any(re.search(r"[2-9|]", cell) for cell in cells.unique())


def no_key(table: LabelTable) -> InputError:
    """The error for a table in which no column says which images a row is about."""
    distinct = table.cells.nunique()
    example = f", or name the column, as in {option('image_column', distinct.idxmax())}" if len(distinct) else ""
    return InputError(
        f"{table.name}: no column names the images (the header reads: {some(table.cells.columns, 8)}). "
        f"Add a header row such as image,label{example}."
    )
