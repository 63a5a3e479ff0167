"""Labels as text, and as numbers.

A case's label is one class, or in multi-label data its findings joined by "|". "" is no label.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

NO_FINDING = "No Finding"
UNKNOWN = "?"  # before a finding that was not looked for


def names_in(label: str, multi_label: bool) -> list[str]:
    """The classes that a label says are present."""
    names = label.split("|") if multi_label else [label]
    return [name for name in names if name and not (multi_label and (name == NO_FINDING or name[0] == UNKNOWN))]


def classes_in(labels: pd.Series, multi_label: bool) -> list[str]:
    return sorted({name for label in labels.unique() for name in names_in(label, multi_label)})


def tidy(
    labels: pd.Series, separator: str | None, renamed: Mapping[str, str | None], known: Sequence[str] = ()
) -> pd.Series:
    """One spelling for each class, then `renamed`. A dropped class gives None; a dropped finding just goes.

    `separator` is None unless the data is multi-label. Spellings in `known` win, then the commonest.
    """

    def pieces(label: str) -> list[tuple[str, str]]:
        names = [name.strip() for name in label.split(separator)] if separator else [label]
        return [(UNKNOWN, name[1:]) if separator and name[0] == UNKNOWN else ("", name) for name in names if name]

    counts: Counter[str] = Counter()
    for label, count in labels.value_counts().sort_index().items():
        counts.update({name: count for _, name in pieces(label)})
    spellings: dict[str, str | None] = {name.casefold(): name for name, _ in reversed(counts.most_common())}
    spellings |= {name.casefold(): name for name in (*known, *([NO_FINDING] if separator else []))}
    spellings |= {old.casefold(): new or None for old, new in renamed.items()}
    spellings |= {old: "" for old, new in spellings.items() if (new or "").casefold() in ("unlabeled", "unlabelled")}

    def rewrite(label: str) -> str | None:
        if not label or not separator or spellings.get(label.casefold()) == "":
            return label and spellings[label.casefold()]
        named = [
            (mark, new)
            for mark, name in pieces(label)
            if (new := spellings[name.casefold()]) not in (None, "", NO_FINDING)
        ]
        present = sorted({name for mark, name in named if not mark and name})
        return "|".join(
            (present or [NO_FINDING]) + sorted({f"{mark}{name}" for mark, name in named if name not in present})
        )

    return labels.map({label: rewrite(label) for label in labels.unique()}).astype(object)


def encode(labels: pd.Series, classes: Sequence[str], multi_label: bool) -> np.ndarray:
    """(cases, classes): 1 present, 0 absent, -1 not known. A class that is not in `classes` is no label."""
    codes, texts = pd.factorize(labels)
    rows = np.full((len(texts), len(classes)), -1, np.int8)
    for row, label in zip(rows, texts, strict=True):
        if multi_label and label:
            names = label.split("|")
            row[:] = [-1 if UNKNOWN + name in names else name in names for name in classes]
        elif label in classes:
            row[:] = [name == label for name in classes]
    return rows[codes]
