"""Errors in OpenAI's shape, whatever raised them and however far the answer had got."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import re
from dataclasses import fields
from typing import Any

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...params import SamplingParams
from ..access_log import entry_of

logger = logging.getLogger(__name__)
MAX_MESSAGE_CHARS = 1000  # a message may quote the request
CONTEXT_OVERFLOW = "maximum context length"  # the words by which clients know to shorten a prompt
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:MAX_MESSAGE_CHARS])
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def note(self, scope: Scope) -> None:
        """Make this the cause in the request's line of the access log."""
        entry_of(scope).note_failure(str(self), self.code)

    def response(self) -> Response:
        headers = {"retry-after": "1"} if self.status == 429 else None
        return Response(json.dumps(self.body()), self.status, headers, "application/json")

    def last_events(self) -> bytes:
        """How a stream that has begun reports this error and ends."""
        return f"data: {json.dumps(self.body())}\n\ndata: [DONE]\n\n".encode()


async def answer_refusal(request: HttpRequest, error: Exception) -> Response:
    """The answer to an ApiError, the router's HTTPException, or a UserError."""
    if isinstance(error, ApiError):
        refusal = error
    elif isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
    else:
        message = str(error)
        subject = re.split(r"\W", message, maxsplit=1)[0]
        param = subject if subject in {item.name for item in fields(SamplingParams)} else None
        refusal = ApiError(400, message, param, "context_length_exceeded" if CONTEXT_OVERFLOW in message else None)
    refusal.note(request.scope)
    response = refusal.response()
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


class AnswerFailures:
    """Middleware that answers a request which a shutdown cuts off or a bug breaks. Uvicorn would use plain text."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = is_open_stream = False

        async def watched_send(message: Message) -> None:
            nonlocal started, is_open_stream
            await send(message)
            if message["type"] == "http.response.start":
                started = True
                is_open_stream = b"text/event-stream" in dict(message["headers"]).get(b"content-type", b"")
            elif not message.get("more_body"):
                is_open_stream = False

        try:
            return await self.app(scope, receive, watched_send)
        except asyncio.CancelledError:  # only uvicorn cancels a request, once the time to drain is up
            message = "the server shut down before this request finished. Send it again."
            error = ApiError(503, message, code="server_shutdown")
        except (GeneratorExit, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as cause:  # a panic in a Rust library is no Exception
            logger.exception("a request to %r failed", scope["path"])
            error = ApiError(500, f"the server failed on this request ({type(cause).__name__}); see its log.")
        error.note(scope)
        with contextlib.suppress(TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(1):  # the client may not be reading
                if not started:
                    await error.response()(scope, receive, send)
                elif is_open_stream:
                    await send({"type": "http.response.body", "body": error.last_events()})
