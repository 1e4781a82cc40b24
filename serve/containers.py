"""Prompts in the containers that Python users hold them in: lists, arrays, tensors and a tokenizer's output."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from numbers import Number
from typing import Any

from ..base.errors import UserError

_KINDS = "a string, token ids, a tokenizer's output, or {'prompt': ...} or {'prompt_token_ids': ...}"


def unpack_prompts(given: Any) -> list[str | list[Any]]:
    """One prompt or several, each as a string or a list. The ids in a list are not checked here."""
    unpacked = _unpack(given)
    if isinstance(unpacked, str) or _holds_ids(unpacked):
        return [unpacked]
    return [unpack_prompt(prompt) for prompt in unpacked]


def unpack_prompt(given: Any) -> str | list[Any]:
    unpacked = _unpack(given)
    if isinstance(unpacked, str) or not unpacked or _holds_ids(unpacked):
        return unpacked
    if len(unpacked) == 1:  # a batch of one, as from return_tensors="pt"
        return unpack_prompt(unpacked[0])
    raise UserError(f"{given!r:.60} is not one prompt. A prompt is {_KINDS}.")


def _holds_ids(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], Number)


def _unpack(given: Any) -> str | list[Any]:
    if isinstance(given, str):
        return given
    if isinstance(given, Mapping):
        return _unpack_mapping(given)
    if isinstance(given, bytes | bytearray | Set) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise UserError(f"{given!r:.60} is not a prompt. A prompt is {_KINDS}.")
    items = given.tolist() if hasattr(given, "tolist") else given
    return [item.item() if getattr(item, "ndim", None) == 0 else item for item in items]


def _unpack_mapping(given: Mapping[Any, Any]) -> str | list[Any]:
    if given.keys() in ({"prompt"}, {"prompt_token_ids"}):  # vLLM's
        return _unpack(*given.values())
    if "role" in given:
        raise UserError("a message is not a prompt. Give conversations to chat(), or to stream().")
    if "input_ids" not in given:
        raise UserError(f"a mapping with the keys {list(given)!r:.60} is not a prompt. A prompt is {_KINDS}.")
    rows = unpack_prompts(given["input_ids"])
    if given.get("attention_mask") is None:
        return rows
    masks = unpack_prompts(given["attention_mask"])
    if list(map(len, masks)) != list(map(len, rows)):
        raise UserError("attention_mask and input_ids differ in shape.")
    return [[token for token, is_real in zip(row, mask) if is_real] for row, mask in zip(rows, masks)]
