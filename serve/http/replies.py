"""The engine's output in OpenAI's shapes, whole or as a stream's chunks."""

from __future__ import annotations

import functools
import re
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..request import Output, Request, TokenLogprob
from .bodies import ChatBody, GenerationBody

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


class ReplyFormatter:
    """Formats the reply to one body. Give it each output once and in order: it counts tokens and text offsets."""

    def __init__(self, body: GenerationBody, requests: Sequence[Request], model: str, token_bytes: TokenBytes) -> None:
        self._body, self._token_bytes = body, token_bytes
        self._first_choices = requests[:: body.n]  # one a prompt, so that usage counts each prompt once
        self._is_chat = isinstance(body, ChatBody)
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._envelope: Json = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._completion_tokens = 0
        self._text_lengths, self._cached_tokens = [0] * len(requests), [0] * len(requests)
        self._opened: set[int] = set()  # the choices whose role has been sent

    def whole(self, outputs: Sequence[Output]) -> Json:
        choices = [self._choice(index, output) for index, output in enumerate(outputs)]
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def chunks(self, index: int, delta: Output) -> list[Json]:
        """The chunks for a delta of choice `index`. A chat's first delta comes behind a chunk with its role."""
        chunks = []
        if self._is_chat and index not in self._opened:
            self._opened.add(index)
            role = {"role": "assistant", "content": ""}
            chunks.append(self._chunk({"index": index, "delta": role, "logprobs": None, "finish_reason": None}))
        chunks.append(self._chunk(self._choice(index, delta)))
        return chunks

    def closing_chunks(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [self._envelope | {"choices": [], "usage": self._usage()}]

    def _chunk(self, choice: Json) -> Json:
        chunk = self._envelope | {"choices": [choice]}
        options = self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def _choice(self, index: int, output: Output) -> Json:
        self._completion_tokens += len(output.token_ids)
        self._cached_tokens[index] = output.cached_tokens
        choice: Json = {"index": index, "logprobs": None, "finish_reason": output.finish_reason}
        if not self._is_chat:
            choice["text"] = output.text
        elif self._body.stream:
            choice["delta"] = {"content": output.text}
        else:
            choice["message"] = {"role": "assistant", "content": output.text, "refusal": None}
        if output.logprobs is not None and self._is_chat:
            choice["logprobs"] = {"content": [self._chat_logprob(entry) for entry in output.logprobs]}
        elif output.logprobs is not None:
            choice["logprobs"] = self._completion_logprobs(index, output.logprobs, output.pieces)
        if self._body.return_token_sources:
            choice["token_sources"] = [
                {"text": piece, "source": source} for piece, source in zip(output.pieces, output.sources)
            ]
        return choice

    def _chat_logprob(self, entry: TokenLogprob) -> Json:
        def describe(token: int, logprob: float) -> Json:
            data = self._token_bytes(token)
            text = data.decode(errors="replace")
            return {"token": text, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}

        alternatives = [describe(token, logprob) for token, logprob in entry.top.items()]
        return describe(entry.token_id, entry.logprob) | {"top_logprobs": alternatives}

    def _completion_logprobs(self, index: int, entries: Sequence[TokenLogprob], pieces: Sequence[str]) -> Json:
        def name(token: int) -> str:
            return self._token_bytes(token).decode(errors="backslashreplace")  # distinct bytes keep distinct keys

        def alternatives(entry: TokenLogprob) -> dict[str, float]:
            with_emitted = entry.top | {entry.token_id: entry.logprob}
            return {name(token): max(logprob, LOWEST_LOGPROB) for token, logprob in with_emitted.items()}

        offsets = []
        for piece in pieces:
            offsets.append(self._text_lengths[index])
            self._text_lengths[index] += len(piece)
        return {
            "tokens": [name(entry.token_id) for entry in entries],
            "token_logprobs": [max(entry.logprob, LOWEST_LOGPROB) for entry in entries],
            "top_logprobs": [alternatives(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt) for request in self._first_choices)
        cached_tokens = sum(self._cached_tokens[:: self._body.n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
