"""What rebuilds a published encoder with nothing downloaded. It is stored in model.json, so it is plain data."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, field_validator

from monai_dtsc.errors import InputError

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def _is_plain(value: Any) -> bool:
    """Whether a value is made of numbers and single words, so that it names no path, address or config expression."""
    if isinstance(value, str):
        return re.fullmatch(r"[\w.-]*", value) is not None
    if isinstance(value, list | tuple):
        return all(_is_plain(item) for item in value)
    if isinstance(value, dict):
        return all(re.fullmatch(r"[a-zA-Z]\w*", str(key)) and _is_plain(item) for key, item in value.items())
    return value is None or isinstance(value, int | float)


class Architecture(BaseModel):
    """A network that timm or `transformers` implements, and the input that its weights expect.

    Attributes:
        library: which of the two builds it.
        name: timm's name of the architecture, or the `model_type` of `transformers`.
        arguments: timm's `model_args`, or the fields of the `transformers` configuration.
        channels: of the pictures that it was pretrained on.
        mean: is subtracted from intensities in 0..1.
        std: then divides them.
        repository: its name on Hugging Face, which is only shown. The path of a folder is not kept.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    library: Literal["timm", "transformers"]
    name: Annotated[str, Field(pattern=r"^\w[\w.]*$")]
    arguments: dict[str, Any]
    channels: Annotated[int, Field(ge=1)]
    mean: Annotated[list[FiniteFloat], Field(min_length=1)]
    std: Annotated[list[Annotated[FiniteFloat, Field(gt=0)]], Field(min_length=1)]
    repository: Annotated[str, Field(pattern=r"^\w[\w./-]*$")] | None = None

    @field_validator("arguments")
    @classmethod
    def _only_plain(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for key, value in arguments.items():
            if not _is_plain({key: value}):
                raise ValueError(f"'{key}' is not made of numbers and single words")
        return arguments

    @classmethod
    def of(cls, fields: Any, backbone: str) -> Self:
        """The checked architecture of the backbone with this name."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = "".join(f"{part}: " for part in first["loc"][:1])
            raise InputError(
                f"The description of backbone '{backbone}' cannot be used ({place}{first['msg']}). "
                "Restore it from a copy, or choose another backbone."
            ) from error
