"""The errors of OpenAI's API."""

from __future__ import annotations

import json
from typing import Any

MAX_MESSAGE_CHARS = 1000  # A message may quote the request, which can be long.
CONTEXT_OVERFLOW = "maximum context length"  # Clients look for these words to learn that a prompt is too long.
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error for the client. `param` names the field at fault, and `code` is a name that programs can test."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:MAX_MESSAGE_CHARS])
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def last_events(self) -> bytes:
        """Return the events that report this error and end a stream that has already begun."""
        return f"data: {json.dumps(self.body())}\n\ndata: [DONE]\n\n".encode()
