"""The keys that say where the data is and how to read and split it. docs/data.md describes each."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from monai_dtsc.arguments import Count
from monai_dtsc.errors import InputError, unknown
from monai_dtsc.io.scan import DECODER
from monai_dtsc.transforms.preprocess import WINDOWS


def as_typed(value: Any) -> Any:
    """MONAI turns every # in a config into ::, and the command line gives null as text."""
    if isinstance(value, dict):
        return {key: as_typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_typed, value))
    if isinstance(value, str):
        return None if value == "null" else value.replace("::", "#")
    return value


def _listed(value: Any) -> list[Any]:
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [str(each) if isinstance(each, Path) else each for each in values]


def _absolute(path: str) -> str:
    if not path.strip():
        raise ValueError("a path cannot be empty")
    return str(Path(path).expanduser().absolute())


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from error
    return text


def _window(value: Any) -> Any:
    if isinstance(value, str) and value not in ("auto", "none"):
        if value not in WINDOWS:
            raise ValueError(f"give auto, none, {', '.join(WINDOWS)} or [low, high]")
        return WINDOWS[value]
    if isinstance(value, list | tuple) and (len(value) != 2 or value[0] >= value[1]):
        raise ValueError("give [low, high]")
    return value


Location = Annotated[str, BeforeValidator(lambda path: str(path)), AfterValidator(_absolute)]
Texts = Annotated[list[str], BeforeValidator(_listed)]
Tables = Annotated[
    list[Location],
    BeforeValidator(
        lambda value: _listed(value.split(",") if isinstance(value, str) and not Path(value).exists() else value)
    ),
]
Pattern = Annotated[str, AfterValidator(_pattern)]
Fraction = Annotated[float, Field(gt=0, le=1)]


class Keys(BaseModel):
    """A set of keys, checked as a whole. Text such as "false" means what it says."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, protected_namespaces=())

    @classmethod
    def of(cls, keys: Mapping[str, Any]) -> Self:
        for key in keys.keys() - cls.model_fields.keys():
            raise unknown("key", key, cls.model_fields)
        try:
            return cls(**{key: value for key, value in as_typed(dict(keys)).items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            name, reason = first["loc"][0], first["msg"].removeprefix("Value error, ")
            raise InputError(f"Key {name} cannot be {keys.get(str(name))!r}: {reason}.") from None


class ReadSettings(Keys):
    """What training, inference and `check` share."""

    dataset_dir: Location | None = None
    labels: Tables = []
    image_column: str | None = None
    label_column: Texts = []
    patient_column: str | None = None
    split_column: str | None = None
    reader_column: str | None = None
    match_tag: str | None = None
    label_separator: Annotated[str, Field(min_length=1)] = "|"
    multi_label: bool | None = None
    blank: Literal["auto", "absent", "unknown"] = "auto"
    uncertain: Literal["unknown", "absent", "present"] = "unknown"
    disagreement: Literal["majority", "any", "all", "unknown"] | None = None
    label_pattern: Pattern | None = None
    patient_pattern: Pattern | None = None
    classes: dict[str, str | None] = {}
    include: Texts = []
    exclude: Texts = []
    sequences: Texts = []
    channel: Annotated[int, Field(ge=0)] | Literal["all"] | None = None
    spatial_dims: Annotated[int, Field(ge=2, le=3)] | None = None
    allow_mixed: bool = False
    decoder: Annotated[int, Field(ge=1, le=DECODER)] = DECODER
    workers: Annotated[int, Field(ge=0)] | None = None


class DataSettings(ReadSettings):
    cache_dir: Location | None = None
    skip_unreadable: bool = False
    window: Annotated[Literal["auto", "none"] | tuple[float, float], BeforeValidator(_window)] = "auto"
    channels: Count | None = None
    keep_slices: bool = False
    many_classes: bool = False
    resplit: bool = False
    val_as_test: bool = False
    allow_leaks: bool = False
    cross_fit: bool | None = None
    val_size: Annotated[float, Field(ge=0, lt=1)] | None = None
    test_size: Annotated[float, Field(ge=0, lt=1)] | None = None
    halve_val: bool = True
    groups_from: Location | None = None
    min_val_cases: Annotated[int, Field(ge=0)] = 0
    split_seed: Annotated[int, Field(ge=0)] = 0
    seed: Annotated[int, Field(ge=0)] = 0
    label_fraction: Fraction = 1.0
    val_fraction: Fraction = 1.0
    mismatch: Literal["DM-3311", "DM-1133", "DM-1313"] | None = None
    mismatch_classes: Texts = []
    more_labels: Tables = []
    folds: Annotated[int, Field(ge=2)] | None = None
    fold_column: str | None = None
    fold: Annotated[int, Field(ge=0)] | None = None
