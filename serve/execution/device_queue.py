"""The queue of work for a device. Work runs in the order in which it was submitted, and its result is read later."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Task(Protocol[T_co]):
    def result(self) -> T_co:
        """Wait until this work and all work before it is done, and return what it returned."""

    @property
    def seconds(self) -> float:
        """Return how long the device took for this work alone, once `result` has returned."""


class DeviceQueue(Protocol):
    is_concurrent: bool  # whether the device works while the host does something else

    def submit(self, work: Callable[[], T]) -> Task[T]:
        """Queue `work`. It must pass any tensor that the host will read through `download`."""

    def withdraw_all(self) -> bool:
        """Take back all unfinished work if the device has not begun it, and return whether that was possible."""

    def clear(self) -> None:
        """Leave the device idle, by taking its work back or else by waiting for it. Its results are not read."""


def queue_for(device: torch.device) -> DeviceQueue:
    return CudaQueue() if device.type == "cuda" else DeferredQueue()


def upload(on_device: Tensor, on_host: Tensor) -> None:
    """Copy a tensor to the device without waiting for it. The host may overwrite its own tensor at once."""
    if on_device.is_cuda:  # PyTorch does not reuse the pinned copy until the device has read it
        on_host = on_host.contiguous().pin_memory()
    on_device.copy_(on_host, non_blocking=on_device.is_cuda)


def download(on_device: Tensor) -> Tensor:
    """Start copying a tensor to the host. The copy may be read once the task that made it has its result."""
    return on_device.to("cpu", non_blocking=True) if on_device.is_cuda else on_device


class CudaQueue:
    """Launches work on the current stream at once, between two events."""

    is_concurrent = True

    def __init__(self) -> None:
        self._last_event: Any = None

    def submit(self, work: Callable[[], T]) -> Task[T]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        value = work()
        end.record()
        self._last_event = end
        return _CudaTask(value, start, end)

    def withdraw_all(self) -> bool:
        return False

    def clear(self) -> None:
        if self._last_event:
            self._last_event.synchronize()


class _CudaTask(Generic[T]):
    def __init__(self, value: T, start: Any, end: Any) -> None:
        self._value, self._start, self._end = value, start, end

    def result(self) -> T:
        self._end.synchronize()
        return self._value

    @property
    def seconds(self) -> float:
        return self._start.elapsed_time(self._end) / 1000


class DeferredQueue:
    """Runs work on the calling thread when a result is asked for. This is the queue of a CPU.

    A CPU's kernels use every core, so the host's work could only take cores from them. By starting as late as possible,
    a round never delays the deltas of the round before it, and can still be taken back for a new request to join it.
    """

    is_concurrent = False

    def __init__(self) -> None:
        self._waiting: deque[_DeferredTask[Any]] = deque()

    def submit(self, work: Callable[[], T]) -> Task[T]:
        self._waiting.append(task := _DeferredTask(work, self._waiting))
        return task

    def withdraw_all(self) -> bool:
        self.clear()
        return True

    def clear(self) -> None:
        self._waiting.clear()


class _DeferredTask(Generic[T]):
    _value: T

    def __init__(self, work: Callable[[], T], waiting: deque[_DeferredTask[Any]]) -> None:
        self._work, self._waiting, self._is_done, self.seconds = work, waiting, False, 0.0

    def result(self) -> T:
        while not self._is_done:
            self._waiting.popleft()._run()
        return self._value

    def _run(self) -> None:
        started = time.perf_counter()
        self._value = self._work()
        self._is_done, self.seconds = True, time.perf_counter() - started
