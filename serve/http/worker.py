"""The engine's thread. It loads and drives the engine, so the event loop never waits for the device."""

from __future__ import annotations

import asyncio
import logging
import queue
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future

from ..core import Core
from ..request import Output, Request
from .metrics import Metrics

logger = logging.getLogger(__name__)


class Job:
    """The choices of one HTTP request. Deltas queue up here, so a slow reader holds up nobody else."""

    def __init__(self, requests: list[Request], streaming: bool) -> None:
        self.requests, self.streaming = requests, streaming
        self.loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, Output]] = asyncio.Queue()

    def deliver(self, index: int, delta: Output) -> None:
        self._queue.put_nowait((index, delta))

    async def deltas(self) -> AsyncIterator[tuple[int, Output]]:
        unfinished = len(self.requests)
        while unfinished:
            index, delta = await self._queue.get()
            unfinished -= delta.finish_reason is not None
            yield index, delta


class Worker:
    def __init__(self, load: Callable[[], Core], model_name: str | None, log_interval: float) -> None:
        self.failure: str | None = None
        self.open_choices = 0  # submitted and not yet finished; only the event loop touches it
        self._inbox: queue.SimpleQueue[tuple[bool, Job] | None] = queue.SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}
        loaded: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, args=(load, model_name, log_interval, loaded), daemon=True)
        self._thread.start()
        loaded.result()

    def submit(self, job: Job) -> None:
        self.open_choices += len(job.requests)
        self._inbox.put((True, job))

    def abort(self, job: Job) -> None:
        self._inbox.put((False, job))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _main(
        self, load: Callable[[], Core], model_name: str | None, log_interval: float, loaded: Future[None]
    ) -> None:
        # Loading happens here too: a second thread that used torch would start a second OpenMP pool, and slow both.
        try:
            self.core = load()
            self.metrics = Metrics(self.core, model_name or self.core.models.source.name, log_interval)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        while True:
            try:
                if not self._read_inbox(log_interval):
                    return
                if self.failure is None:
                    self._send(self.core.step() if self.core.busy else [])
                    self.metrics.refresh()
            except Exception as error:
                logger.exception("the engine failed")
                self.failure = f"the engine failed ({type(error).__name__}); see the server's log."
            if self.failure is not None:
                for request in self._owners:
                    if not request.finished:
                        request.fail(request.new_delta(), "error", self.failure)
                self._send(list(self._owners))

    def _read_inbox(self, patience: float) -> bool:
        """Returns False when it is time to stop. Waits only if there is nothing else to do."""
        try:
            message = self._inbox.get(block=self.failure is not None or not self.core.busy, timeout=patience)
            while message is not None:
                self._handle(*message)
                message = self._inbox.get_nowait()
        except queue.Empty:
            return True
        return False

    def _handle(self, is_new: bool, job: Job) -> None:
        if is_new:
            self._owners |= {request: (job, index) for index, request in enumerate(job.requests)}
        live = [request for request in job.requests if request in self._owners]
        if self.failure is None:
            for request in live:
                (self.core.add if is_new else self.core.abort)(request)
            if not is_new:
                self._send(live)

    def _send(self, requests: list[Request]) -> None:
        """Wake the event loop once for a whole round."""
        parcels: dict[asyncio.AbstractEventLoop, list[tuple[Job, int, Output]]] = defaultdict(list)
        for request in requests:
            job, index = self._owners.pop(request) if request.finished else self._owners[request]
            self.metrics.observe(request)
            if job.streaming or request.finished:
                merged = request.deltas.popleft()
                while request.deltas:
                    merged.extend(request.deltas.popleft())
                parcels[job.loop].append((job, index, merged))
        for loop, parcel in parcels.items():
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._deliver, parcel)

    def _deliver(self, parcel: list[tuple[Job, int, Output]]) -> None:
        for job, index, delta in parcel:
            self.open_choices -= delta.finish_reason is not None
            job.deliver(index, delta)
