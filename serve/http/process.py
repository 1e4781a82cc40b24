"""Uvicorn, set up to stop when it is told to or when the engine dies, and to refuse broken HTTP in JSON too."""

from __future__ import annotations

import signal

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from . import access_log
from .app import Server
from .openai.errors import ApiError

FAILURE_DRAIN_SECONDS = 2  # every open request has its answer by then, unless its client is not reading


class HttpServer(uvicorn.Server):
    def __init__(self, server: Server, shutdown_timeout: int, log_level: str, logs_access: bool) -> None:
        config = uvicorn.Config(
            server.app(logs_probes=log_level in ("info", "debug", "trace")),
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_level=log_level,
            access_log=False,
            timeout_graceful_shutdown=shutdown_timeout,
        )
        super().__init__(config)
        access_log.logger.disabled = not logs_access  # only now, since making the config enables every logger
        self._worker = server.worker

    def stop_on_signals(self) -> None:
        """Uvicorn raises a signal again once it has drained, and the default handler would then kill the process."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))

    async def on_tick(self, counter: int) -> bool:
        """Whether to stop. A dead engine ends the process, so that whatever supervises it starts a new one."""
        if self._worker.failure is not None:
            self.config.timeout_graceful_shutdown = FAILURE_DRAIN_SECONDS
            return True
        return await super().on_tick(counter)


class _Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    def send_400_response(self, msg: str) -> None:
        """Uvicorn's answer to bytes that it cannot read as a request."""
        message, entry = "the request is not valid HTTP/1.1, or its headers are too long.", access_log.AccessEntry()
        entry.note_failure(message)
        entry.write(client=self.client and self.client[0], status=400)
        body = ApiError(400, message).response().body
        head = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        self.transport.close()
