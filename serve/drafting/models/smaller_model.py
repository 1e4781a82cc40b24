"""Serves a smaller model that has the target's tokenizer as a `DraftModel`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ....kernels.rows import Rows
from ...batch import DecodeBatch
from ...options import MAX_DEPTH
from ...targets.protocol import Target
from ..protocol import FinalTokens
from .protocol import Frontier


class SmallerModel:
    """`observe` costs a whole forward pass, so the engine skips it in rounds in which this model does not draft."""

    taps: Sequence[int] = ()
    max_depth = MAX_DEPTH
    lookahead = 0
    context_tokens: int | None = None
    drafts_block = False

    def __init__(self, model: Target, target_vocab_size: int, page_size: int) -> None:
        self.model, self.kv_shape, self.page_size = model, model.kv_shape, page_size
        # The two models may pad their vocabularies to different sizes.
        self.token_ids = torch.arange(min(model.vocab_size, target_vocab_size), device=model.device)

    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        self._run(final.tokens, final.rows, kv)

    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, None]:
        rows = self.model.kernels.place_tree(
            batch.tables, batch.prefix, frontier.parents, frontier.first, frontier.depth, self.page_size
        )
        logits = self.model.logits(self._run(frontier.tokens.flatten(), rows, kv))
        return logits[:, : len(self.token_ids)].contiguous().view(*frontier.tokens.shape, -1), None

    def _run(self, tokens: Tensor, rows: Rows, kv: Tensor) -> Tensor:
        hidden, _ = self.model(tokens.clamp(0, self.model.vocab_size - 1), rows, kv)
        return hidden
