"""The parts that a config builds for one stage, checked against the data."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd
import torch
from monai.transforms import Compose
from torch import nn

from monai_dtsc.bundle_config import BundleConfig
from monai_dtsc.data import CaseDataset, with_transform
from monai_dtsc.errors import InputError
from monai_dtsc.handlers import ResumeHandler, SemiSupervisedHandler
from monai_dtsc.model.files import leading_member
from monai_dtsc.model.forward import forward
from monai_dtsc.networks import AutocastInferer, Classifier, Output, logits_of, unwrap
from monai_dtsc.training.stage import Stage
from monai_dtsc.transforms.dictionary import after_reading, check_reading


@contextmanager
def refusing_unfit_input(shape: Sequence[int]) -> Iterator[None]:
    """Explain a network's failure on its first cases, which have this shape."""
    try:
        yield
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        remedy = "Change image_size or backbone" + (", or set volumes to slices." if len(shape) == 4 else ".")
        raise InputError(
            f"The network cannot take input of {shape[0]} x {list(shape[1:])} ({str(error)[:100]}). {remedy}"
        ) from error


def _stored_steps(entry: Any) -> list[Any]:
    """The config entries of a pipeline's steps, but for the reading."""
    name = entry.get("_target_", "").rpartition(".")[2] if isinstance(entry, dict) else ""
    if name == "Compose":
        return [step for inner in entry.get("transforms") or () for step in _stored_steps(inner)]
    return [] if entry is None or name == "ReadCased" or (name and entry.get("_disabled_")) else [entry]


def _check_plain(id: str, entries: list[Any]) -> None:
    try:
        json.dumps([{**entry, "_target_": entry["_target_"]} for entry in entries])
    except (TypeError, KeyError):
        raise InputError(
            f"{id} must consist of _target_ entries with plain arguments, so that inference can build it again."
        ) from None


class Predictor(ABC):
    """A stage's network and its way to predict, which is all that calibration and the results need to know.

    Attributes:
        network_entry: the config entry that builds the network again.
        feature_layer: the layer that takes its features, or None for its last `Linear`.
        reads_unlabeled: whether it learns from the unlabelled training cases.
        takes_committee: whether its folds learn from labels alone, and then teach it.
    """

    network: nn.Module
    network_entry: dict[str, Any]
    feature_layer: str | None = None
    reads_unlabeled = True
    takes_committee = False

    def __init__(self, config: BundleConfig) -> None:
        self.stage: Stage = config.get("stage")
        self.trackers = config.trackers()
        self.preprocessing = config.get("validate#preprocessing")
        self.transform = after_reading(self.preprocessing) or Compose()
        self.transform_entries = _stored_steps(config.written_out("validate::preprocessing"))
        _check_plain("preprocessing", self.transform_entries)

    @abstractmethod
    def predict(self, network: nn.Module, cases: pd.DataFrame, layer: str | None = None, exact: bool = True) -> Output:
        """With validation's preprocessing. If `exact`, the result is that of inference; otherwise it may be quicker."""

    def dataset(self, cases: pd.DataFrame) -> CaseDataset:
        """Cases as validation sees them."""
        return with_transform(self.stage.cohort.dataset(cases), self.preprocessing)

    def example(self) -> torch.Tensor:
        """A batch of two labelled cases, on the device."""
        return self.dataset(self.stage.labeled_cases)[[0, 0]]["image"].to(self.stage.device)

    def check(self) -> None:
        """Refuse parts that do not fit the data, before anything is written."""
        check_reading(self.preprocessing, self.stage.preprocess)


class Pipeline(Predictor):
    """The trainer, the evaluator and what they are made of."""

    def __init__(self, config: BundleConfig) -> None:
        super().__init__(config)
        self.trainer: Any = config.get("train#trainer")
        self.method: SemiSupervisedHandler = config.get("method_handler")
        self.handlers: list[Any] = config.get("train#handlers")
        self.checkpoint: ResumeHandler = config.get("checkpoint")
        self.evaluator: Any = config.get("validate#evaluator")
        self.network = unwrap(self.trainer.network)
        self.feature_layer, self.takes_committee = self.method.feature_layer, self.method.takes_committee
        self.reads_unlabeled = self.method.unlabeled_loader is not None

        own = self.network.config() if isinstance(self.network, Classifier) else config.written_out("network_def")
        _check_plain("network_def", [own])
        self.network_entry = leading_member(own)

    def predict(self, network: nn.Module, cases: pd.DataFrame, layer: str | None = None, exact: bool = True) -> Output:
        """With validation's inferer. If `exact`, our own inferer runs in float32."""
        inferer = self.evaluator.inferer
        if exact and isinstance(inferer, AutocastInferer):
            inferer = AutocastInferer(False)
        return forward(network, self.dataset(cases), layer or self.feature_layer, inferer)

    def check(self) -> None:
        super().check()
        images, classes = self.example(), self.stage.classes
        with refusing_unfit_input(images.shape[1:]), torch.no_grad():
            outputs = logits_of(self.evaluator.inferer(images, self.network.eval())).shape[1:]
        if outputs != (len(classes),):
            raise InputError(
                f"network_def gives {list(outputs)} outputs a case, but the data has {len(classes)} classes."
            )
