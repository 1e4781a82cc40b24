"""Serves an EAGLE-1, EAGLE-2 or EAGLE-3 head."""

from __future__ import annotations

import torch
from torch import Tensor

from ....heads.eagle import DraftLayer, EagleHead
from ....kernels.records import Layer
from ...batch import DecodeBatch
from ...targets.protocol import KVShape, TargetEnds
from ..protocol import FinalTokens
from .protocol import Frontier
from .served_head import ServedHead


class ServedEagle(ServedHead):
    """`states` holds the head's input state at the token before each request's root.

    `observe` computes only the keys and values of the last layer, so it costs little to keep a head of one layer up to
    date in rounds without drafts.
    """

    head: EagleHead

    def prepare(self, target: TargetEnds) -> None:
        config, layers = self.head.config, [self.head.layer, *self.head.later_layers]
        self.angles = self._rotary_table(config, target, target.max_positions)
        self.kv_shape = KVShape(len(layers), config.num_kv_heads, config.head_dim)
        fused, eps = [self._fuse(layer) for layer in layers], config.rms_norm_eps
        self.stack = self.kernels.stack(fused, self.angles, eps)
        self.all_except_last = self.kernels.stack(fused[:-1], self.angles, eps) if fused[:-1] else None
        self.last_input_norm, qk_norm = fused[-1].attention_norm, fused[-1].qk_norm
        self.key_norm = None if qk_norm is None else qk_norm[config.num_q_heads :].clone()
        self.keys_and_values = self._pack(layers[-1].k_proj, layers[-1].v_proj)
        del self.head.layer, self.head.later_layers
        self._move_onto_kernels()

    def _fuse(self, layer: DraftLayer) -> Layer:
        config, input_norm, qk_norm = self.head.config, getattr(layer, "input_layernorm", None), None
        if layer.q_norm is not None and layer.k_norm is not None:
            qk_norm = self._pack_qk_norms(config, layer.q_norm, layer.k_norm)
        return Layer(
            attention_norm=None if input_norm is None else input_norm.weight.data,
            qkv=self._pack(layer.q_proj, layer.k_proj, layer.v_proj),
            qk_norm=qk_norm,
            out=self._pack(layer.o_proj),
            mlp_norm=layer.post_attention_layernorm.weight.data,
            gate_up=self._pack(layer.gate_proj, layer.up_proj),
            down=self._pack(layer.down_proj),
            window=config.sliding_window or 0,
        )

    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        assert final.features is not None
        states, eps = self.head.first_state(final.features), self.head.config.rms_norm_eps
        attention_input, stream = self.head.enter(self._embed(final.next_tokens), states)
        if self.all_except_last is not None and self.last_input_norm is not None:
            stream = self.all_except_last(stream, final.rows, kv, first_input=attention_input)[len(kv) - 1]
            attention_input, _ = self.kernels.add_norm(stream, None, self.last_input_norm, eps)
        keys_and_values = self.keys_and_values(attention_input)
        self.kernels.rotate_and_store(keys_and_values, self.angles, kv[-1], final.rows, self.key_norm, eps)
        self.states.index_copy_(0, final.request_indices, states.index_select(0, final.last))

    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, Tensor]:
        prefix = (batch.prefix - 1).clamp(min=0)  # the row that embeds the root is one position before the root
        rows = self.kernels.place_tree(
            batch.tables, prefix, frontier.parents, frontier.first, frontier.depth, self.page_size
        )
        inherited = self._inherited_states(batch, frontier)
        attention_input, stream = self.head.enter(self._embed(frontier.tokens.flatten()), inherited)
        hidden, states = self.head.leave(self.stack(stream, rows, kv, first_input=attention_input)[len(kv)])
        logits = self._logits(hidden, frontier.depth).view(*frontier.tokens.shape, -1)
        states = states.view(*frontier.tokens.shape, -1)
        return logits, states if frontier.states is None else torch.cat((frontier.states, states), 1)
