"""Per-request settings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from ..base.errors import UserError

MAX_LOGPROBS = 20
DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """Refuse anything but None or a finite number from `low` to `high`."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real) or not low <= value <= high:  # type: ignore[operator]
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{name} must be {'an integer' if whole else 'a number'} {span}, not {value!r:.60}.")


@dataclass(frozen=True)
class SamplingParams:
    """Fields left at None follow the model's generation_config.json, then OpenAI's defaults."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 keep every token
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None  # None: the room left
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None  # how many alternatives to list beside each emitted token's logprob

    def __post_init__(self) -> None:
        for name in ("min_tokens", "presence_penalty", "frequency_penalty"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, 0)
        check_number("temperature", self.temperature, 0, 100)
        check_number("top_p", self.top_p, 0, 1)
        check_number("top_k", self.top_k, -1, 2**31 - 1, whole=True)
        check_number("min_p", self.min_p, 0, 1)
        check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)
        check_number("max_tokens", self.max_tokens, 1, whole=True)
        check_number("min_tokens", self.min_tokens, 0, self.max_tokens or 2**31 - 1, whole=True)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("logprobs", self.logprobs, 0, MAX_LOGPROBS, whole=True)
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise UserError("stop must be a string or a list of strings, none of them empty.")
        for bias in (self.logit_bias or {}).values():
            check_number("a logit_bias value", bias, -100, 100)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def adjusts_logits(self) -> bool:
        penalised = self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        return bool(penalised or self.logit_bias or self.min_tokens)

    def resolved(self, generation_config: Mapping[str, Any]) -> SamplingParams:
        values: dict[str, Any] = DEFAULTS | {
            key: generation_config[key] for key in DEFAULTS if generation_config.get(key) is not None
        }
        if generation_config.get("do_sample") is False:
            values["temperature"] = 0.0
        return replace(self, **{key: value for key, value in values.items() if getattr(self, key) is None})
