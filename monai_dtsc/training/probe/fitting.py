"""Fitting a probe to the cases that a stage may learn from."""

from dataclasses import dataclass

import pandas as pd
from torch import Tensor

from monai_dtsc.data import Cohort
from monai_dtsc.methods.probe import ProbeRecipe
from monai_dtsc.training.probe.components import Components, Features, by_blocks, sample_of
from monai_dtsc.training.probe.regression import self_train

POOL_CASES = 5000  # self-training takes a sample of a larger pool, which weighs no more than the labels in any case


@dataclass
class Probe:
    """A linear classifier of features. Its logits are those for even odds of the classes."""

    components: Components
    weight: Tensor  # (classes, width), for standardised features
    bias: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.components.mean) / self.components.std @ self.weight.T + self.bias


def visible_cases(cohort: Cohort, fold: int | None) -> pd.DataFrame:
    """The training cases, without any case of the patients that `fold` holds out, whether labelled or not."""
    cases = cohort.side("train")
    return cases[~cases["group"].isin(cases["group"][cases["cross_fold"] == fold])]


def fit_probe(cohort: Cohort, features: Features, recipe: ProbeRecipe, fold: int | None = None, seed: int = 0) -> Probe:
    """A self-trained probe. No held-out case informs its standardisation, its components or its self-training.

    Args:
        cohort: the data.
        features: gives the rows of any cases: a `CachedFeatures`, or a function that joins those of several encoders.
        recipe: how to fit.
        fold: the fold that is held out, or None to learn from every training case.
        seed: draws the samples, if there are very many cases.

    Example:
        probe = fit_probe(cohort, features, ProbeRecipe(), fold=0)
        logits = probe(features(cohort.side("train", False)))
    """
    cases = visible_cases(cohort, fold)
    components = Components.fit(features, cases, recipe.components, seed)
    pool = cases[cases["label"] == ""]
    cases = pd.concat([cases[cases["label"] != ""], sample_of(pool, POOL_CASES, seed)])
    rows, labeled = by_blocks(components, features, cases), (cases["label"] != "").to_numpy(copy=True)
    weights = self_train(rows[labeled], cohort.marks(cases[labeled]), rows[~labeled], cohort.task, recipe)
    return Probe(components, (components.axes @ weights[:-1]).T, weights[-1])
