"""Logprobs in OpenAI's two shapes, and those of a prompt in vLLM's."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ...request import TokenLogprob

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]
LOWEST_LOGPROB = -9999.0  # JSON has no -inf


def token_bytes_of(tokenizer: Any) -> TokenBytes:
    """A token's own bytes, which decoding loses when they are only part of a character."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_byte_level = "ByteLevel" in str(getattr(backend, "decoder", ""))
    byte_of_char = {char: byte for byte, char in bytes_to_unicode().items()}
    added = set(tokenizer.get_added_vocab())

    @functools.cache
    def token_bytes(token: int) -> bytes:
        name = tokenizer.convert_ids_to_tokens(token) or ""
        if name in added:
            return name.encode()
        if is_byte_level and all(char in byte_of_char for char in name):
            return bytes(byte_of_char[char] for char in name)
        if fallback_byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(fallback_byte[1])
        return name.replace("▁", " ").encode()

    return token_bytes


def chat_logprobs(entries: Sequence[TokenLogprob], token_bytes: TokenBytes) -> Json:
    def describe(token: int, logprob: float) -> Json:
        data = token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}

    def with_alternatives(entry: TokenLogprob) -> Json:
        alternatives = [describe(token, logprob) for token, logprob in entry.top.items()]
        return describe(entry.token_id, entry.logprob) | {"top_logprobs": alternatives}

    return {"content": [with_alternatives(entry) for entry in entries]}


def completion_logprobs(
    tokens: Sequence[int],
    entries: Sequence[TokenLogprob | None],
    offsets: list[int],
    count: int,
    token_bytes: TokenBytes,
) -> Json:
    """With `count` alternatives a token. The first token of an echoed prompt has no entry."""

    def name(token: int) -> str:
        return token_bytes(token).decode(errors="backslashreplace")  # distinct bytes keep distinct keys

    def alternatives(entry: TokenLogprob) -> dict[str, float]:
        return {name(token): logprob for token, logprob in _likeliest_and_own(entry, count).items()}

    return {
        "tokens": [name(token) for token in tokens],
        "token_logprobs": [entry and max(entry.logprob, LOWEST_LOGPROB) for entry in entries],
        "top_logprobs": [entry and alternatives(entry) for entry in entries],
        "text_offset": offsets,
    }


def prompt_logprobs(entries: Sequence[TokenLogprob | None], count: int, token_bytes: TokenBytes) -> list[Json | None]:
    """The prompt's own token comes first. Its rank is null if it is not among the `count` likeliest."""

    def by_token_id(entry: TokenLogprob) -> Json:
        ranks = {token: rank for rank, token in enumerate(list(entry.top)[:count], 1)}
        logprobs = {entry.token_id: entry.logprob} | _likeliest_and_own(entry, count)
        return {
            str(token): {
                "logprob": logprob,
                "rank": ranks.get(token),
                "decoded_token": token_bytes(token).decode(errors="replace"),
            }
            for token, logprob in logprobs.items()
        }

    return [None if entry is None else by_token_id(entry) for entry in entries]


def _likeliest_and_own(entry: TokenLogprob, count: int) -> dict[int, float]:
    pairs = [*list(entry.top.items())[:count], (entry.token_id, entry.logprob)]
    return {token: max(logprob, LOWEST_LOGPROB) for token, logprob in pairs}
