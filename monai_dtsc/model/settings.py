"""The keys for deciding, scoring and predicting. docs/inference.md describes each."""

from typing import Annotated, Literal

import torch
from pydantic import Field

from monai_dtsc.arguments import Positive
from monai_dtsc.data.settings import Location, ReadSettings, Texts
from monai_dtsc.errors import InputError

Rate = Annotated[float, Field(gt=0, lt=1)]


class ScoreSettings(ReadSettings):
    """What training and inference share."""

    device: str | None = None
    trust_code: bool = False
    positive: Texts = []
    sensitivity: Rate | dict[str, Rate] | None = None
    specificity: Rate | dict[str, Rate] | None = None
    prevalence: Rate | dict[str, Positive] | list[Positive] | Literal["estimate"] | None = None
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
