"""The state of a hybrid model's gated delta net layers. Each request has its own, which only accepted tokens change."""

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
    width: int  # the convolution's width
    channels: int
    heads: int
    key_size: int
    value_size: int

    def empty(self, requests: int, dtype: torch.dtype, device: torch.device) -> RecurrentState:
        """Allocate the state in at least float32. It needs no clearing, as a request's first token starts from zero."""
        dtype = torch.promote_types(dtype, torch.float32)
        sizes = ((self.width - 1, self.channels), (self.heads, self.key_size, self.value_size))
        return RecurrentState(
            *(torch.empty(self.layers, requests, *size, dtype=dtype, device=device) for size in sizes)
        )


class Recurrence:
    """The use of the state by one forward pass.

    A pass over a tree leaves the state unchanged. `keep` then runs the accepted path again to update it.
    """

    def __init__(self, state: RecurrentState, rows: Rows, request_indices: Tensor) -> None:
        self.state, self._lines = state, Lines.of(rows, request_indices)
        self._uncommitted: list[Callable[[Lines], Tensor]] = []

    def walk(self, kernel: Callable[[Lines], Tensor]) -> Tensor:
        """Run a recurrent kernel over this pass's rows, and remember it for `keep` if the state was not updated."""
        if not self._lines.commits:
            self._uncommitted.append(kernel)
        return kernel(self._lines)

    def keep(self, last_rows: Tensor) -> None:
        """Update the state with the accepted paths. `last_rows` [B] is the row of each request's last accepted node."""
        if self._uncommitted:
            accepted = self._lines.committing(last_rows)
            for kernel in self._uncommitted:
                kernel(accepted)
