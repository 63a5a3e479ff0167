"""The keys of train.json. docs/training.md describes each."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from monai_dtsc.arguments import Count, Positive, Share
from monai_dtsc.data.settings import DataSettings, Location, as_typed
from monai_dtsc.model.files import is_trained_model, trained_network
from monai_dtsc.model.settings import ScoreSettings
from monai_dtsc.networks.backbones import architecture_for, look_up
from monai_dtsc.networks.encoders.architecture import Architecture


def _checked_stages(part: float | str) -> float | str:
    if isinstance(part, str) and not re.fullmatch(r"\d+ +(stage|block)s?", part):
        raise ValueError('give a share below 1, or words such as "2 stages"')
    return part


ShareOrStages = Annotated[
    Annotated[float, Field(ge=0, lt=1)] | str, Field(union_mode="left_to_right"), AfterValidator(_checked_stages)
]


class TrainSettings(DataSettings, ScoreSettings):
    output_dir: Location | None = None
    method: str = "dtsc"
    method_args: dict[str, Any] = {}
    method_defaults: dict[str, dict[str, Any]] = {}
    safeguard: bool | None = None
    ensemble: bool = False
    preset: str | None = None
    presets: dict[str, dict[str, Any]] = {}
    demo: Literal["brain", "chest", "skin"] | None = None

    backbone: str = "resnet18"
    volumes: Literal["inflate", "slices"] = "slices"
    pretrained: bool = True
    weights: Location | None = None
    image_size: Annotated[int, Field(ge=8, le=4096)] | list[Annotated[int, Field(ge=2, le=4096)]] = 96

    max_epochs: Count | None = None
    max_steps: Count | None = None
    max_minutes: Positive | None = None
    labeled_batch: Count = 16
    unlabeled_batch: Count = 48
    balance: bool | Share = True
    start_at_prevalence: bool = False
    freeze: ShareOrStages = 0.0
    learning_rate: Positive = 1e-3
    limit_rate: bool = True
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    cosine: bool = True
    validations: Count | None = None
    fold_steps: Count | None = None
    patience: Count | None = None
    plateau: Count | None = None
    amp: bool = True
    fast_gpu: bool = False

    checkpoint_minutes: Annotated[float, Field(ge=0)] = 2
    coverage: Annotated[float, Field(gt=0.5, lt=1)] = 0.9
    score_test: bool = True
    shareable_report: bool = False

    @property
    def is_demo(self) -> bool:
        return self.dataset_dir is None and not self.labels

    @property
    def trained_model(self) -> str | None:
        """The run or export that is fine-tuned, if `weights` names one."""
        return self.weights if self.weights and is_trained_model(self.weights) else None

    @property
    def architecture(self) -> Architecture | None:
        """That of a backbone from Hugging Face or from a folder. A model that is fine-tuned brings its own."""
        stored = trained_network(self.trained_model) if self.trained_model else {}
        if as_typed(stored.get("backbone")) == self.backbone:
            return architecture_for(self.backbone, None, stored.get("architecture"))
        return look_up(self.backbone)

    @property
    def backbone_weights(self) -> str | None:
        """What `Classifier` starts its backbone from. A trained model is loaded later, into the whole network."""
        if self.trained_model:
            return None
        return self.weights or ("pretrained" if self.pretrained else None)
