"""The state of a hybrid's gated delta net layers: one for each request, which only accepted tokens change."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.rows import Lines, Rows


class RecurrentState(NamedTuple):
    histories: Tensor  # [layers, requests, width - 1, channels] the convolution's last inputs
    memories: Tensor  # [layers, requests, heads, key size, value size]


class RecurrentShape(NamedTuple):
    layers: int
    width: int  # of the convolution
    channels: int
    heads: int
    key_size: int
    value_size: int

    def empty(self, requests: int, dtype: torch.dtype, device: torch.device) -> RecurrentState:
        """In at least float32. It needs no clearing: a request's first token starts from zero."""
        dtype = torch.promote_types(dtype, torch.float32)
        sizes = ((self.width - 1, self.channels), (self.heads, self.key_size, self.value_size))
        return RecurrentState(
            *(torch.empty(self.layers, requests, *size, dtype=dtype, device=device) for size in sizes)
        )


class Recurrence:
    """One pass's use of the state. A tree leaves it as it was, and `keep` then runs the accepted path again."""

    def __init__(self, state: RecurrentState, rows: Rows, request_indices: Tensor) -> None:
        self.state, self._lines = state, Lines.of(rows, request_indices)
        self._uncommitted: list[Callable[[Lines], Tensor]] = []

    def walk(self, kernel: Callable[[Lines], Tensor]) -> Tensor:
        if not self._lines.commits:
            self._uncommitted.append(kernel)
        return kernel(self._lines)

    def keep(self, last_rows: Tensor) -> None:
        """`last_rows` [B] are each request's last accepted node, as rows of the pass."""
        if self._uncommitted:
            accepted = self._lines.committing(last_rows)
            for kernel in self._uncommitted:
                kernel(accepted)
