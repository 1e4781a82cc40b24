"""Logit bias, penalties and min_tokens, applied on the device to every node of a tree."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels import records
from .batch import Batch
from .request import Request


class Penalties:
    """Holds one row a seat, which only counts while a request that adjusts its logits sits there."""

    def __init__(self, seats: int, vocab_size: int, device: torch.device) -> None:
        self.counts = torch.zeros(seats, vocab_size, dtype=torch.int32, device=device)  # in the reply
        self.bias = torch.zeros(seats, vocab_size, device=device)
        self.in_prompt = torch.zeros(seats, vocab_size, dtype=torch.bool, device=device)
        self.stops = torch.zeros_like(self.in_prompt)

    def admit(self, request: Request) -> None:
        if not request.params.adjusts_logits:
            return
        seat, bias = request.seat, request.params.logit_bias or {}
        tokens = torch.tensor(request.tokens, device=self.counts.device)
        self.counts[seat] = tokens[request.prompt_length :].bincount(minlength=self.counts.shape[1])
        self.in_prompt[seat].zero_()[tokens[: request.prompt_length]] = True
        self.stops[seat].zero_()[tokens.new_tensor(list(request.stop_ids))] = True
        self.bias[seat].zero_()[tokens.new_tensor(list(bias))] = self.bias.new_tensor(list(bias.values()))

    def for_round(self, batch: Batch) -> records.Penalties:
        names = ("adjusted", "seats", "repetition", "presence", "frequency", "min_tokens_left")
        return records.Penalties(
            *map(batch.fields.__getitem__, names), self.counts, self.bias, self.in_prompt, self.stops
        )

    def record(self, batch: Batch, emitted: Tensor, accepted: Tensor) -> None:
        """Count `emitted` [B, K + 1], of which `accepted` + 1 are real."""
        real = torch.arange(emitted.shape[1], device=emitted.device) <= accepted[:, None]
        cells = batch.seats[:, None] * self.counts.shape[1] + emitted
        self.counts.view(-1).scatter_add_(0, cells.flatten(), real.flatten().int())
