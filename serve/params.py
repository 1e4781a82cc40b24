"""The settings of one request."""

# ruff: noqa: RUF009 (the calls in the defaults return dataclass fields)
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ..base.errors import UserError
from .grammar.spec import check_spec
from .settings import (
    Biases,
    Integer,
    Integers,
    Number,
    Spec,
    Strings,
    Switch,
    check_fields,
    check_number,
    is_within,
    number,
    setting,
    switch,
)  # fmt: skip

MAX_LOGPROBS = 20
DEFAULTS = {
    "temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0,
    "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0,
}  # fmt: skip


def _are_stop_strings(stop: str | Strings) -> bool:
    strings = [stop] if isinstance(stop, str) else stop
    return all(isinstance(string, str) and string for string in strings)


@dataclass(frozen=True)
class SamplingParams:
    """How a reply is sampled and when it stops.

    A field that is left at None follows the model's generation_config.json, and otherwise OpenAI's default.
    """

    temperature: Number | None = number(None, 0, 100)
    top_p: Number | None = number(None, 0, 1)
    top_k: Integer | None = number(None, -1, 2**31 - 1, whole=True)  # 0 and -1 keep every token
    min_p: Number | None = number(None, 0, 1)
    seed: Integer | None = number(None, -(2**63), 2**64 - 1, whole=True)
    # None allows as many tokens as the context has room for. 0 only scores the prompt, so it needs prompt_logprobs.
    max_tokens: Integer | None = setting(None, "an integer of at least 1", lambda value: is_within(value, 0, math.inf))
    min_tokens: Integer = number(0, 0, 2**31 - 1, whole=True)
    stop: str | Strings | None = setting(None, "a string or a list of strings, none of them empty", _are_stop_strings)
    stop_token_ids: Integers | None = setting(None, "a list of token ids")
    ignore_eos: Switch = switch(False)
    repetition_penalty: Number | None = number(None, 0.01, 100)
    presence_penalty: Number | None = number(None, -2, 2)
    frequency_penalty: Number | None = number(None, -2, 2)
    logit_bias: Biases | None = setting(None, "a mapping from token ids to numbers")
    # These two say how many alternatives to list beside the logprob of each token of the reply and of the prompt.
    logprobs: Integer | None = number(None, 0, MAX_LOGPROBS, whole=True)
    prompt_logprobs: Integer | None = number(None, 0, MAX_LOGPROBS, whole=True)
    # This has one of the keys json, regex, choice, json_object and grammar. The optional key "after" gives a marker,
    # and the text is unconstrained until that marker has been generated.
    structured_outputs: Spec | None = setting(None, "a mapping such as {'json': schema}")
    # Only requests with the same salt share cached KV, grammars and earlier replies.
    cache_salt: str | None = setting(None, "a string that is not empty", bool)
    suppress_tokens: Integers | None = setting(None, "a list of token ids")  # these are never sampled

    def __post_init__(self) -> None:
        if self.min_tokens is None:
            object.__setattr__(self, "min_tokens", 0)
        check_fields(self)
        if self.suppress_tokens is not None:  # an array has no truth value
            object.__setattr__(self, "suppress_tokens", tuple(self.suppress_tokens))
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise UserError("max_tokens must be an integer of at least 1, not 0, unless prompt_logprobs is set.")
        if self.structured_outputs is not None:
            check_spec(self.structured_outputs)
        if self.max_tokens is not None:
            check_number("min_tokens", self.min_tokens, 0, self.max_tokens, whole=True)
        for bias in (self.logit_bias or {}).values():
            check_number("a logit_bias value", bias, -100, 100)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def partition(self) -> bytes:
        """Return the key of the part of each cache that the request may use."""
        return hashlib.blake2s((self.cache_salt or "").encode(errors="surrogatepass")).digest()

    @property
    def adjusts_logits(self) -> bool:
        penalized = self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        return bool(penalized or self.logit_bias or self.min_tokens or self.suppress_tokens)

    def resolved(self, generation_config: Mapping[str, Any]) -> Self:
        """Return a copy in which the sampling settings that were None have their defaults."""
        values: dict[str, Any] = DEFAULTS | {
            key: generation_config[key] for key in DEFAULTS if generation_config.get(key) is not None
        }
        if generation_config.get("do_sample") is False:
            values["temperature"] = 0.0
        return replace(self, **{key: value for key, value in values.items() if getattr(self, key) is None})
