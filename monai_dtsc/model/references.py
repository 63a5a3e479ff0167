"""The labelled training cases that a new case is compared with. They are never exported."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from monai_dtsc.data import Cohort
from monai_dtsc.storage import atomic

PREVIEW = 96


def flat_view(case: Tensor, depth: int | None = None) -> Tensor:
    """A picture as it is, or a volume's axial slice with the front at the top and the patient's right on the left."""
    if case.ndim == 4:
        case = case[..., case.shape[3] // 2 if depth is None else depth].flip(1, 2).transpose(1, 2)
    return case if len(case) == 3 else case[:1]


def preview(case: Tensor, side: int = PREVIEW) -> Tensor:
    """Small, and in 8 bits."""
    if case.min() < 0 or case.max() > 1:  # after a user's own normalisation
        case = (case - case.min()) / (case.max() - case.min())
    small = F.interpolate(flat_view(case)[None], (side, side), mode="bilinear", antialias=True)[0]
    return (255 * small.clamp(0, 1)).round().byte()


@dataclass
class References:
    images: list[str]
    labels: list[str]
    features: Tensor  # of unit length
    previews: Tensor

    @classmethod
    def of(cls, cohort: Cohort, cases: pd.DataFrame, features: Tensor) -> "References":
        labeled = (cases["label"] != "").tolist()
        cases = cases[labeled]
        dataset = cohort.dataset(cases)
        previews = [preview(case) for rows in dataset.in_order(16) for case in dataset[rows]["image"]]
        return cls(list(cases["image"]), list(cases["label"]), F.normalize(features[labeled]), torch.stack(previews))

    def save(self, folder: Path) -> None:
        with atomic(folder / "references.pt") as file:
            torch.save(vars(self), file)

    @classmethod
    def load(cls, folder: Path) -> "References | None":
        path = folder / "references.pt"
        return cls(**torch.load(path, weights_only=True)) if path.exists() else None

    def nearest(self, features: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The cosines and the places of each row's most similar references."""
        return (F.normalize(features) @ self.features.T).topk(min(count, len(self.images)))
