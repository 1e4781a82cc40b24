"""Error responses in OpenAI's format, for any kind of failure, before or during a reply."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import re
from dataclasses import fields

from fastapi import Request as HttpRequest
from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..openai.errors import CONTEXT_OVERFLOW, ApiError
from ..params import SamplingParams
from .access_log import entry_of

logger = logging.getLogger(__name__)
_HEADERS = {408: {"connection": "close"}, 429: {"retry-after": "1"}}


def note_error(error: ApiError, scope: Scope) -> None:
    """Record the error as the cause in the request's line of the access log."""
    entry_of(scope).note_failure(str(error), error.code)


def error_response(error: ApiError) -> Response:
    return Response(json.dumps(error.body()), error.status, _HEADERS.get(error.status), "application/json")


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
    note_error(refusal, request.scope)
    response = error_response(refusal)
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
        note_error(error, scope)
        with contextlib.suppress(TimeoutError, asyncio.CancelledError):
            async with asyncio.timeout(1):  # The client may not be reading.
                if not started:
                    await error_response(error)(scope, receive, send)
                elif is_open_stream:
                    await send({"type": "http.response.body", "body": error.last_events()})
