"""The device's side of lookup: the buffer that carries n-gram drafts, and the drafter that proposes them unchanged."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ....kernels.records import NgramDrafts
from ...batch import DecodeBatch
from ...options import MAX_DEPTH
from ..protocol import Drafter
from ..tree import Drafts
from .ngram_drafts import NgramDraft


class NgramBuffer:
    """Carries a round's n-gram drafts to the device, always at the same address, as graphs require."""

    def __init__(self, max_requests: int, device: torch.device) -> None:
        size = (max_requests, MAX_DEPTH)
        self._host = torch.zeros(size, dtype=torch.long), torch.zeros(size, dtype=torch.float32)
        self._arrays = [tensor.numpy() for tensor in self._host]
        self._device = [tensor.to(device) for tensor in self._host]

    def write(self, drafts: Sequence[NgramDraft]) -> None:
        tokens, hit_rates = self._arrays
        tokens[: len(drafts)] = hit_rates[: len(drafts)] = 0
        for row, draft in enumerate(drafts):
            if draft.tokens:
                tokens[row, : len(draft.tokens)], hit_rates[row, : len(draft.hit_rates)] = draft
        for on_device, on_host in zip(self._device, self._host):
            if on_device is not on_host:
                on_device.copy_(on_host)

    def read(self, requests: int) -> NgramDrafts:
        return NgramDrafts(*(tensor[:requests] for tensor in self._device))


class LookupDrafter(Drafter):
    """Proposes each request's n-gram draft as a chain."""

    def __init__(self, ngram_buffer: NgramBuffer) -> None:
        self.ngram_buffer = ngram_buffer

    def propose(self, batch: DecodeBatch, kv: Tensor) -> Drafts:
        tokens = self.ngram_buffer.read(len(batch)).tokens[:, : batch.shape.depth]
        parents = torch.arange(batch.shape.depth, device=tokens.device)
        return Drafts(tokens, parents.expand_as(tokens))
