"""The strict model and the field types that files and request bodies are validated with."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _lower(value: object) -> object:
    if isinstance(value, str):
        return value.strip().lower().removeprefix("torch.")
    return value


def _whole(value: object) -> object:
    """JSON has one number type, so 2e9 and 4096.0 are integers."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def listed(value: object) -> object:
    """One text stands for a list of it."""
    return [value] if isinstance(value, str) else value


AnyCase = BeforeValidator(_lower)
Whole = BeforeValidator(_whole)  # Last in an annotation, or the JSON Schema loses the bounds.
Integer = Annotated[int, Whole]
Count = Annotated[int, Field(ge=1, lt=2**31), Whole]
Text = Annotated[str, Field(min_length=1)]


class StrictModel(BaseModel):
    """A frozen record that refuses unknown keys and converts no value to another type."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )
