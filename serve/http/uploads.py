"""Reads request bodies, within limits on each one's size and time and on the memory of all of them together."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from fastapi import Request as HttpRequest
from starlette.requests import ClientDisconnect

from ..openai.errors import ApiError
from .errors import client_left

MAX_BODY_BYTES = 8 * 2**20
MAX_HELD_BYTES = 128 * 2**20  # This limits all the bodies that are arriving, or waiting to be parsed.
# Bodies above this size may fill only this share of the limit, so that there is always room for ordinary requests.
LARGE_BODY_BYTES, LARGE_SHARE = 2**18, 0.75
OVERHEAD_BYTES = 2**15  # Each upload counts as this much more, for its connection and headers.
# A body may pause for this long. It must also keep up this rate on average, after a head start of the same length.
PAUSE_SECONDS, MIN_BYTES_PER_SECOND = 30.0, 2**15


@dataclass(eq=False)
class _Upload:
    data: bytearray = field(default_factory=bytearray)
    counted_bytes: int = 0
    was_evicted: bool = False


class Uploads:
    """The bodies that the server holds. Only the event loop may call the methods.

    When they pass the limit, the unfinished upload that began first is refused. Refusing the newest would let a few
    stalled clients lock all others out.
    """

    def __init__(self) -> None:
        self.held_bytes = 0
        self._arriving: dict[_Upload, asyncio.Timeout] = {}  # oldest first

    @contextlib.asynccontextmanager
    async def body_of(self, request: HttpRequest) -> AsyncIterator[bytearray]:
        """Yield the request's whole body. It counts against the limit until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload()
        try:
            await self._read(request, upload)
            yield upload.data
        finally:
            self._release(upload)

    async def _read(self, request: HttpRequest, upload: _Upload) -> None:
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(PAUSE_SECONDS) as deadline:
                self._arriving[upload] = deadline
                self._add(upload, b"")
                async for chunk in request.stream():
                    if upload.was_evicted:
                        break
                    _check_size(len(upload.data) + len(chunk))
                    paid_until = started + (len(upload.data) + len(chunk)) / MIN_BYTES_PER_SECOND
                    deadline.reschedule(min(paid_until, clock()) + PAUSE_SECONDS)
                    self._add(upload, chunk)
        except ClientDisconnect:
            raise client_left() from None
        except TimeoutError:
            if not upload.was_evicted:
                message = "the request body arrived too slowly. Send it again, without pausing."
                raise ApiError(408, message, code="upload_too_slow") from None
        finally:
            self._arriving.pop(upload, None)
        if upload.was_evicted:
            raise ApiError(429, "the server is receiving too many large requests. Try again shortly.")

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        upload.data += chunk
        size = OVERHEAD_BYTES + len(upload.data)
        self.held_bytes += size - upload.counted_bytes
        upload.counted_bytes = size
        limit = MAX_HELD_BYTES * (LARGE_SHARE if len(upload.data) > LARGE_BODY_BYTES else 1)
        while self.held_bytes > limit and self._arriving:
            oldest, deadline = next(iter(self._arriving.items()))
            oldest.was_evicted = True
            self._release(oldest)
            if not deadline.expired():
                deadline.reschedule(0)  # This wakes its reader.

    def _release(self, upload: _Upload) -> None:
        self._arriving.pop(upload, None)
        self.held_bytes -= upload.counted_bytes
        upload.data, upload.counted_bytes = bytearray(), 0


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the request body is larger than the limit of {MAX_BODY_BYTES} bytes.")
