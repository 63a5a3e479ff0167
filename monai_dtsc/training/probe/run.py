"""A run's stages with `method probe`: the same folds and the same final stage, fitted on cached features."""

import logging
import time
from typing import Any

import pandas as pd
import torch
from torch import nn

from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.errors import InputError
from monai_dtsc.methods.probe import ProbeRecipe
from monai_dtsc.methods.registry import checked_arguments
from monai_dtsc.networks import FeatureTap, LinearProbe, Output
from monai_dtsc.training.cross_fit import Folds
from monai_dtsc.training.pipeline import Predictor
from monai_dtsc.training.probe.components import BLOCK, Features
from monai_dtsc.training.probe.encoder import stage_features
from monai_dtsc.training.probe.fitting import fit_probe

log = logging.getLogger(__name__)


@torch.no_grad()
def predict_cached(network: nn.Module, features: Features, cases: pd.DataFrame) -> Output:
    """What a `LinearProbe`, calibrated or not, gives for these cases, with no pass through its encoder."""
    device, outputs = next(network.parameters()).device, []
    with FeatureTap(network, LinearProbe.FEATURE_LAYER) as tap:
        for start in range(0, len(cases), BLOCK):
            outputs.append(tap.read(network(features(cases.iloc[start : start + BLOCK]).to(device))))
    return Output(*(torch.cat(parts).cpu() for parts in zip(*outputs, strict=True)))


class ProbePipeline(Predictor):
    """The config's network as a frozen encoder, with a linear head that each stage fits in turn."""

    network: LinearProbe

    def __init__(self, config: BundleConfig) -> None:
        super().__init__(config)
        if self.stage.settings.ensemble:
            raise InputError("method probe gives one network. Leave out ensemble, or choose another method.")
        self.recipe = ProbeRecipe(**checked_arguments(self.stage.method, self.stage.method_args))
        self.features = stage_features(config)
        self.network = LinearProbe(self.features.encoder, len(self.stage.classes), self.example().shape[1:])
        self.network_entry, self.feature_layer = self.network.config(), LinearProbe.FEATURE_LAYER

    def predict(self, network: nn.Module, cases: pd.DataFrame, layer: str | None = None, exact: bool = True) -> Output:
        return predict_cached(network, self.features, cases)

    def fit_stages(self, folds: Folds) -> dict[str, Any]:
        """Fit the folds that are waiting and then the final probe, whose facts are returned."""
        cohort = self.stage.cohort
        sides = ["train", "val", "test"] if self.stage.settings.score_test else ["train", "val"]
        self.features.prepare(cohort.cases[cohort.cases["split"].isin(sides)])
        if folds:
            log.info(f"Cross-fitting {len(folds)} probes, and then one with every label.")
        for fold in folds.waiting():
            folds.store(fold, self, self._fit(fold), keep_weights=False)
        return self._fit(None)

    @torch.no_grad()
    def _fit(self, fold: int | None) -> dict[str, Any]:
        """Put a stage's probe into the network, and return the facts that `fit` gives of a trained one."""
        began, cohort, settings = time.monotonic(), self.stage.cohort, self.stage.settings
        probe, task = fit_probe(cohort, self.features, self.recipe, fold, settings.seed), cohort.task
        # Calibration expects the odds of a network that saw the classes as the key `balance` draws them.
        drawn = task.drawn_shares(task.prevalence(cohort.marks(cohort.side("train", True))), settings.balance)
        self.network.mean.copy_(probe.components.mean)
        self.network.std.copy_(probe.components.std)
        self.network.head.weight.copy_(probe.weight)
        self.network.head.bias.copy_(probe.bias + torch.from_numpy(task.logits_for(drawn)))
        return {
            "steps": 0,
            "rows": 0,
            "seconds": time.monotonic() - began,
            "counted_seconds": 0.0,
            "chosen": {"network": "probe", "step": 0, "auc": None},
            "history": {"losses": [], "validation": []},
        }
