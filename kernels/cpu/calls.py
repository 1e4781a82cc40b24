"""Calling the C kernels: at once, or later from a recording."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from .build import library

CALL_WORDS = 18  # replay.c's Call


class Struct:
    """A C struct of pointers and int64s, in the order given. It keeps what it points to alive.

    Tensors, structs and floats become pointers, and None a null. A tensor that is not contiguous is copied, so C must
    not write to such a one.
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
recorder: ContextVar[Callable[[Struct], None] | None] = ContextVar("recorder", default=None)  # is shown every call


def make_call(kernel: str, *arguments: Member) -> Struct:
    return Struct(_address_of(kernel), *arguments, words=CALL_WORDS)


def call(kernel: str, *arguments: Member) -> None:
    made = make_call(kernel, *arguments)
    if record := recorder.get():
        record(made)
    runner([made])()


def runner(calls: Sequence[Struct]) -> Callable[[], None]:
    """A function that makes all these calls, on PyTorch's threads, without returning to Python in between."""
    run_calls, addresses = library().run_calls, (ctypes.c_int64 * len(calls))(*(each.address for each in calls))
    return lambda: run_calls(addresses, len(calls), torch.get_num_threads())


@functools.cache
def _address_of(kernel: str) -> int | None:
    return ctypes.cast(getattr(library(), kernel), ctypes.c_void_p).value
