"""One spelling for each class, however it was typed, and no class for a mark that means "no label"."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from monai_dtsc.data.labels.marks import findings_label
from monai_dtsc.data.missing_values import is_missing, may_be_missing
from monai_dtsc.data.tables import simple
from monai_dtsc.errors import InputError, option, some
from monai_dtsc.tasks import NO_FINDING, UNKNOWN

log = logging.getLogger(__name__)


def _pieces(label: str, multi_label: bool) -> list[tuple[bool, str]]:
    """Each name in a label, and whether it is written as unknown."""
    if not multi_label:
        return [(False, label)] if label else []
    names = filter(None, (name.strip() for name in label.split("|")))
    return [(True, name[1:].strip()) if name[0] == UNKNOWN and name.strip(UNKNOWN) else (False, name) for name in names]


class Spelling:
    """What each name in `labels` becomes. `renamed` is the key `classes`, and `known` a trained model's classes.

    The spelling in `known` wins, and then the commonest.
    """

    def __init__(
        self, labels: pd.Series, multi_label: bool, renamed: Mapping[str, str | None], known: Sequence[str] = ()
    ) -> None:
        self.multi_label, self.renamed, self.known = multi_label, renamed, known
        self.counts: Counter[str] = Counter()
        for label, count in labels.value_counts().sort_index().items():
            self.counts.update({name: count for _, name in _pieces(label, multi_label)})
        written = {name.casefold(): name for name, _ in reversed(self.counts.most_common())}
        signs = any(name.strip("+") == "" for name in (*written, *known))  # beside +, a minus sign is a grade
        # By name in lower case: its spelling, "" if it is no label, or None if its class is dropped.
        self.names: dict[str, str | None] = {}
        for folded, name in written.items():
            if is_missing(name) and not (signs and name.strip("-–−") == ""):
                name = ""
            self.names[folded] = NO_FINDING if multi_label and simple(name) in ("nofinding", "nofindings") else name
        self.names |= {name.casefold(): name for name in known}
        self.settled = {name.casefold() for name in (*known, *renamed)}
        spelled = dict(self.names) | ({NO_FINDING.casefold(): NO_FINDING} if multi_label else {})
        for old, new in renamed.items():
            if new and new.casefold() in ("unlabeled", "unlabelled"):
                self.names[old.casefold()] = ""
            elif new and (new.casefold() not in self.settled or new.casefold() in map(str.casefold, known)):
                self.names[old.casefold()] = spelled.get(new.casefold()) or new
            else:
                self.names[old.casefold()] = new or None
        if marks := [name for name in self.counts if self.names[name.casefold()] == ""]:
            log.info(f"Read as no label: {some(marks, 8)}.")

    def name(self, written: str) -> str | None:
        return self.names.get(written.casefold(), written)

    def refuse_doubtful(self, origin: str) -> None:
        """A name such as `NA` is a class only where the task needs it as its second one. Elsewhere, ask."""
        classes = {self.name(name) for name in self.counts} - {None, ""}
        doubtful = {
            spelling: self.counts[name]
            for name in self.counts
            if may_be_missing(name) and name.casefold() not in self.settled and (spelling := self.name(name))
        }
        if not doubtful or (len(classes) <= 2 and not self.multi_label):
            return

        def remedy(meaning: str | None) -> str:
            return option("classes", {**self.renamed, **{name: meaning or name for name in doubtful}})

        healthy = f" If it means that there is no finding, give {remedy(NO_FINDING)}." if self.multi_label else ""
        raise InputError(
            f"{origin}: the label {some(map(repr, doubtful))} may mean that a case has no label. If so, give "
            f"{remedy('unlabeled')}.{healthy} If it is a class, give {remedy(None)}."
        )

    def rewrite(self, label: str) -> str | None:
        """A label as it is spelled. A dropped class gives None, while a dropped finding just goes."""
        pieces = [(unknown, self.name(name)) for unknown, name in _pieces(label, self.multi_label)]
        if all(name == "" for _, name in pieces):
            return ""
        if not self.multi_label:
            return pieces[0][1]
        named = [(unknown, name) for unknown, name in pieces if name and name != NO_FINDING]
        return findings_label(
            {name for unknown, name in named if not unknown}, {name for unknown, name in named if unknown}
        )

    def __call__(self, labels: pd.Series) -> pd.Series:
        spelled = {label: self.rewrite(label) for label in labels.unique()}
        return pd.Series([spelled[label] for label in labels], labels.index, dtype=object)
