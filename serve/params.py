"""Per-request settings, and how the fields of any settings are declared and checked."""

# ruff: noqa: RUF009 (the calls in the defaults return dataclass fields)
# No `from __future__ import annotations` here or in options.py: huggingface_hub skips types that are strings.
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self, SupportsInt

from ..base.errors import UserError
from .grammar.spec import check_spec

if TYPE_CHECKING:
    Integer = int
    Number = float
    Switch = bool
    Strings = Sequence[str]
    Integers = Sequence[int]
    Biases = Mapping[int, float]
    Spec = Mapping[str, Any]
else:  # what is checked, so that NumPy's numbers, truth values and arrays pass
    Integer, Number, Switch = Integral, Real, bool | None | SupportsInt
    Strings, Integers, Biases, Spec = Collection, Collection, Mapping, Mapping

MAX_LOGPROBS = 20
DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def setting(default: Any, expected: str, accepts: Callable[[Any], bool] = lambda _: True) -> Any:
    """A field for `check_fields`. A value has the field's type, and is None or one that `accepts` holds for."""

    def validator(value: Any) -> None:
        if value is not None and not accepts(value):
            raise ValueError(expected)

    return field(default=default, metadata={"validator": validator, "expected": expected})


def number(default: float | None, low: float, high: float = math.inf, *, whole: bool = False) -> Any:
    return setting(default, _describe_range(low, high, whole), lambda value: _is_within(value, low, high))


def switch(default: bool) -> Any:
    return setting(default, "True or False")


def check_fields(settings: Any) -> None:
    """Refuse the first field of a frozen dataclass that does not fit its declaration."""
    from huggingface_hub.errors import StrictDataclassFieldValidationError

    checked: Any = object.__new__(_strict_copy(settings.__class__))
    for item in fields(settings):
        value = getattr(settings, item.name)
        if value is item.default:
            continue
        try:
            setattr(checked, item.name, value)
        except StrictDataclassFieldValidationError:
            raise UserError(f"{item.name} must be {item.metadata['expected']}, not {value!r:.60}.") from None


@functools.cache
def _strict_copy(frozen: type) -> type:
    """`strict` checks assignments, and a frozen dataclass makes none, so it is given a mutable copy of the class."""
    from huggingface_hub.dataclasses import strict

    declarations = [(item.name, item.type, field(metadata=item.metadata)) for item in fields(frozen)]
    return strict(make_dataclass(frozen.__name__, declarations))


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """For an argument that is no field, or whose range depends on another: refuse all but None and such a number."""
    if value is None:
        return
    if not isinstance(value, Integral if whole else Real) or not _is_within(value, low, high):
        raise UserError(f"{name} must be {_describe_range(low, high, whole)}, not {value!r:.60}.")


def _is_within(value: Any, low: float, high: float) -> bool:
    return not isinstance(value, bool) and low <= value <= high


def _describe_range(low: float, high: float, whole: bool) -> str:
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    return f"{'an integer' if whole else 'a number'} {span}"


def _are_stop_strings(stop: str | Strings) -> bool:
    strings = [stop] if isinstance(stop, str) else stop
    return all(isinstance(string, str) and string for string in strings)


@dataclass(frozen=True)
class SamplingParams:
    """Fields left at None follow the model's generation_config.json, then OpenAI's defaults."""

    temperature: Number | None = number(None, 0, 100)
    top_p: Number | None = number(None, 0, 1)
    top_k: Integer | None = number(None, -1, 2**31 - 1, whole=True)  # 0 and -1 keep every token
    min_p: Number | None = number(None, 0, 1)
    seed: Integer | None = number(None, -(2**63), 2**64 - 1, whole=True)
    # None is the room left. 0 only scores the prompt, and so needs prompt_logprobs.
    max_tokens: Integer | None = setting(None, "an integer of at least 1", lambda value: _is_within(value, 0, math.inf))
    min_tokens: Integer = number(0, 0, 2**31 - 1, whole=True)
    stop: str | Strings | None = setting(None, "a string or a list of strings, none of them empty", _are_stop_strings)
    stop_token_ids: Integers | None = setting(None, "a list of token ids")
    ignore_eos: Switch = switch(False)
    repetition_penalty: Number | None = number(None, 0.01, 100)
    presence_penalty: Number = number(0.0, -2, 2)
    frequency_penalty: Number = number(0.0, -2, 2)
    logit_bias: Biases | None = setting(None, "a mapping from token ids to numbers")
    # How many alternatives to list beside each emitted token's logprob.
    logprobs: Integer | None = number(None, 0, MAX_LOGPROBS, whole=True)
    prompt_logprobs: Integer | None = number(None, 0, MAX_LOGPROBS, whole=True)  # the same, for the prompt's tokens
    # One of json, regex, choice, json_object and grammar; and perhaps after, a marker up to which the text is free.
    structured_outputs: Spec | None = setting(None, "a mapping such as {'json': schema}")
    # Only requests with the same salt share cached KV, grammars and earlier replies.
    cache_salt: str | None = setting(None, "a string that is not empty", bool)

    def __post_init__(self) -> None:
        for name in ("min_tokens", "presence_penalty", "frequency_penalty"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, 0)
        check_fields(self)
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
        """Names the part of each cache that the request may use."""
        return hashlib.blake2s((self.cache_salt or "").encode(errors="surrogatepass")).digest()

    @property
    def adjusts_logits(self) -> bool:
        penalised = self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        return bool(penalised or self.logit_bias or self.min_tokens)

    def resolved(self, generation_config: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = DEFAULTS | {
            key: generation_config[key] for key in DEFAULTS if generation_config.get(key) is not None
        }
        if generation_config.get("do_sample") is False:
            values["temperature"] = 0.0
        return replace(self, **{key: value for key, value in values.items() if getattr(self, key) is None})
