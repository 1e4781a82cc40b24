"""The access log: one line per request, with its id and the cause of any failure, but never a prompt or a reply."""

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
# Monitors call these every few seconds, so successful calls are not logged by default.
MONITORING_PATHS = ("/health", "/metrics")
MAX_VALUE_CHARS = 300
_ID_HEADER = b"x-request-id"
_VALID_ID = re.compile(rb"[\w.:-]{1,128}")
_NEEDS_NO_QUOTES = re.compile(r"[\w./:-]+", re.ASCII)
# An error message may quote the request only after a colon, or inside the quotes or brackets of a repr. The log cuts
# the message off there, which keeps users' text out of it.
_QUOTATION = re.compile(r"""(: |(?<!\w)['"\[{]).*""", re.DOTALL)


class AccessEntry:
    """One request's line in the log. The code that answers the request adds to `fields`."""

    def __init__(self, request_id: str | None = None) -> None:
        self.id = request_id or uuid.uuid4().hex
        self.fields: dict[str, Any] = {}

    def note_failure(self, message: str, code: str | None = None) -> None:
        self.fields |= {"code": code, "cause": _QUOTATION.sub("", message).rstrip(", ")}

    def write(self, **first_fields: Any) -> None:
        """Log the line in logfmt. A value that is not a plain word is quoted, so it cannot forge a field or a line."""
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

    def __init__(self, app: ASGIApp, logs_monitoring: bool) -> None:
        self.app, self.logs_monitoring = app, logs_monitoring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client_id = dict(scope["headers"]).get(_ID_HEADER, b"")
        entry = AccessEntry(client_id.decode() if _VALID_ID.fullmatch(client_id) else None)
        scope["drafthead.access"] = entry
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
            if self.logs_monitoring or status != 200 or scope["path"] not in MONITORING_PATHS:
                client, _port = scope.get("client") or (None, None)
                milliseconds = round(1000 * (time.monotonic() - started))
                entry.write(client=client, method=scope["method"], path=scope["path"], status=status, ms=milliseconds)
