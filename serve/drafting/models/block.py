"""Serves a DFlash or DSpark head. One pass per round gives the logits of every depth."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ....heads.block import BlockHead, BlockLayer, BlockMask, MarkovHead
from ....kernels.records import Layer
from ...batch import DecodeBatch
from ...targets.protocol import KVShape, TargetEnds
from ..protocol import FinalTokens
from .protocol import Frontier
from .served_head import ServedHead


class ServedBlockHead(ServedHead):
    """Drafts from a block whose anchor is the round's root.

    The KV cache holds the context. The block's own keys and values go into the entries from the root on, and `observe`
    later overwrites them with the context of the accepted tokens. Nothing else is kept between rounds.
    """

    head: BlockHead
    drafts_block = True

    def prepare(self, target: TargetEnds) -> None:
        config, layers = self.head.config, self.head.layers
        self.kv_shape = KVShape(len(layers), config.num_kv_heads, config.head_dim)
        self.angles = self._rotary_table(config, target, target.max_positions + config.block_size)
        self.chain = torch.arange(-1, config.block_size - 1, device=target.device).clamp(min=0)  # each row's parent
        self.mask_tokens = torch.full_like(self.chain[1:], config.mask_token_id)

        fused = [self._fuse(layer, mask) for layer, mask in zip(layers, config.layer_masks)]
        self.stack = self.kernels.stack(fused, self.angles, config.rms_norm_eps)
        attentions = [layer.self_attn for layer in layers]
        self.context_kv = self._pack(*(each for own in attentions for each in (own.k_proj, own.v_proj)))
        self.key_norms = [own.k_norm.weight.data.repeat(config.num_kv_heads, 1) for own in attentions]
        markov = self.head.markov_head
        self.markov = markov and _ServedMarkov(markov, target, self.token_ids, self.rounded)
        del self.head.layers, self.head.markov_head, self.head.confidence_head
        # `fc` reads taps that are not normalised, and their few huge channels would magnify the error of 8-bit weights.
        self._move_onto_kernels(unrounded=["fc"])

    def _fuse(self, layer: BlockLayer, mask: BlockMask) -> Layer:
        config, attention, mlp = self.head.config, layer.self_attn, layer.mlp
        return Layer(
            attention_norm=layer.input_layernorm.weight.data,
            qkv=self._pack(attention.q_proj, attention.k_proj, attention.v_proj),
            qk_norm=self._pack_qk_norms(config, attention.q_norm, attention.k_norm),
            out=self._pack(attention.o_proj),
            mlp_norm=layer.post_attention_layernorm.weight.data,
            gate_up=self._pack(mlp.gate_proj, mlp.up_proj),
            down=self._pack(mlp.down_proj),
            window=mask.window + mask.window_from_anchor,  # a kernel's window counts the root too
            window_from_root=mask.window_from_anchor,
            two_way=not mask.causal,
        )

    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        assert final.features is not None
        by_layer = self.context_kv(self.head.context(final.features)).chunk(len(kv), 1)
        eps = self.head.config.rms_norm_eps
        for keys_and_values, cache, key_norm in zip(by_layer, kv, self.key_norms):
            self.kernels.rotate_and_store(keys_and_values, self.angles, cache, final.rows, key_norm, eps)

    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of one depth. The first step runs the block, and passes all its logits on as the states."""
        by_slot = self._run_block(batch, kv) if frontier.states is None else frontier.states
        logits = by_slot[:, frontier.depth, None]  # [B, 1, C]
        if self.markov:
            return logits + self.markov(frontier.tokens), by_slot
        return logits.contiguous(), by_slot

    def _run_block(self, batch: DecodeBatch, kv: Tensor) -> Tensor:
        """Return the logits [B, steps, C] of the slots that the round uses.

        The whole block runs even if the round uses fewer slots, since any row may attend to any other.
        """
        config, requests = self.head.config, len(batch)
        tokens = torch.cat((batch.roots[:, None], self.mask_tokens.expand(requests, -1)), 1)
        parents = self.chain.expand(requests, -1)
        rows = self.kernels.place_tree(batch.tables, batch.prefix, parents, 0, config.block_size - 1, self.page_size)
        stream = self.stack(self._embed(tokens.flatten()), rows, kv)[len(kv)]
        slots = stream.view(*tokens.shape, -1)[:, -config.num_slots :]
        hidden = self.head.norm(slots[:, : batch.shape.steps].flatten(0, 1))
        return self._logits(hidden, 0).view(requests, batch.shape.steps, -1)


class _ServedMarkov:
    """The Markov head on the kernels. It is resized, since the target's vocabulary may have different padding."""

    def __init__(self, markov: MarkovHead, target: TargetEnds, token_ids: Tensor, rounded: bool) -> None:
        self.codes = _with_rows(markov.markov_w1.weight.data, target.vocab_size)
        weight = _with_rows(markov.markov_w2.weight.data, len(token_ids))
        self.output = target.kernels.pack_linear(weight, logits=True, rounded=rounded)

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the terms [B, R, C] that `tokens` [B, R] add to the logits of their children."""
        return self.output(self.codes.index_select(0, tokens.flatten())).view(*tokens.shape, -1)


def _with_rows(matrix: Tensor, rows: int) -> Tensor:
    """Cut the matrix to this many rows, or pad it with rows of zeros."""
    return F.pad(matrix, (0, 0, 0, rows - len(matrix)))
