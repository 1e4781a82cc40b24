"""Sending answers: JSON, and a job's reply for as long as its client stays."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .bodies import ApiError
from .replies import Json, ReplyFormatter
from .worker import Job, Worker

STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value), status, headers, "application/json")


class JobResponse(Response):
    """Runs a job for as long as its client stays connected."""

    def __init__(self, worker: Worker, job: Job, formatter: ReplyFormatter) -> None:
        super().__init__()
        self.worker, self.job, self.formatter = worker, job, formatter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        self.worker.submit(self.job)
        try:
            if self.job.streaming:
                await self._send_stream(send)
            else:
                response = await self._whole()
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            if not all(request.finished for request in self.job.requests):
                self.worker.abort(self.job)

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.worker.abort(self.job)

    async def _whole(self) -> Response:
        outputs = {}
        async for index, output in self.job.deltas():
            if output.error:
                return json_response(ApiError(500, output.error).body(), 500)
            outputs[index] = output
        return json_response(self.formatter.whole([outputs[index] for index in sorted(outputs)]))

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        async for chunk in self._chunks():
            event = f"data: {json.dumps(chunk)}\n\n".encode()
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _chunks(self) -> AsyncIterator[Json]:
        async for index, delta in self.job.deltas():
            if delta.error:
                yield ApiError(500, delta.error).body()
                return
            for chunk in self.formatter.chunks(index, delta):
                yield chunk
        for chunk in self.formatter.closing_chunks():
            yield chunk
