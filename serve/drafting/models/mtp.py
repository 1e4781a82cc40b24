"""Serves an MTP layer. It drafts as EAGLE does, but its layer is the target family's own."""

from __future__ import annotations

import torch
from torch import Tensor

from ....heads.mtp import MtpHead
from ....kernels.rows import Rows
from ...batch import DecodeBatch
from ...targets.general.single_layer import SingleLayer
from ...targets.protocol import TargetEnds
from ..protocol import FinalTokens
from .protocol import Frontier
from .served_head import ServedHead


class ServedMtp(ServedHead):
    """Keeps one layer of KV. `states` holds the target's final hidden state at the token before each request's root."""

    head: MtpHead

    def __init__(self, head: MtpHead, target: TargetEnds, page_size: int, requests: int, rounded: bool) -> None:
        self._buffers = dict(head.named_buffers())
        super().__init__(head, target, page_size, requests, rounded)

    def prepare(self, target: TargetEnds) -> None:
        head = self.head.cpu()
        # A router's bias is large beside the differences that choose the experts, so it must not be cast to 16 bits.
        unrounded = {name: buffer.to("cpu", torch.float32, copy=True) for name, buffer in self._buffers.items()}
        head.load_state_dict(unrounded, strict=False, assign=True)
        angles = head.rotary_table(target.max_positions).to(target.dtype)[:, :, None]

        def example_pass() -> None:
            ones = torch.ones(2, 1, head.config.hidden_size, dtype=target.dtype)
            window = torch.full((1, 1, 1, 1), head.config.layer_window)  # `ModelTrace` reads the window from the mask
            head(ones, ones, angles[:, :2], attention_mask=window)

        self.layer = SingleLayer(head, example_pass, target, self.rounded)
        self.kv_shape, self.angles = self.layer.kv_shape, angles.to(target.device)

    def _inputs(self, tokens: Tensor, states: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        angles = self.angles.index_select(1, rows.positions.clamp(0, self.angles.shape[1] - 1))
        return self._embed(tokens)[:, None], states[:, None], angles

    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        assert final.features is not None
        self.layer.store_kv(final.rows, kv, *self._inputs(final.next_tokens, final.features, final.rows))
        self.states.index_copy_(0, final.request_indices, final.features.index_select(0, final.last))

    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, Tensor]:
        prefix = (batch.prefix - 1).clamp(min=0)  # the row that embeds the root is one position before the root
        rows = self.kernels.place_tree(
            batch.tables, prefix, frontier.parents, frontier.first, frontier.depth, self.page_size
        )
        inputs = self._inputs(frontier.tokens.flatten(), self._inherited_states(batch, frontier), rows)
        hidden = self.layer(rows, kv, *inputs)[:, 0]
        logits = self._logits(hidden, frontier.depth).view(*frontier.tokens.shape, -1)
        states = hidden.view(*frontier.tokens.shape, -1)
        return logits, states if frontier.states is None else torch.cat((frontier.states, states), 1)
