"""Error responses in OpenAI's format, for any kind of failure, before or during a reply."""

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
MAX_MESSAGE_CHARS = 1000  # A message may quote the request, which can be long.
CONTEXT_OVERFLOW = "maximum context length"  # Clients look for these words to learn that a prompt is too long.
_HEADERS = {408: {"connection": "close"}, 429: {"retry-after": "1"}}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error for the client. `param` names the field at fault, and `code` is a name that programs can test."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:MAX_MESSAGE_CHARS])
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def note(self, scope: Scope) -> None:
        """Record this error as the cause in the request's line of the access log."""
        entry_of(scope).note_failure(str(self), self.code)

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, _HEADERS.get(self.status), "application/json")

    def last_events(self) -> bytes:
        """Return the events that report this error and end a stream that has already begun."""
        return f"data: {json.dumps(self.body())}\n\ndata: [DONE]\n\n".encode()


def client_left() -> ApiError:
    """Return the error that ends a request whose client has gone. Only the log sees it, with nginx's status for it."""
    return ApiError(499, "the client disconnected")


async def answer_refusal(request: HttpRequest, error: Exception) -> Response:
    """Return the response to an ApiError, a UserError, or an HTTPException from the router."""
    if isinstance(error, ApiError):
        refusal = error
    elif isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
    else:
        message = str(error)
        first_word = re.split(r"\W", message, maxsplit=1)[0]  # A message about a setting starts with its name.
        param = first_word if first_word in {item.name for item in fields(SamplingParams)} else None
        refusal = ApiError(400, message, param, "context_length_exceeded" if CONTEXT_OVERFLOW in message else None)
    refusal.note(request.scope)
    response = refusal.response()
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


class AnswerFailures:
    """Middleware that sends a JSON error when a shutdown or a bug ends a request. Uvicorn would send plain text."""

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
        except asyncio.CancelledError:  # Only uvicorn cancels a request, when the shutdown timeout has passed.
            message = "the server shut down before this request finished. Send it again."
            error = ApiError(503, message, code="server_shutdown")
        except (GeneratorExit, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as cause:  # A panic in a Rust library is not an Exception.
            logger.exception("a request to %r failed", scope["path"])
            error = ApiError(500, f"the server failed on this request ({type(cause).__name__}). See its log.")
        error.note(scope)
        with contextlib.suppress(TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(1):  # The client may not be reading.
                if not started:
                    await error.response()(scope, receive, send)
                elif is_open_stream:
                    await send({"type": "http.response.body", "body": error.last_events()})
