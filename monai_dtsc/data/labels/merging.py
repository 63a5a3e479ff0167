"""One label for a case that has several rows: one for each finding, box or reader."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from monai_dtsc.data.labels.marks import findings_in, findings_label
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.errors import InputError

log = logging.getLogger(__name__)


def _vote(present: int, absent: int, rule: str | None) -> bool | None:
    """Whether a finding is present, or None if that is not known."""
    if not present or not absent:
        return bool(present) if present or absent else None
    if rule == "majority" and present != absent:
        return present > absent
    return {"any": True, "all": False}.get(rule or "")


def _merge_findings(opinions: Sequence[tuple[set[str], set[str]]], rule: str | None) -> tuple[str, bool]:
    """The label that readers' present and unknown findings give together, and whether they disagree."""
    verdicts, torn = {}, False
    for name in {name for opinion in opinions for names in opinion for name in names}:
        present = sum(name in found for found, _ in opinions)
        absent = sum(name not in found and name not in unknown for found, unknown in opinions)
        verdicts[name] = _vote(present, absent, rule)
        torn = torn or bool(present and absent)
    found = [name for name, verdict in verdicts.items() if verdict]
    return findings_label(found, [name for name, verdict in verdicts.items() if verdict is None]), torn


def _opinions(rows: Sequence[Any]) -> list[tuple[set[str], set[str]]]:
    """Rows that each name some of one reader's findings add up. Any other row is an opinion of its own."""
    opinions: dict[object, tuple[set[str], set[str]]] = {}
    for row in rows:
        voice = (
            (row.table, row.reader, row.no_finding) if row.adds_up else (row.table, row.reader or row.row, row.label)
        )
        present, unknown = opinions.setdefault(voice, (set(), set()))
        found, not_known = findings_in(row.label)
        present |= found
        unknown |= not_known
    return list(opinions.values())


def _merge_classes(rows: Sequence[Any], rule: str | None) -> tuple[str | None, bool]:
    votes = Counter(label for *_, label in {(row.table, row.reader or row.row, row.label) for row in rows})
    (first, most), *others = votes.most_common()
    if not others:
        return first, False
    return first if rule == "majority" and most > others[0][1] else "", True


def _disagreement(rows: Sequence[Any], image: str, multi_label: bool) -> InputError:
    first = rows[0]
    others = [row for row in rows if row.label != first.label]
    second = next((row for row in others if row.reader != first.reader or row.no_finding), others[0])
    if first.table == second.table:
        where = f"{first.table}: rows {first.row} and {second.row}"
    else:
        where = f"{first.table}, row {first.row} and {second.table}, row {second.row}"
    if multi_label:
        ways = (
            "Keep a finding that most of them give with --disagreement majority, that one gives with --disagreement "
            "any, or that each gives with --disagreement all; or leave it unknown with --disagreement unknown"
        )
    else:
        ways = (
            "Take the commonest class with --disagreement majority, or leave such cases unlabelled with "
            "--disagreement unknown"
        )
        if not any(row.reader for row in rows) and first.adds_up and first.table == second.table:
            ways += ". If each row is one of several findings, give --multi_label true"
    return InputError(f"{where} disagree about {image}. Correct one, or say how to merge them. {ways}.")


def merge_rows(rows: pd.DataFrame, images: Sequence[str], multi_label: bool, settings: ReadSettings) -> pd.Series:
    """The label of each case that has one, by its position.

    `rows` has case, label, table, row and reader. `adds_up` marks a row that may be one of a list of findings, and
    `no_finding` one that says that there are none.
    """
    rule = settings.disagreement
    rows = rows[rows["label"] != ""]
    labels = dict(zip(rows["case"], rows["label"], strict=True))
    distinct = rows.drop_duplicates(["case", "label"])["case"]
    groups: dict[int, list[Any]] = {}
    for row in rows[rows["case"].isin(distinct[distinct.duplicated()])].itertuples():
        groups.setdefault(row.case, []).append(row)
    disagreements = 0
    for case, group in groups.items():
        labels[case], torn = _merge_findings(_opinions(group), rule) if multi_label else _merge_classes(group, rule)
        if torn and (rule is None or (rule in ("any", "all") and not multi_label)):
            raise _disagreement(group, images[case], multi_label)
        disagreements += torn
    if disagreements:
        log.info(f"Rows disagree about {disagreements} cases, and were merged by the rule '{rule}'.")
    return pd.Series(labels, dtype=object)


def with_unknown(labels: pd.Series, findings: Collection[str]) -> pd.Series:
    """The labels, with `findings` marked as unknown."""

    def extended(label: str) -> str:
        present, unknown = findings_in(label)
        return label and findings_label(present, {*unknown, *findings})

    return labels.map({label: extended(label) for label in labels.unique()}) if findings else labels
