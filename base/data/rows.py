"""What all readers share: rows and their fields, and a count of the rows that are dropped.

Arrow gives all rows of a column the same type. Parquet, `save_to_disk` and JSON exported from them therefore pad each
object with nulls for the keys of other rows, and turn 1 into 1.0 if another row has 1.5. A chat template would print
all of that, so `without_padding` undoes it. A value stored as a JSON string is safe from Arrow, and is taken exactly.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

Row = tuple[str, Any]  # where the row was found, and its value
Fields = dict[str, Any]  # the fields of a row or a stored message, by their lower-case names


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


def without_padding(value: Any) -> Any:
    """Undo Arrow's changes: {"city": "Oban", "days": 2.0, "zone": None} becomes {"city": "Oban", "days": 2}."""
    if isinstance(value, Mapping):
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
