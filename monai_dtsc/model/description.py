"""What model.json holds. Nothing in it is about a single case."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict

from monai_dtsc.tasks import TASKS

# The keys that inference takes over from training.
READING = {"sequences", "channel", "decoder", "spatial_dims", "label_pattern", "label_separator", "classes"}


def _known_task(name: str) -> str:
    if name not in TASKS:
        raise ValueError(f"the task must be one of {', '.join(TASKS)}")
    return name


def _reading_only(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key in READING}


class Description(BaseModel):
    model_config = ConfigDict(extra="forbid")

    task: Annotated[str, AfterValidator(_known_task)]
    classes: list[str]
    positive: list[str] = []
    network: dict[str, Any]  # a config entry; an `Ensemble` if the model has several members
    feature_layer: str | None
    preprocess: dict[str, Any]  # the arguments of `Preprocess`
    transforms: list[dict[str, Any]] = []  # config entries of the steps after it
    reading: Annotated[dict[str, Any], AfterValidator(_reading_only)]
    demonstration: bool = False
    leaky: bool = False
