"""A trained model: its network, its preprocessing and its calibration."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai.bundle import ConfigComponent
from torch import Tensor, nn

from monai_dtsc.errors import InputError
from monai_dtsc.metrics import decide
from monai_dtsc.metrics.calibration import conformal_sets
from monai_dtsc.metrics.novelty import Novelty
from monai_dtsc.model.files import files_folder
from monai_dtsc.networks import Classifier, Output, to_channels_last
from monai_dtsc.networks.backbones import read_weights
from monai_dtsc.storage import FORMAT, atomic, read_versioned, write_json
from monai_dtsc.tasks import NO_FINDING, MultiClass, MultiLabel, Task
from monai_dtsc.training.settings import InferenceSettings
from monai_dtsc.transforms import Preprocess


def prediction_table(
    cases: pd.DataFrame, probabilities: np.ndarray, said: np.ndarray, classes: list[str]
) -> pd.DataFrame:
    names = np.array(classes, object)
    table = pd.DataFrame({"image": cases["image"], "prediction": ["|".join(names[row]) or NO_FINDING for row in said]})
    table = table.join(pd.DataFrame(probabilities, cases.index, [f"p_{name}" for name in names]))
    return table.assign(patient=cases["patient"], label=cases["label"])


@dataclass
class Description:
    """What model.json holds. Nothing in it is about a single case."""

    network: dict[str, Any]  # a bundle entry
    feature_layer: str | None
    classes: list[str]
    preprocess: dict[str, Any]
    reading: dict[str, Any]  # the keys that inference takes over from training
    thresholds: list[float] | None  # of findings; None unless multi-label
    temperature: float | None = None  # already applied to the weights; None if not calibrated
    conformal_level: float | None = None
    coverage: float = 0.9
    demonstration: bool = False
    leaky: bool = False


@dataclass
class Model:
    """Use `load_model`, and then `predict`."""

    description: Description
    network: nn.Module
    novelty: Novelty
    folder: Path
    task: Task = field(init=False)
    preprocess: Preprocess = field(init=False)

    def __post_init__(self) -> None:
        self.task = MultiClass() if self.description.thresholds is None else MultiLabel()
        self.preprocess = Preprocess(**self.description.preprocess)

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def predict(self, data: str | Path, **keys: Any) -> pd.DataFrame:
        """The rows of predictions.csv for a file, a folder or a table. `keys` are those of inference.json."""
        from monai_dtsc.apps.inference import predict

        return predict(self, InferenceSettings.of({"dataset_dir": data, **keys}))

    def adopt(self, network: nn.Module) -> nn.Module:
        """A network that a config built, with this model's weights."""
        network.load_state_dict(self.network.state_dict())
        return to_channels_last(network.to(self.device))

    def probabilities(self, logits: Tensor) -> np.ndarray:
        return self.task.probabilities(logits.double()).numpy()

    def table(self, cases: pd.DataFrame, output: Output, foreign: np.ndarray | bool = False) -> pd.DataFrame:
        """A row of predictions.csv for each case. `foreign` marks cases known to be unlike training."""
        about, probabilities = self.description, self.probabilities(output.logits)
        names, said = np.array(about.classes, object), decide(probabilities, about.thresholds)
        table = prediction_table(cases, probabilities, said, about.classes)
        if about.conformal_level is None:
            possible = np.ones_like(said)
        else:
            level = about.conformal_level
            possible = said | (
                probabilities >= level if self.task.multi_label else conformal_sets(probabilities, level)
            )
        table["possible"] = ["|".join(names[row]) for row in possible]
        table["uncertain"] = (possible != said).any(axis=1)
        table["unlike_training"] = (self.novelty.distance(output.features) > self.novelty.limit).numpy() | foreign
        table["review"] = table["uncertain"] | table["unlike_training"]
        return table.assign(leaky=True) if about.leaky else table

    def save(self, folder: Path) -> None:
        weights = {key: value.cpu().contiguous() for key, value in self.network.state_dict().items()}
        for name, tensors in (("model.pt", weights), ("novelty.pt", vars(self.novelty))):
            with atomic(folder / name) as file:
                torch.save(tensors, file)
        write_json(folder / "model.json", {"format": FORMAT, **asdict(self.description)})


def load_model(place: str | Path, device: str | None = None) -> Model:
    """From a finished run's folder or an exported bundle. Nothing is downloaded."""
    folder = files_folder(place)
    if folder is None:
        raise InputError(
            f"{place} holds no trained model. Set model_dir to a finished run's folder, or an exported bundle."
        )
    stored = read_versioned(folder / "model.json")
    description = Description(**{key: value for key, value in stored.items() if key != "format"})
    network: Any = ConfigComponent(description.network).instantiate()
    network.load_state_dict(read_weights(folder / "model.pt"))
    network = to_channels_last(network.to(InferenceSettings(device=device).chosen_device())).eval()
    return Model(description, network, Novelty(**read_weights(folder / "novelty.pt")), folder)


def start_from(network: nn.Module, place: str, classes: list[str]) -> None:
    """Load a trained model's weights for fine-tuning. For other classes the head starts afresh."""
    folder = files_folder(place)
    assert folder is not None
    weights, before = read_weights(folder / "model.pt"), read_versioned(folder / "model.json")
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
