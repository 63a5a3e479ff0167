"""The keys of train.json and inference.json. docs/training.md and docs/inference.md describe each."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field

from monai_dtsc.arguments import Count, Positive, Share
from monai_dtsc.data.settings import DataSettings, Location, ReadSettings, Texts
from monai_dtsc.errors import InputError, unknown
from monai_dtsc.model.files import trained_architecture


class ScoreSettings(ReadSettings):
    device: str | None = None
    score_by: Literal["case", "patient"] = "case"
    breakdown: Texts = []

    def chosen_device(self) -> torch.device:
        try:
            device = torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"device '{self.device}' is not available here. Give cpu, cuda or cuda:N.") from error
        return device


class InferenceSettings(ScoreSettings):
    model_dir: Location | None = None
    output_dir: Location | None = None
    explain: Annotated[int, Field(ge=0, le=500)] = 0


class TrainSettings(DataSettings, ScoreSettings):
    output_dir: Location | None = None
    method: str = "dtsc"
    method_args: dict[str, Any] = {}
    method_defaults: dict[str, dict[str, Any]] = {}
    safeguard: bool | None = None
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
    freeze: Annotated[float, Field(ge=0, lt=1)] = 0
    learning_rate: Positive = 1e-3
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    cosine: bool = True
    validations: Count | None = None
    patience: Count | None = None
    plateau: Count | None = None
    amp: bool = True
    fast_gpu: bool = False

    checkpoint_minutes: Annotated[float, Field(ge=0)] = 2
    coverage: Annotated[float, Field(gt=0.5, lt=1)] = 0.9
    score_test: bool = True
    shareable_report: bool = False

    @classmethod
    def of_bundle(cls, config: dict[str, Any], keys: dict[str, Any]) -> Self:
        return cls.of({key: value for key, value in config.items() if key in cls.model_fields} | keys)

    @property
    def is_demo(self) -> bool:
        return self.dataset_dir is None and not self.labels

    @property
    def first_weights(self) -> str | None:
        return self.weights or ("pretrained" if self.pretrained else None)

    def _preset(self, name: str) -> dict[str, Any]:
        if name not in self.presets:
            raise unknown("preset", name, self.presets)
        return dict(self.presets[name])

    def with_preset(self, dims: int) -> Self:
        """The preset's values, for the keys that the user left alone.

        A preset that names another as "otherwise" is only for its own pretrained backbone in 2D.
        """
        name = self.preset or ("best" if self.chosen_device().type == "cuda" else "quick")
        given = {key: getattr(self, key) for key in self.model_fields_set}
        values = self._preset(name)
        if other := values.pop("otherwise", None):
            if self.weights:  # they are for a backbone: a trained model's own, or else the other preset's
                given = {"backbone": self._preset(other).get("backbone")} | trained_architecture(self.weights) | given
            suited = dims == 2 and self.pretrained and given.get("backbone") in (None, values.get("backbone"))
            values = values if suited and (self.preset or not self.is_demo) else self._preset(other)
        values |= values.pop("3d", {}) if dims == 3 else {}
        values.pop("3d", None)
        if self.is_demo and not self.preset:
            values |= {"backbone": "small", "image_size": 64 if dims == 2 else 32, "max_steps": 300}
            values |= {"learning_rate": 3e-3, "labeled_batch": 8, "unlabeled_batch": 16, "validations": 5}
        if self.max_epochs or self.max_steps or self.max_minutes:
            values |= {"max_epochs": None, "max_steps": None}
        return self.of({"safeguard": self.method == "dtsc_plus", **values, **given, "preset": name})
