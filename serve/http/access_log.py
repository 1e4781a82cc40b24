"""One line a request, with its id and the cause of a refusal. Prompts and replies stay out of it."""

from __future__ import annotations

import json
import logging
import re
import time
import uuid
from datetime import UTC, datetime
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)
PROBES = ("/health", "/metrics")  # monitors ask every few seconds, so their successes are logged only on request
MAX_VALUE_CHARS = 300
_ID_HEADER = b"x-request-id"
_GOOD_ID = re.compile(rb"[\w.:-]{1,128}")
_NEEDS_NO_QUOTES = re.compile(r"[\w./:-]+", re.ASCII)
# Every message here quotes a request only after a colon, or in the quotes or brackets of a repr.
_QUOTATION = re.compile(r"""(: |(?<!\w)['"\[{]).*""", re.DOTALL)


class AccessEntry:
    """What is known of one request. Whatever answers it adds to `fields`."""

    def __init__(self, request_id: str | None = None) -> None:
        self.id = request_id or uuid.uuid4().hex
        self.fields: dict[str, Any] = {}

    def note_failure(self, message: str, code: str | None = None) -> None:
        self.fields |= {"code": code, "cause": _QUOTATION.sub("", message).rstrip(", ")}

    def write(self, **first_fields: Any) -> None:
        """In logfmt. Any value but a plain word is a JSON string in ASCII, so it cannot forge a field or a line."""
        words = [datetime.now(UTC).isoformat(timespec="milliseconds"), f"id={self.id}"]
        for name, value in (first_fields | self.fields).items():
            if value is not None:
                text = str(value)[:MAX_VALUE_CHARS]
                words.append(f"{name}={text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text)}")
        logger.info("%s", " ".join(words))


def entry_of(scope: Scope) -> AccessEntry:
    return scope["drafthead.access"]


class AccessLog:
    """Middleware that gives each request an id, sends it back as X-Request-Id, and logs the request when it ends."""

    def __init__(self, app: ASGIApp, logs_probes: bool) -> None:
        self.app, self.logs_probes = app, logs_probes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(_ID_HEADER, b"")
        entry = scope["drafthead.access"] = AccessEntry(given.decode() if _GOOD_ID.fullmatch(given) else None)
        started, status = time.monotonic(), None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message = {**message, "headers": [*message["headers"], (_ID_HEADER, entry.id.encode())]}
            await send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            if self.logs_probes or status != 200 or scope["path"] not in PROBES:
                client, _port = scope.get("client") or (None, None)
                milliseconds = round(1000 * (time.monotonic() - started))
                entry.write(client=client, method=scope["method"], path=scope["path"], status=status, ms=milliseconds)
