"""A trained model: its network, its preprocessing and its calibration."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai.engines import SupervisedEvaluator
from monai.transforms import Compose
from pydantic import ValidationError
from torch import Tensor, nn

from monai_dtsc.data.splits.seen import Seen
from monai_dtsc.errors import InputError
from monai_dtsc.io.cases import uids_of
from monai_dtsc.metrics.novelty import Novelty
from monai_dtsc.model.building import Trust, build
from monai_dtsc.model.calibration import Calibration
from monai_dtsc.model.decisions import Decider
from monai_dtsc.model.description import Description
from monai_dtsc.model.files import ENSEMBLE, LINEAR_PROBE, files_folder
from monai_dtsc.model.forward import collect
from monai_dtsc.model.migrations import read_model, seen_in_old_run
from monai_dtsc.model.new_cases import NewCases
from monai_dtsc.model.prevalence import check_estimable
from monai_dtsc.model.settings import InferenceSettings
from monai_dtsc.networks import AutocastInferer, Classifier, Ensemble, calibrated, to_channels_last
from monai_dtsc.networks.weights import read_weights
from monai_dtsc.storage import FORMAT, atomic, write_json
from monai_dtsc.tasks import TASKS, Probabilitiesd, Task
from monai_dtsc.transforms import Preprocess
from monai_dtsc.transforms.dictionary import after_reading, transform_cases


@dataclass
class Predictions:
    table: pd.DataFrame  # the rows of predictions.csv
    probabilities: np.ndarray  # of every case, at the model's own prevalence
    decider: Decider


@dataclass
class Model:
    """What `load_model` and `train` return. Call `predict`.

    Attributes:
        network: from a preprocessed batch to calibrated logits. Its `state_dict` holds the weights as trained.
        preprocess: from a file to a tensor.
        transform: any steps that training had after that one.
    """

    description: Description
    network: nn.Module
    calibration: Calibration
    novelty: Novelty
    folder: Path
    transform: Compose = field(default_factory=Compose)

    def __post_init__(self) -> None:
        self.task: Task = TASKS[self.description.task]()
        self.preprocess = Preprocess(**self.description.preprocess)
        calibrated(self.network, self.calibration.temperature, self.calibration.offsets).eval()

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def members(self) -> list[nn.Module]:
        return list(self.network.members) if isinstance(self.network, Ensemble) else [self.network]

    @property
    def input_shape(self) -> list[int]:
        """Of one case, as the network takes it."""
        case = torch.ones(self.preprocess.channels, *self.preprocess.size).cumsum(dim=1) / self.preprocess.size[0]
        return list(transform_cases(after_reading(self.transform), case[None]).shape[1:])

    @cached_property
    def decider(self) -> Decider:
        return Decider(self.task, self.description.classes, self.calibration, self.description.positive)

    def probabilities(self, logits: Tensor) -> np.ndarray:
        return self.task.probabilities(logits.double()).numpy()

    def predict(self, data: str | Path, **keys: Any) -> pd.DataFrame:
        """The rows of predictions.csv for a file, a folder or a table. `keys` are those of inference.json.

        Example:
            table = load_model("runs/first").predict("new_scans", positive="pneumonia", sensitivity=0.95)
        """
        settings = InferenceSettings.of({"dataset_dir": data, **keys})
        cases = NewCases(self.description, settings, after_reading(self.transform), self.device)
        evaluator = SupervisedEvaluator(
            self.device,
            cases.loader(),
            self.network,
            inferer=AutocastInferer(False),
            postprocessing=Probabilitiesd("pred", self.task),
            decollate=False,
        )
        return self.run(cases, evaluator).table

    def run(self, dataset: NewCases, evaluator: SupervisedEvaluator) -> Predictions:
        """Predict with an evaluator whose loader is the dataset's, and whose postprocessing gives probabilities."""
        if not len(dataset):
            raise InputError("Give --dataset_dir: a file, a folder or a table of the cases to predict on.")
        decider, estimate = self.decider.with_keys(dataset.settings), dataset.settings.prevalence == "estimate"
        if estimate:
            check_estimable(len(dataset))
        output, processed = collect(evaluator, self.description.feature_layer)
        if processed.shape != output.logits.shape or not 0 <= processed.min() <= processed.max() <= 1:
            raise InputError(
                'postprocessing must leave "pred" as one probability for each class. End it with Probabilitiesd.'
            )
        probabilities, cases = processed.double().numpy(), dataset.cases
        bad = cases["problem"] != ""
        if estimate:
            decider = decider.at_estimate(probabilities[~bad])
        unlike = self.is_unlike(output.features) | cases["foreign"].to_numpy(bool)
        uids = uids_of(cases)
        table = self.marked(decider.flagged_table(cases, probabilities, unlike)).join(uids)[~bad].assign(error="")
        failed = cases.loc[bad, ["image", "patient", "label"]].join(uids).assign(error=cases["problem"][bad])
        missing = pd.DataFrame(dataset.catalog.missing, columns=["image", "error"])
        missing.index += len(cases)
        rest = [rows.assign(review=True) for rows in (failed, missing) if len(rows)]
        return Predictions(pd.concat([table, *rest]).sort_index(), probabilities, decider)

    def is_unlike(self, features: Tensor) -> np.ndarray:
        return (self.novelty.distance(features) > self.novelty.limit).numpy()

    def marked(self, table: pd.DataFrame) -> pd.DataFrame:
        """A table of predictions, with the column `leaky` if the model's split was."""
        return table.assign(leaky=True) if self.description.leaky else table

    def adopt(self, network: nn.Module) -> nn.Module:
        """A network that a config built, with this model's weights and calibration."""
        network.load_state_dict(self.network.state_dict())
        return calibrated(
            to_channels_last(network.to(self.device)), self.calibration.temperature, self.calibration.offsets
        )

    def save(self, folder: Path) -> None:
        weights = {key: value.cpu().contiguous() for key, value in self.network.state_dict().items()}
        for name, tensors in (("model.pt", weights), ("novelty.pt", vars(self.novelty))):
            with atomic(folder / name) as file:
                torch.save(tensors, file)
        for name, content in (("calibration.json", self.calibration), ("model.json", self.description)):
            write_json(folder / name, {"format": FORMAT, **content.model_dump(mode="json")})


def load_model(place: str | Path, device: str | None = None, trust_code: Trust = False) -> Model:
    """Load the model of a finished run's folder or of an exported bundle. Nothing is downloaded.

    Args:
        place: that folder.
        device: the default is a GPU if there is one.
        trust_code: a model is data, and only known networks are built from it. For a network of your own, give True,
            or the `_target_` names that may be called.

    Example:
        table = load_model("runs/first").predict("new_scans")
    """
    folder = files_folder(place)
    if folder is None:
        raise InputError(
            f"{place} holds no trained model. Set model_dir to a finished run's folder, or an exported bundle."
        )
    try:
        about, calibration = (
            kind(**content) for kind, content in zip((Description, Calibration), read_model(folder), strict=True)
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"The model in {folder} is damaged: {first['loc'][0]}: {first['msg']}. Restore it from a copy."
        ) from error
    with torch.random.fork_rng([]):  # building draws first weights, and the caller's generator should not move
        network, transforms = build([about.network, about.transforms], trust_code, folder / "model.json")
    try:
        network.load_state_dict(read_weights(folder / "model.pt"))
    except (RuntimeError, AttributeError) as error:
        raise InputError(
            f"{folder / 'model.pt'} does not fit the network in model.json. Restore both from a copy."
        ) from error
    network = to_channels_last(network.to(InferenceSettings(device=device).chosen_device()))
    return Model(
        about, network, calibration, Novelty(**read_weights(folder / "novelty.pt")), folder, Compose(transforms)
    )


def seen_by(place: str | Path) -> Seen:
    """The cases that the weights at `place` have seen. Those of an export, or of a bare file, are not on record."""
    folder = files_folder(place)
    if folder and (folder / "seen.pt").exists():
        return Seen(**torch.load(folder / "seen.pt", weights_only=True))
    if folder and (folder / "run.json").exists() and (folder / "split.csv").exists():
        return Seen(**seen_in_old_run(folder))
    return Seen(complete=False)


def start_from(network: nn.Module, place: str, classes: list[str]) -> None:
    """Load a trained model's weights for fine-tuning. For other classes the head starts afresh."""
    folder = files_folder(place)
    assert folder is not None
    weights, before = read_weights(folder / "model.pt"), read_model(folder)[0]
    prefix = ""  # of the one bare network among the weights
    if before["network"].get("_target_") == ENSEMBLE:
        prefix = f"members.{len(before['network']['members']) - 1}."
    elif before["network"].get("_target_") == LINEAR_PROBE:
        prefix = "encoder."
    weights = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    if isinstance(network, Classifier) and before["classes"] != classes:
        network.head = nn.Linear(network.head.in_features, len(classes))
        weights |= network.head.state_dict(prefix="head.")
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"weights: {place} does not fit this network. It is for {json.dumps(before['network'])}."
        ) from error
    if isinstance(network, Classifier):
        network.see_whole_input()
