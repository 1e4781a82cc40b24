"""Calling the C kernels, either at once or later from a recording."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from .build import library

CALL_WORDS = 17  # the size of `Call` in tasks.c, in int64s


class Struct:
    """A C struct of pointers and int64s, in the order given. It keeps what it points to alive.

    Tensors, structs and floats become pointers, and None becomes a null pointer. A tensor that is not contiguous is
    copied, so C code must not write to one.
    """

    def __init__(self, *members: Member, words: int = 0) -> None:
        self._targets: list[object] = []
        self._words = (ctypes.c_int64 * max(words, len(members)))(*map(self._word, members))
        self.address = ctypes.addressof(self._words)

    def _word(self, member: Member) -> int:
        if member is None or isinstance(member, int):
            return member or 0
        if isinstance(member, Struct):
            self._targets.append(member)
            return member.address
        if isinstance(member, float):
            self._targets.append(number := ctypes.c_float(member))
            return ctypes.addressof(number)
        self._targets.append(dense := member.contiguous())
        return dense.data_ptr()


Member = Tensor | Struct | int | float | None
# replay.py sets this to receive every call.
recorder: ContextVar[Callable[[Struct], None] | None] = ContextVar("recorder", default=None)
_threads: ContextVar[int | None] = ContextVar("threads", default=None)  # set by `taking_over_threads`


def make_call(kernel: str, *arguments: Member) -> Struct:
    return Struct(_address_of(kernel), *arguments, words=CALL_WORDS)


def call(kernel: str, *arguments: Member) -> None:
    made = make_call(kernel, *arguments)
    if record := recorder.get():
        record(made)
    runner([made])()


def launch(kernel: str, tasks: int, *arguments: Member) -> None:
    """Call the kernel once for each task, on whichever threads are free. Its first argument is the task's index."""
    call("for_tasks", tasks, make_call(kernel, *arguments))


def runner(calls: Sequence[Struct]) -> Callable[[], None]:
    """Return a function that makes all these calls with no Python in between, on as many threads as PyTorch has."""
    run_calls, addresses = library().run_calls, (ctypes.c_int64 * len(calls))(*(each.address for each in calls))
    return lambda: run_calls(addresses, len(calls), _threads.get() or torch.get_num_threads())


@contextlib.contextmanager
def taking_over_threads() -> Iterator[None]:
    """Give all of PyTorch's threads to the kernels within this context, and run PyTorch's own operations on one.

    After any parallel operation, OpenMP's threads spin for milliseconds, on the cores that the kernels need next.
    """
    threads, set_threads = torch.get_num_threads(), _openmp_thread_setter()
    token = _threads.set(_threads.get() or threads)
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)
        _threads.reset(token)


@functools.cache
def _openmp_thread_setter() -> Callable[[int], object]:
    """Return OpenMP's setter of the thread count, or a function that does nothing if PyTorch has no OpenMP.

    Unlike `torch.set_num_threads`, it affects only the calling thread.
    """
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda _: None)


@functools.cache
def _address_of(kernel: str) -> int | None:
    return ctypes.cast(getattr(library(), kernel), ctypes.c_void_p).value
