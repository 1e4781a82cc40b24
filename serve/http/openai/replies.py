"""The engine's output in OpenAI's shapes, whole or as a stream's chunks."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any

from ...request import Output, Request, TokenLogprob
from ..chat.parser import MessageParser, MessageParts
from .bodies import ChatBody, GenerationBody
from .logprobs import TokenBytes, chat_logprobs, completion_logprobs, prompt_logprobs
from .prompts import EncodedBody

Json = dict[str, Any]


class ReplyFormatter:
    """Formats the reply to one body. Give it each output once and in order: it counts tokens, and parses messages."""

    def __init__(
        self, encoded: EncodedBody, requests: Sequence[Request], model: str, request_id: str, token_bytes: TokenBytes
    ) -> None:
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
        self._opened: set[int] = set()  # the choices that have had an output
        self._parsers: dict[int, MessageParser] = {}

    def whole(self, outputs: Sequence[Output]) -> Json:
        choices = [self._choice(index, output) for index, output in enumerate(outputs)]
        about_prompt = self._about_prompt(0, outputs[0]) if self._is_chat else {}
        return self._envelope | {"choices": choices, "usage": self.usage()} | about_prompt

    def chunks(self, index: int, delta: Output) -> list[Json]:
        """The chunks for a delta of choice `index`. A chat's first delta comes behind a chunk with its role."""
        chunks = []
        if self._is_chat and index not in self._opened:
            role = {"role": "assistant", "content": ""}
            opening = self._chunk({"index": index, "delta": role, "logprobs": None, "finish_reason": None})
            chunks.append(opening | self._about_prompt(index, delta))
        chunks.append(self._chunk(self._choice(index, delta)))
        return chunks

    def closing_chunks(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [self._envelope | {"choices": [], "usage": self.usage()}]

    def usage(self) -> Json:
        """So far. Each prompt counts once, however many choices it has."""
        prompt_tokens = sum(len(request.prompt) for request in self._requests[:: self._body.n])
        cached_tokens = sum(self._cached_tokens[:: self._body.n])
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
        if is_first and self._encoded.outline:
            self._parsers[index] = MessageParser(self._encoded.outline)
        parts = self._parsers[index].take(output) if self._parsers else MessageParts(content=output.text)
        echoed = self._encoded.echoes[0].text if is_first and self._encoded.echoes else ""
        message: Json = {"content": echoed + parts.content}
        if parts.reasoning and body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = parts.reasoning  # vLLM's name, and its earlier one
        if parts.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                ({"index": place} if body.stream else {})
                | {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
                for place, call in enumerate(parts.calls)
            ]
        whole_message = {"role": "assistant", **message, "refusal": None}
        fields: Json = {"delta": message} if body.stream else {"message": whole_message}
        if parts.calls and output.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            fields["logprobs"] = chat_logprobs(output.logprobs, self._token_bytes)
        return fields

    def _completion_fields(self, index: int, output: Output, is_first: bool) -> Json:
        fields: Json = {"text": output.text} | (self._about_prompt(index, output) if is_first else {})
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
            fields["logprobs"] = completion_logprobs(tokens, entries, offsets, count, self._token_bytes)
        return fields

    def _about_prompt(self, index: int, first_output: Output) -> Json:
        """vLLM's fields, which a chat has once and a completion in each choice."""
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = self._requests[index].prompt
        if (count := self._body.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = prompt_logprobs(first_output.prompt_logprobs or (), count, self._token_bytes)
        return fields
