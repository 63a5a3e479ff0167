"""The parts that a config builds for one stage, checked against the data."""

import json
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


class Pipeline:
    """The trainer, the evaluator and what they are made of."""

    def __init__(self, config: BundleConfig) -> None:
        self.stage: Stage = config.get("stage")
        self.trainer: Any = config.get("train#trainer")
        self.method: SemiSupervisedHandler = config.get("method_handler")
        self.handlers: list[Any] = config.get("train#handlers")
        self.trackers = config.trackers()
        self.checkpoint: ResumeHandler = config.get("checkpoint")
        self.evaluator: Any = config.get("validate#evaluator")
        self.network: nn.Module = unwrap(self.trainer.network)
        self.preprocessing = config.get("validate#preprocessing")
        self.transform = after_reading(self.preprocessing) or Compose()

        own = self.network.config() if isinstance(self.network, Classifier) else config.written_out("network_def")
        _check_plain("network_def", [own])
        self.network_entry: dict[str, Any] = leading_member(own)
        self.transform_entries = _stored_steps(config.written_out("validate::preprocessing"))
        _check_plain("preprocessing", self.transform_entries)

    def dataset(self, cases: pd.DataFrame) -> CaseDataset:
        """Cases as validation sees them."""
        return with_transform(self.stage.cohort.dataset(cases), self.preprocessing)

    def predict(self, network: nn.Module, cases: pd.DataFrame, layer: str | None = None, exact: bool = True) -> Output:
        """With validation's preprocessing and inferer. If `exact`, our own inferer runs in float32, as in inference."""
        inferer = self.evaluator.inferer
        if exact and isinstance(inferer, AutocastInferer):
            inferer = AutocastInferer(False)
        return forward(network, self.dataset(cases), layer or self.method.feature_layer, inferer)

    def example(self) -> torch.Tensor:
        """A batch of two labelled cases, on the device."""
        return self.dataset(self.stage.labeled_cases)[[0, 0]]["image"].to(self.stage.device)

    def check(self) -> None:
        """Refuse parts that do not fit the data, before anything is written."""
        stage = self.stage
        check_reading(self.preprocessing, stage.preprocess)
        images = self.example()
        try:
            with torch.no_grad():
                outputs = logits_of(self.evaluator.inferer(images, self.network.eval())).shape[1:]
        except (RuntimeError, AssertionError, ValueError, IndexError) as error:
            remedy = "Change image_size or backbone" + (", or set volumes to slices." if images.ndim == 5 else ".")
            raise InputError(
                f"The network cannot take input of {images.shape[1]} x {list(images.shape[2:])} "
                f"({str(error)[:100]}). {remedy}"
            ) from error
        if outputs != (len(stage.classes),):
            raise InputError(
                f"network_def gives {list(outputs)} outputs a case, but the data has {len(stage.classes)} classes."
            )
