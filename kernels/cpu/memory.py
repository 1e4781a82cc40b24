"""Allocating tensors on huge pages.

Every step streams through the weights and the KV cache, and with small pages it would stall at each page boundary.
"""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE_PAGE = 2**21
CACHE_LINE = 64
SMALLEST = 2**16  # PyTorch allocates any tensor with fewer bytes than this
BLOCK = 2**25  # small tensors share blocks of this many bytes


class HugePages:
    """An allocator that hands out parts of large blocks. A block is freed when all its tensors have been."""

    def __init__(self) -> None:
        self._rest: Tensor | None = None

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST or not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(shape, dtype=dtype)
        if size > BLOCK // 4:
            return _block(size).view(dtype).view(shape)
        rest = self._rest if self._rest is not None and len(self._rest) >= size else _block(BLOCK)
        self._rest = rest[size + -size % CACHE_LINE :]
        return rest[:size].view(dtype).view(shape)


def _block(size: int) -> Tensor:
    try:
        memory = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size} bytes") from error
    with contextlib.suppress(OSError):  # the system may not support huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    start = -raw.data_ptr() % HUGE_PAGE
    return raw[start : start + size]
