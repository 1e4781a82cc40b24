"""The HTTP response that runs a job and sends its reply, either whole or as a stream of server-sent events."""

from __future__ import annotations

import asyncio
import functools
import json
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..openai.errors import ApiError
from ..openai.replies import Json, ReplyFormatter
from ..request import Output
from .access_log import entry_of
from .errors import client_left, error_response, note_error
from .worker import Job, Worker

logger = logging.getLogger(__name__)
T = TypeVar("T")
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
STALL_SECONDS = 60.0  # A client that reads nothing for this long loses its place in the queue.
SLICE_BYTES = 2**16
QUICK_TOKENS = 512  # A reply with more tokens than this is formatted on a thread, to keep the event loop free.
_to_json = json.JSONEncoder(allow_nan=False).encode  # It raises an error where json.dumps would write a bare NaN.


async def until_disconnect(receive: Receive) -> None:
    """Return when the client has left. Call this only after the body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_to_json(value), status, headers, "application/json")


class JobResponse(Response):
    """A response that runs its job for as long as the client stays connected."""

    def __init__(self, worker: Worker, job: Job, formatter: ReplyFormatter) -> None:
        super().__init__()
        self.worker, self.job, self.formatter = worker, job, formatter
        self._has_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = entry_of(scope)
        disconnect_watcher = asyncio.create_task(self._abort_on_disconnect(scope, receive))
        send_reply = self._send_stream if self.job.streaming else self._send_whole
        try:
            with self.worker.running(self.job):
                await send_reply(scope, send)
        except TimeoutError:
            logger.warning("warning: dropped a client that read nothing for %g seconds.", STALL_SECONDS)
            entry.note_failure("the client stopped reading")
        finally:
            disconnect_watcher.cancel()
            usage = self.formatter.usage()
            entry.fields = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")} | entry.fields

    async def _abort_on_disconnect(self, scope: Scope, receive: Receive) -> None:
        await until_disconnect(receive)
        self._has_left = True
        if self.job.unfinished and not self.job.failed:
            note_error(client_left(), scope)
        self.worker.abort(self.job)

    async def _wanted_deltas(self) -> AsyncIterator[tuple[int, Output]]:
        """Yield the job's deltas while the client is there. After that they are only counted, for the log."""
        skipped_any = False
        async for index, delta in self.job.deltas():
            if self._has_left:
                self.formatter.skip(delta)
                skipped_any = True
            else:
                yield index, delta
        if skipped_any:
            raise client_left()

    async def _send_whole(self, scope: Scope, send: Send) -> None:
        try:
            by_index = {index: output async for index, output in self._wanted_deltas()}
            outputs = [by_index.pop(index) for index in sorted(by_index)]
            response = await _formatted(outputs, lambda: json_response(self.formatter.whole(outputs)))
            outputs.clear()  # Free them before sending, since the client may be slow to read.
        except ApiError as error:
            note_error(error, scope)
            response = error_response(error)
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        await _send_body(send, bytes(response.body), is_last=True)

    async def _send_stream(self, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for index, delta in self._wanted_deltas():
                await _send_body(send, await _formatted([delta], functools.partial(self._events_of, index, delta)))
            ending = _events(self.formatter.closing_chunks()) + b"data: [DONE]\n\n"
        except ApiError as error:
            note_error(error, scope)
            ending = error.last_events()
        await _send_body(send, ending, is_last=True)

    def _events_of(self, index: int, delta: Output) -> bytes:
        return _events(self.formatter.chunks(index, delta))


async def _formatted(outputs: list[Output], format_outputs: Callable[[], T]) -> T:
    tokens = sum(len(output.token_ids) + len(output.prompt_logprobs or ()) for output in outputs)
    return format_outputs() if tokens <= QUICK_TOKENS else await asyncio.to_thread(format_outputs)


def _events(chunks: list[Json]) -> bytes:
    return "".join(f"data: {_to_json(chunk)}\n\n" for chunk in chunks).encode()


async def _send_body(send: Send, data: bytes, is_last: bool = False) -> None:
    """Send `data`, and return once the client has read nearly all of it. Raise TimeoutError if it stops reading.

    The data goes in slices, because uvicorn buffers all that one call gives it and waits for the client only between
    calls.
    """
    for start in range(0, len(data), SLICE_BYTES):
        end = start + SLICE_BYTES
        more_follows = end < len(data) or not is_last
        async with asyncio.timeout(STALL_SECONDS):
            await send({"type": "http.response.body", "body": data[start:end], "more_body": more_follows})
