"""Replies in OpenAI's shapes, whole or as server-sent events."""

from __future__ import annotations

import asyncio
import functools
import json
import re
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..request import Output, TokenLogprob
from .bodies import ApiError, ChatBody, Generation
from .worker import Job, Worker

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no -inf


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


def token_bytes_of(tokenizer: Any) -> Callable[[int], bytes]:
    """A token's own bytes, which decoding loses when they are only part of a character."""
    byte_level = "ByteLevel" in str(getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", ""))
    # Byte-level vocabularies spell printable bytes as themselves, and the rest as the code points from 256 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    spelling = {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
    added = set(tokenizer.get_added_vocab())

    @functools.cache
    def token_bytes(token: int) -> bytes:
        name = tokenizer.convert_ids_to_tokens(token) or ""
        if name in added:
            return name.encode()
        if byte_level and all(char in spelling for char in name):
            return bytes(spelling[char] for char in name)
        return bytes.fromhex(name[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else name.replace("▁", " ").encode()

    return token_bytes


class Reply(Response):
    """Runs a job for as long as its client stays connected."""

    def __init__(
        self, worker: Worker, job: Job, body: Generation, model: str, token_bytes: Callable[[int], bytes]
    ) -> None:
        super().__init__()
        self.worker, self.job, self.request, self.token_bytes = worker, job, body, token_bytes
        self.is_chat = isinstance(body, ChatBody)
        kind = "text_completion" if not self.is_chat else "chat.completion.chunk" if body.stream else "chat.completion"
        prefix = "chatcmpl" if self.is_chat else "cmpl"
        self.envelope = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self.generated, self.offsets = 0, [0] * len(job.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def abort_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.worker.abort(self.job)

        watcher = asyncio.create_task(abort_on_disconnect())
        self.worker.submit(self.job)
        try:
            if not self.request.stream:
                return await (await self._whole())(scope, receive, send)
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async for event in self._events():
                await send(
                    {"type": "http.response.body", "body": f"data: {json.dumps(event)}\n\n".encode(), "more_body": True}
                )
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        finally:
            watcher.cancel()
            if not all(request.finished for request in self.job.requests):
                self.worker.abort(self.job)

    async def _whole(self) -> Response:
        choices = {}
        async for index, output in self.job.deltas():
            if output.error:
                return json_response(ApiError(500, output.error).body(), 500)
            choices[index] = self._choice(index, output)
        return json_response(
            self.envelope | {"choices": [choices[index] for index in sorted(choices)], "usage": self._usage()}
        )

    async def _events(self) -> AsyncIterator[Json]:
        options = self.request.stream_options

        def chunk(choice: Json) -> Json:
            usage = (
                {"usage": self._usage() if options.continuous_usage_stats else None} if options.include_usage else {}
            )
            return self.envelope | {"choices": [choice]} | usage

        opened = set()
        async for index, delta in self.job.deltas():
            if delta.error:
                yield ApiError(500, delta.error).body()
                return
            if self.is_chat and index not in opened:
                opened.add(index)
                yield chunk(
                    {
                        "index": index,
                        "delta": {"role": "assistant", "content": ""},
                        "logprobs": None,
                        "finish_reason": None,
                    }
                )
            yield chunk(self._choice(index, delta))
        if options.include_usage:
            yield self.envelope | {"choices": [], "usage": self._usage()}

    def _choice(self, index: int, output: Output) -> Json:
        self.generated += len(output.token_ids)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": output.finish_reason}
        if not self.is_chat:
            choice["text"] = output.text
        elif self.request.stream:
            choice["delta"] = {"content": output.text}
        else:
            choice["message"] = {"role": "assistant", "content": output.text}
        if output.logprobs is not None:
            choice["logprobs"] = (
                self._chat_logprobs(output.logprobs) if self.is_chat else self._text_logprobs(index, output)
            )
        if self.request.return_token_sources:
            choice["token_sources"] = [
                {"text": piece, "source": source} for piece, source in zip(output.pieces, output.sources)
            ]
        return choice

    def _chat_logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self.token_bytes(token)
            return {
                "token": data.decode(errors="replace"),
                "logprob": max(logprob, LOWEST_LOGPROB),
                "bytes": list(data),
            }

        return {
            "content": [
                entry(x.token_id, x.logprob) | {"top_logprobs": [entry(*pair) for pair in x.top.items()]}
                for x in logprobs
            ]
        }

    def _text_logprobs(self, index: int, output: Output) -> Json:
        def name(token: int) -> str:
            return self.token_bytes(token).decode(errors="backslashreplace")  # distinct bytes keep distinct keys

        offsets, logprobs = [], output.logprobs or []
        for piece in output.pieces:
            offsets.append(self.offsets[index])
            self.offsets[index] += len(piece)
        tops = [x.top | {x.token_id: x.logprob} for x in logprobs]
        return {
            "tokens": [name(x.token_id) for x in logprobs],
            "token_logprobs": [max(x.logprob, LOWEST_LOGPROB) for x in logprobs],
            "top_logprobs": [{name(token): max(value, LOWEST_LOGPROB) for token, value in top.items()} for top in tops],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        firsts = self.job.requests[:: self.request.n]
        prompt, cached = (
            sum(request.prompt_length for request in firsts),
            sum(request.cached_tokens or 0 for request in firsts),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self.generated,
            "total_tokens": prompt + self.generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
