"""The principal components of frozen features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from monai_dtsc.data.features import CachedFeatures
from monai_dtsc.methods.probe import ProbeRecipe

SAMPLE = 3000  # the cases that the axes are estimated from
BLOCK = 2048  # the cases whose features are in memory at a time
MIN_STD = 0.01  # of the typical feature's, so that an all but constant one is not blown up

Features = Callable[[pd.DataFrame], Tensor]  # from cases to their rows, as `CachedFeatures` gives them


def sample_of(cases: pd.DataFrame, limit: int, seed: int) -> pd.DataFrame:
    """All the cases, or a random `limit` of them."""
    return cases if len(cases) <= limit else cases.sample(limit, random_state=np.random.default_rng(seed))


def by_blocks(function: Callable[[Tensor], Tensor], features: Features, cases: pd.DataFrame) -> Tensor:
    """Apply `function` to the features of one case or more, without holding all of them."""
    return torch.cat([function(features(cases.iloc[start : start + BLOCK])) for start in range(0, len(cases), BLOCK)])


@dataclass
class Components:
    """Standardises features, and projects them on their main axes.

    Each component is divided by the root of its singular value, so that the first few do not drown the rest. The
    result has a mean squared length of 1.
    """

    mean: Tensor
    std: Tensor
    axes: Tensor  # (width, components)

    @classmethod
    def fit(cls, features: Features, cases: pd.DataFrame, count: int, seed: int = 0) -> Self:
        rows = features(sample_of(cases, SAMPLE, seed))
        mean, std = rows.mean(dim=0), rows.std(dim=0, correction=0)
        if not std.any():  # a single case, or copies of it
            return cls(mean, torch.ones_like(mean), torch.zeros(len(mean), 1))
        std = std.clamp(min=MIN_STD * std[std > 0].median())
        standard = rows.sub(mean).div_(std).numpy()
        _, values, axes = randomized_svd(standard, min(count, *rows.shape), n_iter=1, random_state=0)
        real = values > 1e-4 * values[0]  # the rest is rounding
        values, axes = torch.from_numpy(values[real]), torch.from_numpy(axes[real].T)
        return cls(mean, std, axes * (len(rows) / (values * values.sum())).sqrt())

    def __call__(self, rows: Tensor) -> Tensor:
        return rows.sub(self.mean).div_(self.std) @ self.axes


def directions(features: CachedFeatures, cases: pd.DataFrame, seed: int = 0) -> np.ndarray:
    """The cases at unit length in the training cases' components, which is where they are clustered or linked."""
    features.prepare(cases)
    components = Components.fit(features, features.cohort.side("train"), ProbeRecipe.components, seed)
    return F.normalize(by_blocks(components, features, cases)).numpy()
