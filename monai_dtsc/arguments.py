"""The kinds of value that keys and methods take, and the one check of them."""

from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from monai_dtsc.errors import InputError

Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]


def checked(name: str, kind: Any, value: Any) -> Any:
    """`value` as a `kind`: from a command line, false arrives as text."""
    try:
        return TypeAdapter(kind, config={"arbitrary_types_allowed": True}).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{name} cannot be {value!r}: {error.errors()[0]['msg']}.") from None
