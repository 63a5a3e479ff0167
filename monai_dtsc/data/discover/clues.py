"""What in a path or a table might name a patient. `splits/likely_patients.py` decides which clues to follow.

A clue has a value for each case, and "" where it says nothing. Cases with one value may be one patient's.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd

from monai_dtsc.data.discover.patients import canonical_id, real_ids

FOLDER_LEVELS, PREFIX_WORDS = 3, 6  # how far into a path and into a name a patient is looked for
COMMON = 0.3  # a name that more than this share of the cases have is no patient's

_PATIENT = "patient|subject|participant|person|donor|subj|pat|pid|pt"
_VIEWS = "left|right|l|r|lt|rt|od|os|cc|mlo|ap|pa|frontal|lateral|lat|pre|post|baseline|followup"
_SETS = (  # of many patients
    "site|center|centre|hospital(?! ?(?:no|nr|num))|clinic|institution|scanner|device|vendor|manufacturer|machine|"
    "batch|part|chunk|shard|fold|split|set|subset|dataset|cohort|class|grade|stage|type|label|category|"
    "train|training|val|valid|validation|test|testing|unlabell?ed"
)
_STEPS = "visit|session|ses|day|week|month|year|slice|frame|view|sequence|instance|timepoint"  # of each patient
_MEASURES = (
    "age|sex|gender|race|ethnicity|weight|height|width|size|bmi|spacing|thickness|rows|columns|date|time|follow|"
    "followup|score|count|dose|diagnosis|dx|finding|icd|tnm|location|localization|position|protocol|modality|"
    "model|station|reader|rater|annotator|radiologist|pathologist|doctor|physician|country|city|zip|remark|comment|note"
)
_NUMBERED_PATIENT = re.compile(rf"(?<![a-z])(?:{_PATIENT})[-_ ]?(?:id|no)?[-_ #]?(\d+(?:[-_.]\d+(?=/))*)")
_NUMBERED_SET = re.compile(rf"(?:(?:\D* )?(?:{_SETS}|{_STEPS})s?(?: ?\d+| [a-z])?|images ?\d*|study ?\d\d?)")
_OCCASION = re.compile(rf"(?:{_VIEWS})|(?:visit|session|ses|day|week|month|year|timepoint) ?\d+")
_OTHER_COLUMN = re.compile(rf"\b(?:{_SETS}|{_STEPS}|{_MEASURES})s?(?:id)?\b")
_ID_COLUMN = re.compile(
    rf"\b(?:{_PATIENT}|case|animal|lesion|exam|study|accession|no|nr|num|number|code|key|name|hash|mrn|identifier)\b|id\b"
)
_DATE = re.compile(r"(?:19|20)\d\d ?(?:0\d|1[0-2])(?: ?[0-3]\d)?|[0-3]?\d [0-3]?\d (?:19|20)\d\d")
_VIEW = re.compile(_VIEWS)
_ENDING = re.compile(r"\.[a-z][a-z0-9]{1,4}(?:\.gz)?$")
# A hash or a DICOM UID is one word. Any other word ends after its digits, so that 123L and 123R start alike.
_WORD = re.compile(r"\d+(?:\.\d+){5,}|(?=\d*[a-f]+\d+[a-f])[0-9a-f]{8,}(?![^\W_])|[^\W\d_]+\d*|\d+")


class Clue(NamedTuple):
    source: str  # for the log, such as "the column donor"
    values: pd.Series
    id_like: bool = True  # whether its name or its form suggests an id


def _text(words: list[str]) -> str:
    return " ".join(words)


def _each_distinct(values: pd.Series, function: Callable[[str], Any]) -> pd.Series:
    known = {value: function(value) for value in values.unique()}
    return pd.Series([known[value] for value in values], values.index, dtype=object)


def _mostly(values: pd.Series, pattern: re.Pattern[str] | str) -> bool:
    """Whether nine in ten of the distinct values match."""
    matches = [bool(re.fullmatch(pattern, value)) for value in values.unique() if value]
    return sum(matches) >= 0.9 * len(matches)


def _without_common(values: pd.Series) -> pd.Series:
    return values.where(values.map(values.value_counts(normalize=True)) <= COMMON, "")


def _apart_if_restarted(values: pd.Series, names: pd.Series, sides: pd.Series) -> pd.Series:
    """Keep each side's values apart if one file name lies on two sides: then each side counts from the start."""
    files = pd.DataFrame({"name": names, "side": sides})[(values != "") & (sides != "")].drop_duplicates()
    if files["name"].duplicated().sum() < max(1, 0.1 * files["side"].value_counts().min()):
        return values
    return values.where(values == "", sides + " " + values)


def numbered_patients(cases: pd.DataFrame) -> Clue:
    """Folders and files that are called a patient, such as `patient007` or `Subject_12`."""
    paths = cases["image"].str.casefold()
    found = [_NUMBERED_PATIENT.search(path) for path in paths]
    values = pd.Series([f"patient {canonical_id(match[1])}" if match else "" for match in found], cases.index)
    if not any(match and "/" in match.string[match.end() :] for match in found):
        values = _apart_if_restarted(values, paths.str.rpartition("/")[2], cases["split"])
    return Clue("the patients' numbers in the paths", values)


def _prefixes(names: pd.Series) -> Iterator[pd.Series]:
    """The first word of each name, then the first two, and so on, and then the whole name. Views do not count."""
    codes, distinct = pd.factorize(names)
    words = [[word for word in name.split() if not _VIEW.fullmatch(word)] for name in distinct]
    longest = max(map(len, words))
    for count in (*range(1, min(longest, PREFIX_WORDS + 1)), longest):
        starts = pd.Series([_text(each[:count]) for each in words], dtype=object)
        rests = pd.Series([_text(each[count:]) for each in words], dtype=object)
        if _mostly(starts, _DATE):
            continue
        if count < longest and _mostly(starts, r"\D+") and rests.duplicated().mean() < 0.3:
            continue  # NYU_0051 and UCLA_0052 share one count, so they are sites or classes, unlike lee_1 and kim_1
        ids = _each_distinct(starts, lambda start: "" if _NUMBERED_SET.fullmatch(start) else canonical_id(start))
        yield _without_common(pd.Series(ids.to_numpy()[codes], names.index, dtype=object))


def _parts(path: str, label: str, common: set[str]) -> tuple[list[str], str, str]:
    """A path's folders that may be patients, its file's name, and its folders that name a view or a visit."""
    *folders, name = (_text(_WORD.findall(part)) for part in _ENDING.sub("", path.casefold()).split("/"))
    if label in folders:
        folders.remove(label)
    occasions = [folder for folder in folders if _OCCASION.fullmatch(folder)]
    folders = [
        folder
        for folder in folders
        if folder not in common and folder not in occasions and not _NUMBERED_SET.fullmatch(folder)
    ]
    return folders, name, _text(occasions)


def path_clues(cases: pd.DataFrame, file_names: bool) -> Iterator[Clue]:
    """Folders from the outermost inwards, and then the starts of file names from the shortest."""
    every_folder = cases["image"].str.casefold().map(lambda path: list(set(path.split("/")[:-1]))).explode()
    shares = every_folder.value_counts() / len(cases)
    common = {_text(_WORD.findall(folder)) for folder in shares.index[shares > COMMON]}
    labels = _each_distinct(cases["label"].fillna(""), lambda label: _text(_WORD.findall(label.casefold())))
    parts = [_parts(path, label, common) for path, label in zip(cases["image"], labels, strict=True)]
    table = pd.DataFrame(parts, cases.index, ["folders", "name", "occasion"], dtype=object)

    for level in range(min(FOLDER_LEVELS, table["folders"].map(len).max())):
        pairs = [[*folders, name, ""][level : level + 2] for folders, name, _ in parts if len(folders) > level]
        if all(re.match(rf"{re.escape(folder)}[^\W_]", inner) for folder, inner in dict(pairs).items()):
            continue  # p10/p10000032 and ab/ab34f9.png only keep the folders small
        for values in _prefixes(table["folders"].map(lambda folders, at=level: _text(folders[at : at + 1]))):
            yield Clue("their folders", values)

    if not file_names:
        return
    long_numbers = table["name"].str.extract(r"(?<!\d)(\d{5,}) ", expand=False).fillna("")
    starts = list(_prefixes(table["name"]))
    if not _mostly(long_numbers, _DATE):
        starts.append(_each_distinct(long_numbers, canonical_id))
    shots = pd.Series(pd.factorize(table["name"] + "/" + table["occasion"])[0], cases.index)
    for values in starts:
        varied = shots.groupby(values).transform("nunique") > 1  # a/001.png and b/001.png are only counted alike
        values = values.where(varied | ~values.duplicated(keep=False), "")
        yield Clue("their file names", _apart_if_restarted(values, shots, cases["split"]))


def column_clues(cases: pd.DataFrame) -> Iterator[Clue]:
    """The table's other columns, but for those that hold a measurement, a site or the like."""
    for column in cases.columns[cases.columns.str.startswith("column:")]:
        name = column.removeprefix("column:")
        words = _text(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
        cells = real_ids(cases[column].fillna(""))
        if _OTHER_COLUMN.search(words) or _mostly(cells, r"-?\d*[.,]\d*[1-9]\d*|\d+[-/.]\d+[-/.]\d+(?:[ T].*)?"):
            continue
        coded = _mostly(cells, r"[^\W\d]\S* ?\d{2,}\S*|\d{5,}(?:\.0)?|0\d+")
        values = _without_common(_each_distinct(cells, canonical_id))
        yield Clue(f"the column {name}", values, coded or bool(_ID_COLUMN.search(words)))
