"""The engine's output and logprobs in OpenAI's format, either as a whole reply or as the chunks of a stream."""

from __future__ import annotations

import functools
import itertools
import math
import re
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..chat.parser import MessageParser, MessageParts
from ..request import Output, Request, TokenLogprob
from ..scheduling.reply import NAN_LOGITS
from .bodies import ChatBody, GenerationBody
from .errors import ApiError
from .prompts import EncodedBody

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]
LOWEST_LOGPROB = -9999.0  # This stands in for minus infinity, which JSON lacks.


class ReplyFormatter:
    """The formatter of one HTTP request's reply.

    Give it each output exactly once and in order, because it counts tokens and parses messages as it goes.
    """

    def __init__(
        self,
        encoded: EncodedBody,
        requests: Sequence[Request],
        model: str,
        request_id: str,
        token_bytes: TokenBytes,
        shows_cache_hits: bool,
    ) -> None:
        """Without `shows_cache_hits`, cached_tokens is 0, since a hit confirms a guess at another request's prompt."""
        self._shows_cache_hits = shows_cache_hits
        body: GenerationBody = encoded.body
        self._body, self._encoded, self._requests, self._token_bytes = body, encoded, requests, token_bytes
        self._is_chat = isinstance(body, ChatBody)
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._envelope = {"id": f"{prefix}-{request_id}", "object": kind, "created": int(time.time()), "model": model}
        self._completion_tokens = 0
        self._text_lengths, self._cached_tokens = [0] * len(requests), [0] * len(requests)
        self._opened: set[int] = set()  # These choices have already had an output.
        self._parsers: dict[int, MessageParser] = {}

    def whole(self, outputs: Sequence[Output]) -> Json:
        choices = [self._choice(index, output) for index, output in enumerate(outputs)]
        prompt_fields = self._prompt_fields(0, outputs[0]) if self._is_chat else {}
        return self._envelope | {"choices": choices, "usage": self.usage()} | prompt_fields

    def chunks(self, index: int, delta: Output) -> list[Json]:
        """Return the chunks for a delta of choice `index`. In a chat, a chunk with the role precedes the first one."""
        chunks = []
        if self._is_chat and index not in self._opened:
            role = {"role": "assistant", "content": ""}
            opening = self._chunk({"index": index, "delta": role, "logprobs": None, "finish_reason": None})
            chunks.append(opening | self._prompt_fields(index, delta))
        chunks.append(self._chunk(self._choice(index, delta)))
        return chunks

    def skip(self, output: Output) -> None:
        """Count the tokens of an output that nobody is left to read."""
        self._completion_tokens += len(output.token_ids)

    def closing_chunks(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [self._envelope | {"choices": [], "usage": self.usage()}]

    def usage(self) -> Json:
        """Return the token counts so far. Each prompt counts once, however many choices it has."""
        prompt_tokens = sum(len(request.prompt) for request in self._requests[:: self._body.n])
        cached_tokens = sum(self._cached_tokens[:: self._body.n]) if self._shows_cache_hits else 0
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _chunk(self, choice: Json) -> Json:
        chunk = self._envelope | {"choices": [choice]}
        options = self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self.usage() if options.continuous_usage_stats else None
        return chunk

    def _choice(self, index: int, output: Output) -> Json:
        self._completion_tokens += len(output.token_ids)
        self._cached_tokens[index] = output.cached_tokens
        is_first = index not in self._opened
        self._opened.add(index)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": output.finish_reason}
        choice |= (self._chat_fields if self._is_chat else self._completion_fields)(index, output, is_first)
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        if self._body.return_token_sources:
            choice["token_sources"] = [
                {"text": piece, "source": source} for piece, source in zip(output.pieces, output.sources)
            ]
        return choice

    def _chat_fields(self, index: int, output: Output, is_first: bool) -> Json:
        body = self._body
        assert isinstance(body, ChatBody)
        if is_first and self._encoded.parser_config:
            self._parsers[index] = MessageParser(self._encoded.parser_config, self._requests[index].new_stop_rule)
        parts = self._parsers[index].take(output) if self._parsers else MessageParts(content=output.text)
        echoed = self._encoded.echoes[0].text if is_first and self._encoded.echoes else ""
        message: Json = {"content": echoed + parts.content}
        if parts.reasoning and body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = parts.reasoning  # vLLM has used both names.
        if parts.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                ({"index": call_index} if body.stream else {})
                | {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
                for call_index, call in enumerate(parts.calls)
            ]
        whole_message = {"role": "assistant", **message, "refusal": None}
        fields: Json = {"delta": message} if body.stream else {"message": whole_message}
        if parts.calls and output.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            fields["logprobs"] = _chat_logprobs(output.logprobs, self._token_bytes)
        return fields

    def _completion_fields(self, index: int, output: Output, is_first: bool) -> Json:
        fields: Json = {"text": output.text} | (self._prompt_fields(index, output) if is_first else {})
        tokens, lengths = output.token_ids, list(map(len, output.pieces))
        entries: Sequence[TokenLogprob | None] = output.logprobs or []
        if is_first and self._encoded.echoes:
            echo = self._encoded.echoes[index // self._body.n]
            fields["text"] = echo.text + output.text
            if output.prompt_logprobs is not None:
                tokens, lengths = [*self._requests[index].prompt, *tokens], [*echo.token_lengths, *lengths]
                entries = [*output.prompt_logprobs, *entries]
        if (count := self._body.alternatives()) is not None:
            *offsets, self._text_lengths[index] = itertools.accumulate(lengths, initial=self._text_lengths[index])
            fields["logprobs"] = _completion_logprobs(tokens, entries, offsets, count, self._token_bytes)
        return fields

    def _prompt_fields(self, index: int, first_output: Output) -> Json:
        """Return vLLM's fields that describe the prompt. A chat has them once, and a completion in each choice."""
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = self._requests[index].prompt
        if (count := self._body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = _prompt_logprobs(first_output.prompt_logprobs or (), count, self._token_bytes)
        return fields


def token_bytes_of(tokenizer: Any) -> TokenBytes:
    """Return a function that gives a token's bytes. Decoding would lose bytes that are only part of a character."""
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


def _chat_logprobs(entries: Sequence[TokenLogprob], token_bytes: TokenBytes) -> Json:
    def describe(token: int, logprob: float) -> Json:
        data = token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": _finite(logprob), "bytes": list(data)}

    def with_alternatives(entry: TokenLogprob) -> Json:
        alternatives = [describe(token, logprob) for token, logprob in entry.top.items()]
        return describe(entry.token_id, entry.logprob) | {"top_logprobs": alternatives}

    return {"content": [with_alternatives(entry) for entry in entries]}


def _completion_logprobs(
    tokens: Sequence[int],
    entries: Sequence[TokenLogprob | None],
    offsets: list[int],
    count: int,
    token_bytes: TokenBytes,
) -> Json:
    """Format a completion's logprobs, with `count` alternatives per token. An echoed prompt's first token has none."""

    def name(token: int) -> str:
        return token_bytes(token).decode(errors="backslashreplace")

    def alternatives(entry: TokenLogprob) -> dict[str, float]:
        """Key each token by its text. If two have the same text, the reply's own or else the likelier one keeps it."""
        logprobs, keys = _likeliest_and_own(entry, count), {entry.token_id: name(entry.token_id)}
        for token in logprobs:
            if token not in keys:
                keys[token] = f"token_id:{token}" if name(token) in keys.values() else name(token)
        return {keys[token]: logprob for token, logprob in logprobs.items()}

    return {
        "tokens": [name(token) for token in tokens],
        "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
        "top_logprobs": [entry and alternatives(entry) for entry in entries],
        "text_offset": offsets,
    }


def _prompt_logprobs(entries: Sequence[TokenLogprob | None], count: int, token_bytes: TokenBytes) -> list[Json | None]:
    """Format a prompt's logprobs as vLLM does.

    At each position the prompt's own token comes first. Its rank is null if it is not among the `count` likeliest.
    """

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
    return {token: _finite(logprob) for token, logprob in pairs}


def _finite(logprob: float) -> float:
    if not logprob < math.inf:  # NaN fails every comparison.
        raise ApiError(500, NAN_LOGITS)
    return max(logprob, LOWEST_LOGPROB)
