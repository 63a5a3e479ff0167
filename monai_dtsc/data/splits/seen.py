"""The cases that a model's weights have seen, so that it is never scored on them."""

from dataclasses import dataclass, field
from functools import cache
from typing import Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.data.cache import digest, read_cached
from monai_dtsc.data.discover.clues import numbered_patients
from monai_dtsc.data.discover.patients import ID_COLUMNS, canonical_id
from monai_dtsc.data.near_copies import SIDE

SKETCH, BLOCK = 256, 2048
COPY = 0.9  # a picture that was resized or compressed again correlates with its original above this


def checksum(content: str, label: str = "") -> str:
    """Of a case's pixels and its label."""
    return digest(content, label)[:12]


@cache
def _projection() -> Tensor:
    return torch.from_numpy(np.random.RandomState(0).standard_normal((SIDE**2, SKETCH))).float()  # stable in numpy


def sketches_of(thumbnails: np.ndarray) -> Tensor:
    """Short vectors of unit length that correlate as the thumbnails do."""
    return F.normalize(torch.from_numpy(thumbnails).float() @ _projection()).half()


def cached_sketches(cases: pd.DataFrame) -> Tensor:
    blocks = (cases.iloc[start : start + BLOCK] for start in range(0, len(cases), BLOCK))
    thumbnails = (read_cached(block["segment"].to_numpy(), block["slot"].to_numpy(), "thumbnail") for block in blocks)
    return torch.cat([torch.zeros(0, SKETCH).half(), *map(sketches_of, thumbnails)])


def _ids(cases: pd.DataFrame) -> pd.DataFrame:
    """Every id that each case has: from a table, its name, its header, or a folder such as patient007."""
    return cases[list(ID_COLUMNS)].assign(numbered=numbered_patients(cases).values).map(canonical_id)


@dataclass
class Seen:
    """Fingerprints and patient ids. A run keeps this in its folder, and an export leaves it out.

    Args:
        checksums: of the cases, each with one of `labels`.
        patients: their canonical ids.
        sketches: of the cases, to find copies whose pixels are not identical.
        copy_limit: a case is a copy if its sketch correlates above this with one of those.
        complete: false if the weights have also seen cases that are not on record.
    """

    checksums: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=lambda: [""])
    patients: list[str] = field(default_factory=list)
    sketches: Tensor = field(default_factory=lambda: torch.zeros(0, SKETCH).half())
    copy_limit: float = COPY
    complete: bool = True

    def plus(self, cases: pd.DataFrame) -> Self:
        """With these cases too. Where different patients look alike, a copy must be closer than they are."""
        sketches = cached_sketches(cases)
        sample = slice(None, None, max(1, len(cases) // BLOCK))
        rows, groups = sketches[sample].float(), torch.tensor(cases["group"].to_numpy()[sample])
        closest = (rows @ rows.T).masked_fill(groups[:, None] == groups, 0).amax(dim=1)
        return type(self)(
            sorted({*self.checksums, *map(checksum, cases["content"])}),
            self.labels,
            sorted({*self.patients, *_ids(cases).to_numpy().ravel()} - {""}),
            torch.cat([self.sketches, sketches]),
            max(self.copy_limit, (1 + float(closest.quantile(0.99))) / 2),
            self.complete,
        )

    def among(self, cases: pd.DataFrame, sketches: Tensor) -> np.ndarray:
        """Whether each case, by its `content`, ids or sketch, was seen. So then were all cases of its `group`."""
        checksums = set(self.checksums)
        pairs = zip(cases["content"], cases["label"], strict=True)
        found = np.array(
            [any(checksum(content, each) in checksums for each in {label, *self.labels}) for content, label in pairs],
            bool,
        )
        found |= _ids(cases).isin(self.patients).any(axis=1).to_numpy()
        for start in range(0, len(self.sketches), BLOCK):
            known = self.sketches[start : start + BLOCK].float().T
            closest = torch.cat([(block.float() @ known).amax(dim=1) for block in sketches.split(BLOCK)])
            found |= (closest > self.copy_limit).numpy()
        return cases["group"].isin(cases["group"][found]).to_numpy()
