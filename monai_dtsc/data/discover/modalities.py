"""Telling kinds of image apart: modalities, views, sequences and masks."""

import logging
import re
from collections.abc import Sequence

import pandas as pd

from monai_dtsc.data.discover.selection import Rule, rules_against
from monai_dtsc.data.missing_values import is_blank
from monai_dtsc.data.tables import simple
from monai_dtsc.errors import InputError, option, some
from monai_dtsc.io.cases import Tags

log = logging.getLogger(__name__)

_MASK = re.compile(r"[/_.\- ](masks?|seg|segmentations?|superpixels|labelstr|labelsts)(?=[/_.\- ])")
_SEQUENCE = re.compile(r"[/_.\- ](t1|t1ce|t1c|t1gd|t2|t2star|flair|dwi|adc|bold|pd|swi)w?(?=[/_.\- ])")
_VIEW = re.compile(r"[/_.\- ](frontal|pa|ap|lateral|lat)(?=[/_.\- ])")
_SAME = {"CR": "X-ray", "DX": "X-ray", "PA": "frontal", "AP": "frontal", "LL": "lateral", "RL": "lateral"}
_SAME |= {"LAT": "lateral", "LATERAL": "lateral", "L": "lateral", "FRONTAL": "frontal"}
_SAME |= {"POSTEROANTERIOR": "frontal", "ANTEROPOSTERIOR": "frontal", "AP_HORIZONTAL": "frontal"}
_VIEW_COLUMNS = ("view", "viewposition", "projection", "frontallateral")


def _traits(path: str, tags: Tags, label: str, view: str) -> dict[str, str]:
    name = "/" + "/".join(part for part in path.lower().split("/") if part != label.lower())
    volume = tags.get("Modality") == "MR" or name.endswith(
        (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".hdr")
    )
    described = f"{name}/{tags.get('SeriesDescription', '').lower()}/"
    sequences, views = (_SEQUENCE.findall(described), [""]) if volume else ([], ["", *_VIEW.findall(described)])
    return {
        "content": "mask" if _MASK.search(name) else tags.get("content", "image"),
        "modality": tags.get("Modality", ""),
        "view": (tags.get("ViewPosition") or view or views[-1]).upper(),
        "sequence": sequences[-1] if sequences and sequences[-1] != label.lower() else "",
    }


def check_kinds(cases: pd.DataFrame, allow_mixed: bool, exclude: Sequence[str] = ()) -> None:
    """Log the kinds, and refuse those that do not belong in one model. The remedy adds rules to `exclude`."""
    column = next((name for name in cases if name.startswith("column:") and simple(name[7:]) in _VIEW_COLUMNS), None)
    views = ["" if is_blank(view) else view for view in cases[column]] if column else [""] * len(cases)
    rows = zip(cases["paths"], cases["tags"], cases["label"], views, strict=True)
    traits = pd.DataFrame(
        [_traits(paths[0], tags, label, view) for paths, tags, label, view in rows], cases.index, dtype=object
    )
    studies = pd.Series([tags.get("StudyInstanceUID", "") for tags in cases["tags"]], cases.index)
    described = [tags.get("SeriesDescription", "") if tags.get("Modality") == "MR" else "" for tags in cases["tags"]]
    series = pd.Series(described, cases.index)
    if series[series != ""].groupby(studies).nunique().gt(1).any():  # across studies, names differ by site
        traits["sequence"] = series
    for trait in traits:
        values = traits[trait][traits[trait] != ""]
        counts = some((f"{value} {count}" for value, count in values.value_counts().items()), 8)
        if len(values) and (trait != "content" or values.nunique() > 1):
            log.info(f"By {trait}: {counts}.")
        families = values.map(lambda value: _SAME.get(value, value))
        if families.nunique() > 1 and not allow_mixed:
            main = "image" if "image" in set(families) else families.value_counts().index[0]
            unwanted = families[families != main]
            rules = rules_against(cases, values[unwanted.index], column)
            keep = option("exclude", [*exclude, *rules]) if rules else "include or exclude"
            channels = ", make channels of them with sequences" if trait == "sequence" else ""
            raise InputError(
                f"The cases differ in {trait} ({counts}), such as {cases['image'][unwanted.index[0]]}. Keep one kind "
                f"with {keep}{channels}, or pool them with --allow_mixed true."
            )


def stack_sequences(cases: pd.DataFrame, sequences: list[str]) -> pd.DataFrame:
    """One case a visit, with a source for each sequence. A visit that lacks one, or has it twice, gets a `problem`."""
    if sequences:
        rules, visits, places = [Rule(text) for text in sequences], [], []
        for paths, tags in zip(cases["paths"], cases["tags"], strict=True):
            place = next((place for place, rule in enumerate(rules) if rule.matches(paths[0], tags)), -1)
            visit = paths[0].lower()
            for literal in filter(None, rules[place].pattern.split("*")):
                visit = visit.replace(literal, "")
            visits.append(tags.get("StudyInstanceUID") or visit)
            places.append(place)
        cases = cases.assign(visit=visits, sequence=places)
        log.info(f"Files in none of the sequences, left out: {(cases['sequence'] < 0).sum()}.")
        cases = cases[cases["sequence"] >= 0]
    elif "visit" not in cases or not cases["visit"].any():
        return cases
    rows = []
    for _, visit in cases.groupby(cases["visit"].where(cases["visit"] != "", cases["image"]), sort=False):
        visit = visit.sort_values("sequence")
        row = visit.iloc[0].copy()
        row["sources"], row["label"] = sum(visit["sources"], ()), max(visit["label"])
        if sequences and list(visit["sequence"]) != list(range(len(sequences))):
            row["problem"] = f"its visit does not have each of {', '.join(sequences)} once"
        elif len(set(visit["label"]) - {""}) > 1:
            row["problem"] = "the sequences of its visit have different labels"
        rows.append(row)
    return pd.DataFrame(rows, columns=cases.columns, dtype=object)
