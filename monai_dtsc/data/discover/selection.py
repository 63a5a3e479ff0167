"""The keys `include` and `exclude`: which cases take part."""

import filecmp
import fnmatch
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from pydicom.datadict import keyword_dict

from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.data.tables import simple
from monai_dtsc.errors import InputError, unknown

log = logging.getLogger(__name__)
_KEYWORDS = {keyword.lower(): keyword for keyword in keyword_dict if keyword}
_TAGS_OF_KIND = ("ViewPosition", "Modality", "ImageType", "PresentationIntentType", "SeriesDescription", "SOPClassUID")
MOST_RULES = 8  # in a remedy


class Rule:
    """`Name=pattern` for a DICOM tag or a table's column, or a pattern for a case's path or any one name in it."""

    def __init__(self, text: str) -> None:
        name, equals, pattern = text.partition("=")
        self.text = text
        self.field = simple(name) if equals and not set(name) & set("*?") else ""
        self.tag = _KEYWORDS.get(self.field)
        self.written = pattern.strip() if self.field else text.strip().removeprefix("./").rstrip("/")
        self.pattern = self.written.lower()

    def fits(self, text: str, exactly: bool = False) -> bool:
        """Whether a path, or the value of this rule's field, matches. Letter case matters only with `exactly`."""
        text, pattern = (text, self.written) if exactly else (text.lower(), self.pattern)
        if text == pattern or (not self.field and text.startswith(pattern + "/")):
            return True
        parts = [text, *text.split("\\" if self.field else "/")]
        return any(fnmatch.fnmatchcase(part, pattern) for part in parts)

    def matches(self, path: str, tags: Mapping[str, str]) -> bool:
        return self.fits(tags.get(self.tag or "", "") if self.field else path)


def _twins(paths: Iterable[str]) -> dict[str, list[str]]:
    """Each path that differs from others only in letter case, with all of them."""
    alike = defaultdict(list)
    for path in paths:
        alike[path.lower()].append(path)
    return {path: group for group in alike.values() if len(group) > 1 for path in group}


class Selection:
    """A case takes part if it matches no rule of `exclude`, and one rule of `include` for each field named there.

    Paths and tags are checked for each file. Columns are checked once the tables are joined to the cases.
    """

    def __init__(self, settings: ReadSettings, paths: Iterable[str] = ()) -> None:
        self.exclude = [Rule(text) for text in settings.exclude]
        self.include: dict[str, list[Rule]] = defaultdict(list)
        for rule in map(Rule, settings.include):
            self.include[rule.field].append(rule)
        self.rules = [*self.exclude, *(rule for rules in self.include.values() for rule in rules)]
        self.twins = _twins(paths) if self.rules else {}

    def _allows(self, field: str, values: Sequence[str]) -> bool:
        """`field` is "" for a path. Among paths that differ only in letter case, a rule picks the one it spells."""

        def fits(rule: Rule, value: str) -> bool:
            twins = () if field else self.twins.get(value, ())
            return rule.fits(value, exactly=any(rule.fits(twin, exactly=True) for twin in twins))

        if any(fits(rule, value) for rule in self.exclude if rule.field == field for value in values):
            return False
        return field not in self.include or any(fits(rule, value) for rule in self.include[field] for value in values)

    def keeps_file(self, path: str, tags: Mapping[str, str]) -> bool:
        """A file that lacks a tag stays for now, as a table may have a column of that name."""
        tagged = {rule.field: tags[rule.tag] for rule in self.rules if rule.tag and tags.get(rule.tag)}
        return not self.rules or all(self._allows(field, [value]) for field, value in {"": path, **tagged}.items())

    def keeps_cases(self, cases: pd.DataFrame, columns: Sequence[pd.Series]) -> np.ndarray:
        """Whether each case passes the rules that name a field. `columns` are indexed by the positions of cases."""
        kept = cases["kept"].to_numpy(bool).copy()
        for field, rule in {rule.field: rule for rule in self.rules if rule.field}.items():
            named = [cells for cells in columns if simple(str(cells.name)) == field]
            if not named and not rule.tag:
                names = [*(str(cells.name) for cells in columns), *_KEYWORDS.values()]
                error = unknown("DICOM tag or column", rule.text.partition("=")[0], names)
                raise InputError(f"{error} For a path with = in it, put * before the pattern.")
            listed = defaultdict(list)
            for cells in named:
                for case, cell in cells.items():
                    listed[case].append(cell)
            for case, tags in enumerate(cases["tags"]):
                if kept[case] and not tags.get(rule.tag):
                    kept[case] = self._allows(field, listed.get(case) or [""])
        return kept

    def keeps_rows(self, cells: pd.DataFrame, path_column: str | None) -> np.ndarray:
        """Whether each row of a table passes, so that a row which is left out needs no image."""
        kept = np.ones(len(cells), bool)
        fields = {rule.field for rule in self.rules if rule.field}
        for column in cells:
            if simple(column) in fields:
                kept &= np.array([self._allows(simple(column), [cell]) for cell in cells[column]], bool)
        for rule in self.exclude:
            if path_column and not rule.field:
                kept &= np.array([not rule.fits(key.replace("\\", "/")) for key in cells[path_column]], bool)
        return kept


def rules_against(cases: pd.DataFrame, unwanted: pd.Series, column: str | None) -> list[str]:
    """A few rules for `exclude` that leave out the cases in `unwanted` and no others, or none if there are no such.

    `unwanted` holds the kind of each such case. `column` is a column of `cases` that may tell kinds apart.
    """
    cells = cases[column] if column else [""] * len(cases)
    fitting = {}  # by case: rules that match it, the clearest first
    for case, paths, tags, cell in zip(cases.index, cases["paths"], cases["tags"], cells, strict=True):
        rules = [f"{column.removeprefix('column:')}={cell}"] if column and cell else []
        rules += [f"{tag}={part}" for tag in _TAGS_OF_KIND for part in tags.get(tag, "").split("\\") if part]
        rules += [f"*{word}*" for word in reversed(re.findall(r"[^\W\d_][^\W_]*", paths[0].lower()))]
        rules += [f"*{word}*" for word in re.findall(r"(?=([_. -][^\W\d_][^\W_]*[_. -]))", paths[0].lower())]
        fitting[case] = dict.fromkeys(rules)
    wanted = cases.index.difference(unwanted.index)
    barred = {rule.lower() for case in wanted for rule in fitting[case]}
    wanted_paths = "\n".join(paths[0].lower() for paths in cases["paths"][wanted])
    named = {f"*{kind.lower()}*" for kind in unwanted.unique()}
    chosen: list[str] = []
    left = list(unwanted.index)
    while left and len(chosen) < MOST_RULES:
        counts = Counter(rule for case in left for rule in fitting[case] if rule.lower() not in barred)
        ranked = sorted(counts, key=lambda rule: (-counts[rule], rule not in named))[:100]
        best = next((rule for rule in ranked if rule[0] != "*" or rule.strip("*") not in wanted_paths), None)
        if best is None:
            break
        chosen.append(best)
        left = [case for case in left if best not in fitting[case]]
    return [] if left else chosen


def without_twins(cases: pd.DataFrame) -> pd.DataFrame:
    """One of each set of cases with equal files, whose paths differ only in letter case. A kept one is preferred."""
    twins = _twins(cases["image"])
    alike = cases[cases["image"].isin(list(twins))].sort_values("kept", ascending=False, kind="stable")
    firsts: dict[str, Sequence[str]] = {}
    copies = []
    for case, image, sources in zip(alike.index, alike["image"], alike["sources"], strict=True):
        files = sources[0].files
        first = firsts.setdefault(image.lower(), files)
        pairs = zip(first, files, strict=False)
        if first is not files and len(first) == len(files) and all(filecmp.cmp(*pair, shallow=False) for pair in pairs):
            copies.append(case)
    if copies:
        log.info(f"Passed over {len(copies)} copies in another letter case, such as {cases['image'][copies[0]]}.")
    return cases.drop(copies).reset_index(drop=True)
