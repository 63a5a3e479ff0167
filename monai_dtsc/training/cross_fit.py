"""Cross-fitting: one network for each fold predicts the labelled cases that it did not train on.

The final network trains on every label, so no case is left to calibrate or score it on. It takes both from these
out-of-fold predictions, once all networks' logits have been brought to one scale. That scale is read off cases
whose labels play no part.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor, nn

from monai_dtsc.data import Cohort
from monai_dtsc.networks import clean_copy
from monai_dtsc.storage import atomic
from monai_dtsc.training.fit import fit, prepare
from monai_dtsc.training.pipeline import Pipeline, Predictor
from monai_dtsc.training.settings import TrainSettings

FOLD_SHARE, MIN_FOLD_STEPS = 1 / 2, 30
FINAL_GAIN = 1.2  # with more labels and steps, the final network separates the classes this much further than a fold's
PROBE_CASES, MIN_PROBE_CASES = 200, 30


def fold_steps_for(settings: TrainSettings, final_steps: int) -> int:
    return settings.fold_steps or max(math.ceil(FOLD_SHARE * final_steps), min(final_steps, MIN_FOLD_STEPS))


def probe_cases(cohort: Cohort) -> pd.DataFrame:
    """The cases on which the networks' logits are compared: unlabelled ones if there are enough."""
    cases = cohort.side("train", False)
    cases = cases if len(cases) >= MIN_PROBE_CASES else cohort.side("train")
    return cases.sample(min(len(cases), PROBE_CASES), random_state=0)


class Folds:
    """The results of a run's folds, which are kept in its folder until the run is finished."""

    def __init__(self, folder: Path, cohort: Cohort) -> None:
        self.folder, self.cohort = folder / "folds", cohort

    def __len__(self) -> int:
        return self.cohort.cross_folds

    def _path(self, fold: int) -> Path:
        return self.folder / f"{fold}.pt"

    def _results(self) -> Iterator[dict[str, Any]]:
        return (torch.load(self._path(fold), "cpu", weights_only=True, mmap=True) for fold in range(len(self)))

    def waiting(self) -> list[int]:
        return [fold for fold in range(len(self)) if not self._path(fold).exists()]

    def train(self, pipeline: Pipeline, steps: int, keep_weights: bool) -> None:
        """Train the fold that the pipeline was built for, and store its predictions."""
        fold = pipeline.stage.fold
        assert fold is not None
        prepare(pipeline)
        fit(pipeline, steps, lambda facts: self.store(fold, pipeline, facts, keep_weights))

    def store(self, fold: int, fitted: Predictor, facts: dict[str, Any], keep_weights: bool) -> None:
        """Keep the predictions of a network that has just been fitted without this fold."""
        cases, network = self.cohort.cases, fitted.network
        result = {
            "facts": facts,
            "held_out": fitted.predict(network, cases[cases["cross_fold"] == fold]).logits,
            "probe": fitted.predict(network, probe_cases(self.cohort)).logits,
            "weights": network.state_dict() if keep_weights else None,
        }
        self.folder.mkdir(exist_ok=True)
        with atomic(self._path(fold)) as file:
            torch.save(result, file)

    def facts(self) -> list[dict[str, Any]]:
        return [result["facts"] for result in self._results()]

    def networks(self, like: nn.Module) -> list[nn.Module]:
        """The committee: each fold's network, as a frozen copy of `like`."""
        networks = []
        for result in self._results():
            networks.append(clean_copy(like).requires_grad_(False).eval())
            networks[-1].load_state_dict(result["weights"])
        return networks

    def out_of_fold(self) -> tuple[pd.DataFrame, Tensor]:
        """The cases that were held out, fold by fold, and their logits on the common scale."""
        cases, logits = self.cohort.cases[self.cohort.cases["cross_fold"] >= 0], []
        for result in self._results():
            scale, shift = self.matching(result["probe"])
            logits.append(scale * result["held_out"] + shift)
        return cases.sort_values("cross_fold", kind="stable"), torch.cat(logits)

    def matching(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and shift that give a network's logits of the probe cases the folds' usual spread and mean."""
        own = self.cohort.task.centered(logits)
        folds = self.cohort.task.centered(torch.stack([result["probe"] for result in self._results()]))
        wanted, variance = folds.var(dim=1).mean(dim=0), own.var(dim=0)  # (classes,)
        if self.cohort.task.exclusive:  # competing classes share one scale
            wanted, variance = (each.mean().expand_as(each) for each in (wanted, variance))
        scale = torch.where(torch.minimum(wanted, variance) > 1e-12, (wanted / variance).sqrt(), 1.0)
        return scale, folds.mean(dim=(0, 1)) - scale * own.mean(dim=0)


def allow_for_the_final_model(scores: dict[str, Any]) -> None:
    """Raise the upper end of each cross-validated AUC's interval, so that it also holds for the final model."""
    for row in (scores, *scores["per_class"].values()):
        if interval := row["intervals"].get("auc"):
            separation = ndtri(interval[1])  # the AUC is the normal distribution function of it
            row["intervals"]["auc"] = [interval[0], max(interval[1], float(ndtr(FINAL_GAIN * separation)))]
