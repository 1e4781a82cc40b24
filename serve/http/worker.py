"""The thread that loads and drives the engine, so that the event loop never waits for the device."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from ...base.hardware import trim_heap
from ..core import EngineCore
from ..openai.errors import ApiError
from ..request import Delta, Output, Request
from .metrics import Metrics
from .recorder import Recorder

logger = logging.getLogger(__name__)
MAX_UNREAD_BYTES = 32 * 2**20  # A stream whose client falls further behind than this is aborted.
# These estimate the memory that a delta takes per token, and per entry of its top logprobs.
TOKEN_BYTES, ALTERNATIVE_BYTES = 1000, 100
IDLE_SECONDS = 1.0  # An idle worker refreshes the metrics this often, and returns freed memory after this long.


class Job:
    """The engine's requests for one HTTP request, one per choice.

    Their deltas queue up here, so a slow reader delays nobody else. Only the event loop may call the methods.
    """

    def __init__(self, requests: list[Request], streaming: bool) -> None:
        self.requests, self.streaming = requests, streaming
        self.loop = asyncio.get_running_loop()
        self.failed = False
        self.unsent = [Output() for _ in requests]  # Only the engine's thread touches these.
        self.unfinished = len(requests)  # This counts the choices whose last delta has not been delivered.
        self._unread_bytes = 0
        self._queue: asyncio.Queue[tuple[int, Output] | ApiError] = asyncio.Queue()

    def deliver(self, index: int, delta: Output) -> None:
        self.unfinished -= delta.finish_reason is not None
        if delta.error:
            self.fail(ApiError(500, delta.error))
        if self.failed:
            return
        self._queue.put_nowait((index, delta))
        self._unread_bytes += _size_of(delta)
        if self.streaming and self._unread_bytes > MAX_UNREAD_BYTES:
            while not self._queue.empty():
                self._queue.get_nowait()
            message = f"the client fell more than {MAX_UNREAD_BYTES} bytes behind this stream. Read it as it arrives."
            self.fail(ApiError(408, message, code="stream_not_read"))

    def fail(self, error: ApiError) -> None:
        """End the job with `error`. The reader still gets the deltas that are already queued."""
        if not self.failed:
            self.failed = True
            self._queue.put_nowait(error)

    async def deltas(self) -> AsyncIterator[tuple[int, Output]]:
        """Yield each delta with the index of its choice. Raise ApiError if the job fails."""
        unfinished = len(self.requests)
        while unfinished:
            item = await self._queue.get()
            if isinstance(item, ApiError):
                raise item
            index, delta = item
            self._unread_bytes -= _size_of(delta)
            unfinished -= delta.finish_reason is not None
            yield index, delta


def _size_of(delta: Output) -> int:
    alternatives = sum(len(entry.top) for entry in delta.logprobs or ())
    return TOKEN_BYTES * len(delta.token_ids) + ALTERNATIVE_BYTES * alternatives


class _Delivery(NamedTuple):
    """New output for one choice of a job, on its way from the engine's thread to the event loop."""

    job: Job
    choice: int
    output: Output


class Worker:
    """The owner of the engine's thread. Jobs reach that thread through an inbox, and their output is sent back."""

    def __init__(self, load: Callable[[], EngineCore], model_name: str | None, log_interval: float) -> None:
        """Start the thread, and wait until `load` has returned the engine on it."""
        self.failure: str | None = None  # This is set once, when the engine fails.
        self.recorder: Recorder | None = None  # To record traffic, set this before the first job.
        self.open_choices = 0  # This counts the choices of all open jobs. Only the event loop touches it.
        self._open_jobs: set[Job] = set()
        self._inbox: queue.SimpleQueue[tuple[Callable[[Job], None], Job] | None] = queue.SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}  # Only the engine's thread touches this.
        self._idle_seconds = min(log_interval, IDLE_SECONDS)
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, args=(load, model_name, log_interval, loaded), daemon=True)
        self._thread.start()
        loaded.result()

    @contextlib.contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Run `job` during the `with` block, and abort whatever is left of it at the end.

        The job counts against the queue limit for the whole block, because unread output takes memory too.
        """
        self._open_jobs.add(job)
        self.open_choices += len(job.requests)
        self._inbox.put((self._add, job))
        if self.failure is not None:  # The engine may have failed just before this job was added to the open ones.
            job.fail(ApiError(503, self.failure))
        try:
            yield
        finally:
            self._open_jobs.remove(job)
            self.open_choices -= len(job.requests)
            self.abort(job)

    def abort(self, job: Job) -> None:
        if job.unfinished:
            self._inbox.put((self._abort, job))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        if self.recorder is not None:
            self.recorder.close()

    def _main(
        self, load: Callable[[], EngineCore], model_name: str | None, log_interval: float, loaded: Future[None]
    ) -> None:
        # The engine loads on this thread too. A second thread that used torch would start a second OpenMP pool, and
        # the two pools would slow each other down.
        try:
            self.engine = load()
            self.engine.intake.grammars.prepare()
            self.target_name = self.engine.intake.source.name
            self.metrics = Metrics(self.engine, model_name or self.target_name, log_interval)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            self._run()
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            self.failure = f"the engine failed ({type(error).__name__}), and the server is stopping. See its log."
            for job in self._open_jobs.copy():
                _call_in(job.loop, job.fail, ApiError(500, self.failure))
            logger.exception("the engine failed")

    def _run(self) -> None:
        last_step = None  # the time of the last step, until the heap has been trimmed
        while self._read_inbox():
            if self.engine.busy:
                self._send(self.engine.step())
                last_step = time.monotonic()
            elif last_step is not None and time.monotonic() - last_step >= IDLE_SECONDS:
                trim_heap()  # Otherwise the process would stay as large as it was at the height of a burst.
                last_step = None
            self.metrics.refresh()

    def _read_inbox(self) -> bool:
        """Handle every message in the inbox, waiting for one only if the engine is idle. Return False to stop."""
        try:
            message = self._inbox.get(block=not self.engine.busy, timeout=self._idle_seconds)
            while message is not None:
                handle, job = message
                handle(job)
                message = self._inbox.get_nowait()
        except queue.Empty:
            return True
        return False

    def _add(self, job: Job) -> None:
        for index, request in enumerate(job.requests):
            self._owners[request] = job, index
            self.engine.add(request)

    def _abort(self, job: Job) -> None:
        self._send(self.engine.abort(job.requests))

    def _send(self, deltas: list[Delta]) -> None:
        """Pass a round's deltas to their jobs. This wakes the event loop once, and only for streams and last deltas."""
        deliveries: dict[asyncio.AbstractEventLoop, list[_Delivery]] = defaultdict(list)
        for delta in deltas:
            job, index = self._owners.pop(delta.request) if delta.finish_reason else self._owners[delta.request]
            self.metrics.observe(delta)
            if self.recorder is not None:
                self.recorder.observe(delta)
            job.unsent[index].extend(delta)
            if job.streaming or delta.finish_reason:
                deliveries[job.loop].append(_Delivery(job, index, job.unsent[index]))
                job.unsent[index] = Output()
        for loop, for_loop in deliveries.items():
            _call_in(loop, self._deliver, for_loop)

    def _deliver(self, deliveries: list[_Delivery]) -> None:
        for job, index, delta in deliveries:
            had_failed = job.failed
            job.deliver(index, delta)
            # Its response cannot abort it while it is stuck on a client that is not reading.
            if job.failed and not had_failed:
                self.abort(job)


def _call_in(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *arguments: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting for the call.
        loop.call_soon_threadsafe(function, *arguments)
