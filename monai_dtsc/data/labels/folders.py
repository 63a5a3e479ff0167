"""Labels and sides that come from the names of folders and files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from monai_dtsc.data.discover.patients import patient_in_name
from monai_dtsc.data.labels.sides import besides_side, is_unlabeled, side_in, side_named
from monai_dtsc.data.settings import ReadSettings
from monai_dtsc.errors import InputError, option, some


def _paired(names: Iterable[str]) -> dict[str, str]:
    """Folders that are sides because another differs only in its side, as `seg_train` and `seg_test` do.

    Each comes with the class that its name gives: `normal` for `train_normal`, if there is also a `train_sick`.
    """
    alike = defaultdict(list)
    for name in names:
        if side_named(name) is None and side_in(name):
            alike[besides_side(name)].append(name)
    pairs = {rest: group for rest, group in alike.items() if len(set(map(side_in, group))) > 1}
    return {name: rest if len(pairs) > 1 else "" for rest, group in pairs.items() for name in group}


def from_folders(cases: pd.DataFrame) -> pd.DataFrame:
    """The `split` and `label` that each case's folders suggest.

    `paired` marks the cases whose side is known only from a pair of folders.
    """
    chains = [paths[0].split("/")[:-1] for paths in cases["paths"]]
    names = {name for folders in chains for name in folders}
    paired = _paired(names)
    side_of = {name: side_in(name) if name in paired else side_named(name) for name in names}
    sides, below, by_pair = [], [], []
    for folders in chains:
        marked = [place for place, name in enumerate(folders) if side_of[name] is not None]
        sided = [folders[place] for place in marked if side_of[folders[place]]]
        sides.append(side_of[sided[-1]] if sided else "")
        by_pair.append(bool(sided) and sided[-1] in paired)
        if not marked:
            below.append(folders)
        elif is_unlabeled(folders[marked[-1]]):
            below.append([])
        else:
            below.append(folders[marked[-1] + 1 :] or list(filter(None, [paired.get(folders[marked[-1]])])))
    wrapper = os.path.commonprefix([folders[:-1] for folders in below if folders])
    below = [folders[len(wrapper) :] for folders in below]
    labels = [folders[0] if folders and not patient_in_name(folders[0], None) else "" for folders in below]
    return cases.assign(split=sides, label=labels, paired=by_pair)


def refuse_sides_as_classes(labels: pd.Series, settings: ReadSettings) -> None:
    """A folder such as `xrays_for_training` is more likely a side than a class."""
    settled = {name.casefold() for name in settings.classes}
    doubtful = [name for name in sorted(labels.unique()) if side_in(name) and name.casefold() not in settled]
    if doubtful:
        keep = option("classes", settings.classes | {name: name for name in doubtful})
        raise InputError(
            f"The folder {some(doubtful)} may be a side of the split. If so, rename it to train, val or test. "
            f"If it is a class, give {keep}."
        )


def from_names(cases: pd.DataFrame, pattern: str) -> list[str]:
    """The class in each labelled case's path, or else the one that it has."""
    found = [re.search(pattern, paths[0]) for paths in cases["paths"]]
    return [
        match[match.lastindex or 0].lower() if match and label else label
        for match, label in zip(found, cases["label"], strict=True)
    ]
