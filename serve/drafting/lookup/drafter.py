"""The device's side of lookup: the hints that the host found, and the drafter that proposes them as they are."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ....kernels.records import Hints
from ...batch import DecodeBatch
from ...options import MAX_DEPTH
from ..protocol import Drafter
from ..tree import Drafts
from .ngram_drafts import Hint


class HintBuffer:
    """Carries a round's hints to the device, always at the same address."""

    def __init__(self, max_requests: int, device: torch.device) -> None:
        size = (max_requests, MAX_DEPTH)
        self._host = torch.zeros(size, dtype=torch.long), torch.zeros(size, dtype=torch.float32)
        self._arrays = [tensor.numpy() for tensor in self._host]
        self._device = [tensor.to(device) for tensor in self._host]

    def write(self, hints: Sequence[Hint]) -> None:
        tokens, trust = self._arrays
        tokens[: len(hints)] = trust[: len(hints)] = 0
        for row, hint in enumerate(hints):
            if hint.tokens:
                tokens[row, : len(hint.tokens)], trust[row, : len(hint.trust)] = hint
        for on_device, on_host in zip(self._device, self._host):
            if on_device is not on_host:
                on_device.copy_(on_host)

    def read(self, requests: int) -> Hints:
        return Hints(*(tensor[:requests] for tensor in self._device))


class LookupDrafter(Drafter):
    """Proposes each request's hint, as a chain."""

    def __init__(self, hints: HintBuffer) -> None:
        self.hints = hints

    def propose(self, batch: DecodeBatch, kv: Tensor) -> Drafts:
        tokens = self.hints.read(len(batch)).tokens[:, : batch.shape.depth]
        parents = torch.arange(batch.shape.depth, device=tokens.device)
        return Drafts(tokens, parents.expand_as(tokens))
