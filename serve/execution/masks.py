"""Carries a round's grammar masks to the device, and keeps the trees that they were made for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..batch import TreeMasks
from ..grammar.masks import mask_size
from ..shape import MAX_ROWS


class MaskBuffers:
    """They stay where they are, as graphs require. Only the rows of requests with a grammar mean anything."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._host = torch.empty(MAX_ROWS, mask_size(vocab_size) // 4, dtype=torch.int32)
        self._bytes, self._device = self._host.numpy().view(np.uint8), self._host.to(device)
        self._trees = torch.zeros(2, MAX_ROWS, dtype=torch.long, device=device)

    def views(self, active: Tensor, nodes: int) -> TreeMasks:
        requests = len(active)
        tokens, parents = self._trees[:, : requests * nodes].view(2, requests, nodes)
        return TreeMasks(active, self._device[: requests * nodes].view(requests, nodes, -1), tokens, parents)

    def write(self, masks: Sequence[Sequence[bytes | None] | None]) -> None:
        """For each request None, or a mask a node. A node whose mask is None may sample anything."""
        for request, own in enumerate(masks):
            if own is None:
                continue
            rows = slice(request * len(own), (request + 1) * len(own))
            for row, mask in zip(self._bytes[rows], own):
                row[:] = 0xFF if mask is None else np.frombuffer(mask, np.uint8)
            if self._device is not self._host:
                self._device[rows].copy_(self._host[rows])
