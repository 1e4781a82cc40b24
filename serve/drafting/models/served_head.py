"""The base class of served heads. It copies a head to the target's device and runs it on the target's kernels."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ....heads.config import LayeredConfig
from ....heads.modules import Head
from ....heads.rotary import rotary_table
from ....kernels.records import Linear
from ...batch import DecodeBatch
from ...options import MAX_DEPTH
from ...targets.general.layers import OutputLayer
from ...targets.protocol import TargetEnds
from ..protocol import NO_KV, FinalTokens
from .protocol import Frontier


class OnKernels(nn.Module):
    """A module that replaces one of a head's linear layers or norms, and calls a kernel."""

    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = forward

    def __call__(self, x: Tensor) -> Tensor:  # this skips nn.Module's hooks, which cost as much as a small kernel
        return self.forward(x)


class ServedHead(ABC):
    """A trained head as a `DraftModel`. Each kind of head has a subclass that implements the abstract methods."""

    taps: Sequence[int]
    kv_shape = NO_KV
    drafts_block = False

    def __init__(self, head: Head, target: TargetEnds, page_size: int, requests: int, rounded: bool) -> None:
        """Copy the head to the target's device, with state for `requests` request indices.

        With `rounded`, the weights are quantized to 8 bits. Drafts need not be exact, and a step reads half as much.
        """
        self.head = copy.deepcopy(head).to(target.device, target.dtype).requires_grad_(False)
        ids = self.head.token_ids
        ids = torch.arange(target.vocab_size, device=target.device) if ids is None else ids
        self.token_ids = ids.long().clamp(max=target.vocab_size - 1)
        self.kernels, self.page_size = target.kernels, page_size
        self.states = torch.zeros(requests, head.config.hidden_size, dtype=target.dtype, device=target.device)
        self.taps, self.rounded = head.config.taps_for(target.num_layers), rounded
        self._own_embedding = getattr(self.head, "embed_tokens", None)
        self._target_embed, self.target_logits, self._vocab_size = target.embed, target.logits, target.vocab_size
        if isinstance(target.logits, OutputLayer) and not head.config.predicts_final_state:
            self.target_logits = target.logits.linear
        self.max_depth, self.lookahead = min(head.config.max_depth or MAX_DEPTH, MAX_DEPTH), head.config.lookahead
        self.context_tokens = head.config.context_tokens
        self.prepare(target)

    @abstractmethod
    def prepare(self, target: TargetEnds) -> None:
        """Pack the weights of `self.head` for the kernels, and set `kv_shape` if the head has attention."""

    @abstractmethod
    def observe(self, final: FinalTokens, kv: Tensor) -> None:
        """Take in the tokens that have become final, as `DraftModel.observe` describes."""

    @abstractmethod
    def step(self, batch: DecodeBatch, frontier: Frontier, kv: Tensor) -> tuple[Tensor, Tensor | None]:
        """Draft one depth, as `DraftModel.step` describes."""

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._own_embedding is None:
            return self._target_embed(tokens)
        table = self._own_embedding.weight.data
        return table.index_select(0, tokens.clamp(max=len(table) - 1) if len(table) < self._vocab_size else tokens)

    def _inherited_states(self, batch: DecodeBatch, frontier: Frontier) -> Tensor:
        """Return the state [B * R, H] of each frontier node's parent. A root gets its request's row of `states`."""
        if frontier.states is None:
            return self.states.index_select(0, batch.request_indices)
        parents = frontier.parents[:, frontier.first :, None].expand(-1, -1, frontier.states.shape[2])
        return frontier.states.gather(1, parents).flatten(0, 1)

    def _rotary_table(self, config: LayeredConfig, target: TargetEnds, length: int) -> Tensor:
        """Build a rotary table of this length, even if that is longer than the head's config allows."""
        angles = rotary_table(config.rope_parameters, config.head_dim, config.max_position_embeddings, length)
        return angles.to(target.device, target.dtype)

    def _pack(self, *layers: nn.Linear, logits: bool = False, rounded: bool = True) -> Linear:
        """Pack layers that share their input into one matrix."""
        weight = torch.cat([layer.weight for layer in layers])
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        return self.kernels.pack_linear(weight, bias, logits=logits, rounded=self.rounded and rounded)

    def _pack_qk_norms(self, config: LayeredConfig, q_norm: nn.RMSNorm, k_norm: nn.RMSNorm) -> Tensor:
        """Return the weights [num_q_heads + num_kv_heads, D] of the two norms, with a row per attention head."""
        query_rows = q_norm.weight.data.expand(config.num_q_heads, -1)
        return torch.cat((query_rows, k_norm.weight.data.expand(config.num_kv_heads, -1)))

    def _move_onto_kernels(self, unrounded: Sequence[str] = ()) -> None:
        """Replace the head's linear layers and norms, so that its own `forward` runs on the kernels."""
        add_norm = self.kernels.add_norm

        def norm(weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
            return lambda x: add_norm(x, None, weight, eps)[0]

        for name, module in list(self.head.named_modules()):
            if isinstance(module, nn.Linear):
                linear = self._pack(module, logits=name.startswith("lm_head"), rounded=name not in unrounded)
                self.head.set_submodule(name, OnKernels(linear))
            elif isinstance(module, nn.RMSNorm):
                self.head.set_submodule(name, OnKernels(norm(module.weight.data, module.eps or 0.0)))

    def _logits(self, hidden: Tensor, depth: int) -> Tensor:
        own_layer = self.head.output_layer(depth)
        return self.target_logits(hidden) if own_layer is None else own_layer(hidden)
