"""How a request body is parsed and checked, at a cost that stays in proportion to its size.

Pydantic reports every mistake in a body, and each report takes about 1 KB. To keep a refusal cheap, validation stops at
the first bad item of a list and at the first unknown key of an object, and it checks a mapping's size before its items.
"""

from __future__ import annotations

import json
import math
import re
from typing import Annotated, Any, ClassVar, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from ...base.data.rows import without_nulls
from .errors import ApiError

MAX_NESTING = 32
# This counts strings, keys, arrays and objects. Once parsed, each takes about 30 times the size of its shortest JSON.
MAX_ITEMS = 200_000
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], dtype=np.int8)

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]


class StrictModel(BaseModel):
    """The base class of every object in a request body. A field that would change the output is never ignored.

    A null field counts as absent, as it does in OpenAI's API. A null inside a JSON schema is kept, since it has a
    meaning there.
    """

    model_config = ConfigDict(extra="forbid", strict=True)

    # These keys cannot change the output, so they are dropped.
    ignored_keys: ClassVar[frozenset[str]] = frozenset()
    # These keys are not implemented. Each is accepted only with the listed values, which change nothing.
    harmless_values: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("must be an object")
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        known = {}
        for key, value in values.items():
            if value is None:
                continue
            if key in declared:
                known[key] = value
            elif not cls._is_harmless(key, value):
                raise PydanticCustomError("unsupported", "is not supported", {"key": key[:100]})
        return known

    @classmethod
    def _is_harmless(cls, key: str, value: Any) -> bool:
        if key in cls.ignored_keys:
            return True
        return key in cls.harmless_values and without_nulls(value) in cls.harmless_values[key]


def parse_json(body: bytes | bytearray) -> dict[str, Any]:
    check_json_limits(body)
    try:
        text = body.decode("utf-8-sig")
        value = json.loads(text, parse_float=_finite_float, parse_constant=_finite_float)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(value, ensure_ascii=False).encode()  # This fails on a surrogate that is not part of a pair.
    except UnicodeError:
        raise ApiError(400, "the request body is not valid Unicode.") from None
    except ValueError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the request body must be a JSON object.")
    return value


def check_json_limits(body: bytes | bytearray) -> None:
    """Refuse JSON that is too deep or has too many items. Only quotes and brackets are counted, so nothing is built.

    body          {"a[": [1, {}]}
    punctuation   {"["[{}]}
    brackets      {   [{}]}    These come after an even number of quotes, so they are outside strings.
    depths        1   23210    The body is 3 deep and has 4 items: one string and three opening brackets.
    """
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    punctuation = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), dtype=np.uint8)
    is_quote = punctuation == ord('"')
    in_string = np.logical_xor.accumulate(is_quote)
    brackets = punctuation[~(in_string | is_quote)]
    # A body with more brackets than this is refused for its items anyway, and the cut bounds the memory for `depths`.
    depths = _DEPTH_CHANGE[brackets[: 2 * MAX_ITEMS + 1]].cumsum()
    if depths.max(initial=0) > MAX_NESTING:
        raise ApiError(400, f"the request body is nested deeper than the limit of {MAX_NESTING} levels.")
    if (np.count_nonzero(is_quote) + len(brackets)) // 2 > MAX_ITEMS:
        raise ApiError(400, f"the request body has more than the limit of {MAX_ITEMS} strings, arrays and objects.")


def _finite_float(numeral: str) -> float:
    number = float(numeral)
    if not math.isfinite(number):
        raise ValueError(f"{numeral[:40]} is not a finite number")
    return number
