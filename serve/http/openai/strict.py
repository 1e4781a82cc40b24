# TEMPORARY
"""The base of every object in a request body. A field is honoured or refused, never ignored.

Pydantic reports every mistake in a body, at about 1 KB each. So that a refusal stays cheap, every list in a body stops
at its first bad item, a mapping is measured before its items are read, and an object stops at its first unknown key.
"""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]


class Strict(BaseModel):
    """A null field counts as absent, as in OpenAI's API. Within a JSON schema it stays, since it means something."""

    model_config = ConfigDict(extra="forbid", strict=True)

    # Keys that cannot change the output, and are dropped.
    inert: ClassVar[frozenset[str]] = frozenset()
    # Keys that are not implemented, with the values at which they would change nothing.
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("must be an object")
        known, declared = {}, {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in values.items():
            if value is None:
                continue
            if key in declared:
                known[key] = value
            elif key not in cls.inert and not (key in cls.neutral and without_nulls(value) in cls.neutral[key]):
                raise PydanticCustomError("unsupported", "is not supported", {"key": key[:100]})
        return known


def without_nulls(value: Any) -> Any:
    """Drops the null fields of objects, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
