"""Lengths of time, as people write and read them."""

from __future__ import annotations

import re
from typing import Any

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*([smhd])\s*")


def parse_duration(value: Any) -> Any:
    """The seconds in "90s", "20m" or "1h30m". A number is seconds already, but a bare "20" as text is ambiguous."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if not text or _PART.sub("", text):
        raise ValueError("give it with a unit, as in 90s, 20m or 2h")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in _PART.findall(text))


def in_words(seconds: float) -> str:
    """Rounded to what an estimate can tell: "40 seconds", "12 minutes", "3.5 hours"."""
    if seconds < 100:
        return f"{max(2, round(seconds))} seconds"
    if seconds < 100 * 60:
        return f"{round(seconds / 60)} minutes"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 86400:.1f} days"
