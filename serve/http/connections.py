"""The uvicorn server that runs the app, and its limits on connections that have no request in progress."""

from __future__ import annotations

import signal
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..openai.errors import ApiError
from . import access_log
from .app import Server
from .errors import error_response

# After the engine fails, this is long enough to answer every open request whose client is still reading.
FAILURE_DRAIN_SECONDS = 2
# These limit the connections that have no request in progress: headers are still arriving, the rest of a refused body
# is being discarded, or the end of a reply is unread. Uvicorn's own timeout covers only silence after a reply.
IDLE_SECONDS, MAX_IDLE_CONNECTIONS = 30.0, 4096
MAX_PIPELINED_BYTES = 2**16


class HttpServer(uvicorn.Server):
    """A uvicorn server that also stops when the engine fails, and that closes connections which make no progress."""

    def __init__(self, server: Server, shutdown_timeout: int, log_level: str, logs_access: bool) -> None:
        config = uvicorn.Config(
            server.app(logs_monitoring=log_level in ("info", "debug", "trace")),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_level=log_level,
            access_log=False,
            timeout_graceful_shutdown=shutdown_timeout,
        )
        super().__init__(config)
        access_log.logger.disabled = not logs_access  # This comes after the config, which enables every logger.
        self._worker = server.worker

    def stop_on_signals(self) -> None:
        """Make SIGINT and SIGTERM stop the server cleanly.

        Uvicorn raises the signal again once the open requests have finished. The default handler would then kill the
        process before the records are written.
        """
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))

    async def on_tick(self, counter: int) -> bool:
        """Return True if the server should stop. A failed engine stops it, so that a supervisor can restart it."""
        if self._worker.failure is not None:
            self.config.timeout_graceful_shutdown = FAILURE_DRAIN_SECONDS
            return True
        self._close_idle_connections()
        return await super().on_tick(counter)

    def _close_idle_connections(self) -> None:
        connections: Any = self.server_state.connections
        idle = [connection for connection in connections if connection.is_idle]
        idle.sort(key=lambda connection: connection.idle_since, reverse=True)
        for newer, connection in enumerate(idle):
            if newer >= MAX_IDLE_CONNECTIONS or connection.loop.time() - connection.idle_since > IDLE_SECONDS:
                connection.transport.abort()


class _Connection(H11Protocol):
    """One client's connection. It always uses h11, because uvicorn's other parser has no limit on headers."""

    idle_since = 0.0

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.transport.is_closing()

    def connection_made(self, transport: Any) -> None:  # type: ignore[override]
        self.idle_since = self.loop.time()
        super().connection_made(transport)

    def on_response_complete(self) -> None:
        self.idle_since = self.loop.time()
        self.cycle.body = type(self.cycle.body)()  # This frees what had arrived of a refused body.
        super().on_response_complete()

    def data_received(self, data: bytes) -> None:
        """Keep reading after a little of the next request has come. Uvicorn would pause, and miss a disconnect."""
        super().data_received(data)
        is_pipelining = self.flow.read_paused and not self.cycle.more_body
        if is_pipelining and len(self.conn.trailing_data[0]) <= MAX_PIPELINED_BYTES:
            self.flow.resume_reading()

    def send_400_response(self, msg: str) -> None:
        """Answer bytes that uvicorn cannot parse as a request. Its own answer would be plain text."""
        message = "the request is not valid HTTP/1.1, or its headers are too long."
        entry = access_log.AccessEntry()
        entry.note_failure(message)
        entry.write(client=self.client and self.client[0], status=400)
        body = error_response(ApiError(400, message)).body
        head = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        self.transport.close()
