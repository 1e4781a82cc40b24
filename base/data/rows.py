"""What all readers share: rows and their fields, and a count of the rows that are dropped.

Arrow gives all rows of a column the same type. Parquet, `save_to_disk` and the Hub's datasets therefore pad each object
with nulls for the keys of other rows, and turn 1 into 1.0 if another row has 1.5. A chat template would print all of
that, so `without_padding` undoes it in each `ArrowStruct`. Objects that come from JSON text are taken exactly.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

Row = tuple[str, Any]  # where the row was found, and its value
Fields = dict[str, Any]  # the fields of a row or a stored message, by their lower-case names


class ArrowStruct(dict[Any, Any]):
    """An object that has been through Arrow, so that its nulls may be padding and its floats may have been integers."""


class Unusable(Exception):
    """Raised to drop a row or a turn. Drops are counted by `reason`, and the first one's `detail` is shown."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.detail = detail


class Dropped(Counter[str]):
    """Counts the dropped rows and parts of rows by reason, and remembers where each reason first came up."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[str, str] = {}

    def note(self, reason: object, where: str) -> None:
        detail = reason.detail if isinstance(reason, Unusable) else ""
        self[str(reason)] += 1
        self._first.setdefault(str(reason), f"{where}: {detail:.200}" if detail else where)

    def __str__(self) -> str:
        return "; ".join(f"{count} {reason} (first: {self._first[reason]})" for reason, count in self.most_common())


def column_key(name: Any) -> str:
    return str(name).strip().lower()


def lowercase_keys(row: Mapping[Any, Any]) -> Fields:
    return {column_key(key): value for key, value in row.items()}


def from_json_text(value: Any) -> Any:
    """Parse a list or an object that a CSV cell or a string column holds as JSON. Return any other value unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        return value


def none_if_nan(value: Any) -> Any:
    """Treat NaN as null, because pandas writes NaN for an empty cell."""
    return None if isinstance(value, float) and math.isnan(value) else value


def without_nulls(value: Any) -> Any:
    """Return a copy of `value` without the null fields of its objects, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def from_arrow(value: Any) -> Any:
    """Return a copy of a value in which every object is an `ArrowStruct`."""
    if isinstance(value, Mapping):
        return ArrowStruct((key, from_arrow(item)) for key, item in value.items())
    is_nested_list = isinstance(value, list) and not (value and isinstance(value[0], int))  # Token ids are skipped.
    return [from_arrow(item) for item in value] if is_nested_list else value


def without_padding(value: Any) -> Any:
    """Undo Arrow's changes: {"city": "Oban", "days": 2.0, "zone": None} becomes {"city": "Oban", "days": 2}."""
    if isinstance(value, ArrowStruct):
        return {
            key: without_padding(item) for key, item in value.items() if item is not None or _means_null(value, key)
        }
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _means_null(schema: Mapping[Any, Any], key: Any) -> bool:
    """Return whether a null at `key` is the default of a nullable parameter, and so is not padding."""
    if key != "default":
        return False
    options = schema.get("anyOf")
    choices = [schema, *(options if isinstance(options, list) else [])]
    return any(isinstance(choice, Mapping) and "null" in str(choice.get("type")) for choice in choices)
