"""One network's training within a run: that of a fold, or the final one."""

import math
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from monai_dtsc import ranks
from monai_dtsc.data import CaseDataset, Cohort
from monai_dtsc.data.parallel import usable_cores
from monai_dtsc.handlers.resume import seed_everything
from monai_dtsc.model.trained import start_from
from monai_dtsc.networks import Classifier, Ensemble, LinearProbe, has_bf16, to_channels_last, uncalibrated
from monai_dtsc.seeds import derive_seed
from monai_dtsc.training.settings import TrainSettings


@dataclass
class Stage:
    """The `stage` of train.json. Its attributes are what the config's other entries are built from.

    Args:
        settings: of the run.
        cohort: its data.
        device: this rank's.
        folder: the run's.
        fold: the fold that is held out, or None for the final stage, which trains on every label.
        labels_alone: whether to train with the supervised baseline in place of the run's method.
    """

    settings: TrainSettings
    cohort: Cohort
    device: torch.device
    folder: Path
    fold: int | None = None
    labels_alone: bool = False

    def __post_init__(self) -> None:
        settings, cohort = self.settings, self.cohort
        self.name = "final" if self.fold is None else f"fold {self.fold}"
        self.seed = settings.seed if self.fold is None else derive_seed(settings.seed, self.name)
        self.checkpoint = self.folder / "checkpoint.pt"
        self.preprocess, self.classes = cohort.preprocess, cohort.classes
        self.method = settings.method
        self.method_args = settings.method_defaults.get(settings.method, {}) | settings.method_args
        if self.labels_alone:
            self.method = "supervised"
            self.method_args = {key: value for key, value in self.method_args.items() if key == "feature_layer"}

        labeled, unlabeled = cohort.side("train", True), cohort.side("train", False)
        self.labeled_cases = labeled[labeled["cross_fold"] != self.fold]
        held_out = labeled["group"][labeled["cross_fold"] == self.fold]
        unlabeled = unlabeled[~unlabeled["group"].isin(held_out)]  # as for a validation patient
        pool = unlabeled if len(unlabeled) else self.labeled_cases
        self.labeled, self.unlabeled = self._dataset(self.labeled_cases, True), self._dataset(pool, False)
        self.validation = cohort.dataset(cohort.cases[cohort.cases["chooses"]], labeled=True)
        # A handful of unlabelled cases would otherwise be repeated to fill most of every batch.
        self.unlabeled_batch = min(
            settings.unlabeled_batch, math.ceil(len(pool) / ranks.world_size()) * ranks.world_size()
        )

        on_gpu = self.device.type == "cuda"
        self.workers = settings.workers if settings.workers is not None else min(2, usable_cores() - 1) if on_gpu else 0
        self.bf16 = settings.amp and has_bf16(self.device)
        self.epoch_length = math.ceil(len(cohort.side("train")) / (settings.labeled_batch + settings.unlabeled_batch))
        self.max_epochs = settings.max_epochs or math.ceil((settings.max_steps or 1) / self.epoch_length)
        seed_everything(derive_seed(self.seed, "network"))  # the config builds the network next

    def _dataset(self, cases: pd.DataFrame, labeled: bool) -> CaseDataset:
        dataset = self.cohort.dataset(cases, labeled)
        dataset.gpu = self.device if self.settings.fast_gpu and self.device.type == "cuda" else None
        return dataset

    def place(self, network: nn.Module) -> nn.Module:
        """The network with its starting weights, on its device and ready for several ranks."""
        settings, network = self.settings, uncalibrated(network)  # an exported bundle's comes calibrated
        if isinstance(network, Ensemble):
            network = network.members[-1]
        if isinstance(network, LinearProbe):
            network = network.encoder
        if settings.trained_model:
            start_from(network, settings.trained_model, self.classes)
        if isinstance(network, Classifier):
            if settings.trained_model or settings.backbone_weights:
                network.freeze(settings.freeze)
            if settings.start_at_prevalence and not self.cohort.task.exclusive and not settings.trained_model:
                network.start_at_prevalence(self.cohort.marks(self.labeled_cases))
        network = to_channels_last(network.to(self.device))
        return DistributedDataParallel(network) if ranks.world_size() > 1 else network
