"""One spelling for each class, however it was typed."""

from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from monai_dtsc.tasks import NO_FINDING, UNKNOWN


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
