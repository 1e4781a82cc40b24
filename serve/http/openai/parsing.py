"""A body's bytes to JSON values, at a cost in proportion to the bytes."""

from __future__ import annotations

import json
import math
import re
from typing import Any

import numpy as np

from .errors import ApiError

MAX_NESTING = 32
MAX_ITEMS = 200_000  # strings, keys, arrays and objects; each takes some 30 times its shortest spelling in memory
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], dtype=np.int8)


def parse_json(body: bytes) -> dict[str, Any]:
    check_outline(body)
    try:
        text = body.decode("utf-8-sig")
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(value, ensure_ascii=False).encode()  # fails on one that is not half of a pair
    except UnicodeError:
        raise ApiError(400, "the request body is not valid Unicode.") from None
    except ValueError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the request body must be a JSON object.")
    return value


def check_outline(body: bytes) -> None:
    """Refuse a body that is too deep or has too many items, from its quotes and brackets, before any item is built.

    body        {"a[": [1, {}]}
    marks       {"["[{}]}
    brackets    {   [{}]}    those that an even number of quotes precedes
    depth       1   23210    so it is 3 deep, with 4 items: a string and three opening brackets
    """
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_MARKS), dtype=np.uint8)
    is_quote = marks == ord('"')
    in_string = np.logical_xor.accumulate(is_quote)
    brackets = marks[~(in_string | is_quote)]
    # Within the limit on items there are no more brackets than this, which bounds the memory for their depths.
    depths = _DEPTH_CHANGE[brackets[: 2 * MAX_ITEMS + 1]].cumsum()
    if depths.max(initial=0) > MAX_NESTING:
        raise ApiError(400, f"the request body is nested deeper than the limit of {MAX_NESTING}.")
    if (np.count_nonzero(is_quote) + len(brackets)) // 2 > MAX_ITEMS:
        raise ApiError(400, f"the request body has more than the limit of {MAX_ITEMS} strings, arrays and objects.")


def _finite(numeral: str) -> float:
    number = float(numeral)
    if not math.isfinite(number):
        raise ValueError(f"{numeral[:40]} is not a finite number")
    return number
