"""The records that kernels take, on any backend. The legend of shapes is in rows.py."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .rows import Rows

NO_TOKEN = -1  # the sample from logits that hold NaN or +inf, or that rule out every token


@dataclass(frozen=True)
class Scoring:
    """How a layer's queries score its keys. The defaults are Llama's."""

    scale: float | None = None  # multiplies each query-key product; None means 1 / sqrt(D)
    window: int = 0  # a row sees only this many positions, its own included; 0 means all of them
    cap: float = 0.0  # a score s becomes cap * tanh(s / cap); 0 leaves it unchanged
    sinks: Tensor | None = None  # [num_q_heads] float32: the score of one more key, whose value is zero
    num_kv_heads: int | None = None  # set if the layer uses only the first few of a slot's KV heads
    # The last two are for a block head, whose rows form chains.
    window_from_root: bool = False  # every row's window starts where its root's does
    two_way: bool = False  # a row also sees the rows after it

    def scale_for(self, head_size: int) -> float:
        return head_size**-0.5 if self.scale is None else float(self.scale)


USUAL_SCORING = Scoring()


class Attend(Protocol):
    def __call__(self, queries: Tensor, cache: Tensor, scoring: Scoring = USUAL_SCORING) -> Tensor:
        """Attend from the queries [T, num_q_heads, D] to one layer's cache, and return [T, num_q_heads * D]."""


class Linear(Protocol):
    """A linear layer, with its weights laid out for one backend."""

    @property
    def outputs(self) -> int: ...

    @property
    def bias(self) -> Tensor | None: ...

    def __call__(self, x: Tensor) -> Tensor:
        """Map [T, inputs] to [T, outputs]."""

    def look_up(self, outputs: Tensor) -> Tensor:
        """Return the weights [T, inputs] of `outputs` [T]. An embedding is a `Linear` that is read in this way."""


@dataclass(frozen=True)
class ExpertPairs:
    """A layer's pairs, sorted by expert. Pair t * top_k + j is token t together with the j-th expert that it chose."""

    order: Tensor  # [T * top_k] expert e has the pairs order[starts[e]:starts[e + 1]]
    starts: Tensor  # [E + 1]
    top_k: int

    @property
    def tokens(self) -> int:
        return self.order.shape[0] // self.top_k


class ExpertLinear(Protocol):
    """One linear layer for each of E experts. Only the chosen experts' weights are read."""

    def __call__(self, x: Tensor, pairs: ExpertPairs, gated: bool = False) -> Tensor:
        """Map [T, 1 or top_k, inputs] to [T, top_k, outputs]. With `gated`, `swiglu` then halves the outputs."""

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        """Return the weights [E, outputs, inputs] that the layer multiplies by, and the biases [E, outputs]."""


@dataclass(frozen=True)
class Layer:
    """A Llama layer, with q, k and v in one matrix, and gate and up in another."""

    attention_norm: Tensor | None  # None in a head, which computes the attention's input itself
    qkv: Linear
    qk_norm: Tensor | None
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    window: int = 0
    window_from_root: bool = False
    two_way: bool = False

    @property
    def scoring(self) -> Scoring:
        return Scoring(window=self.window, window_from_root=self.window_from_root, two_way=self.two_way)


class Stack(Protocol):
    """A run of consecutive layers."""

    def __call__(
        self, stream: Tensor, rows: Rows, caches: Tensor, taps: Sequence[int] = (), first_input: Tensor | None = None
    ) -> dict[int, Tensor]:
        """Run the layers, and return the residual stream [T, H] as it enters each layer in `taps`.

        The stream that leaves the last layer is returned too, with the number of layers as its key. `caches` is
        [layers, S, 2, num_kv_heads, D]. `first_input` is the attention's input in a layer that has no attention norm.
        """


@dataclass(frozen=True)
class Sampling:
    """The sampling settings, with one entry per request. All are [B]. Fractions are float64, and the rest int64."""

    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 keeps every token
    top_p: Tensor
    min_p: Tensor
    seed: Tensor


@dataclass(frozen=True)
class Penalties:
    """A round's penalty settings [B], and the tables [running requests, V] that are kept between rounds."""

    active: Tensor  # whether the request changes its logits at all
    request_indices: Tensor  # its row in the tables
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    min_tokens_left: Tensor
    counts: Tensor  # how often each token occurs in the reply
    bias: Tensor
    in_prompt: Tensor
    stops: Tensor


@dataclass(frozen=True)
class NgramDrafts:
    """Each request's next tokens as lookup or its grammar predicts them. Both tensors are [B, at least K]."""

    tokens: Tensor
    hit_rates: Tensor  # float32: the probability that a token is right if those before it are, or 0 if there is none


@dataclass(frozen=True)
class Candidates:
    """The nodes that may enter a tree, in a row of `width` for each depth. All tensors are [B, (K + 1) * width].

    Candidate 0 is the root. The first candidate of each row is the n-gram draft's token, and the rest are the children
    of the nodes that were expanded at the depth above.
    """

    chances: Tensor  # the probability that the target accepts the node and all its ancestors
    tokens: Tensor
    parents: Tensor  # indices of candidates
    numbers: Tensor  # each candidate's node number in the tree, once it has been chosen
    width: int

    @staticmethod
    def empty(requests: int, depth: int, width: int, device: torch.device) -> Candidates:
        shape = (requests, (depth + 1) * width)
        tokens, parents, numbers = (torch.zeros(shape, dtype=torch.long, device=device) for _ in range(3))
        return Candidates(torch.zeros(shape, dtype=torch.float32, device=device), tokens, parents, numbers, width)

    @property
    def depths(self) -> int:
        return self.tokens.shape[1] // self.width


@dataclass(frozen=True)
class DraftStep:
    """The draft model's logits for the R nodes per request that it expanded at one depth."""

    depth: int
    expanded: Tensor  # [B, R] indices of candidates
    logits: Tensor  # [B, R, C], or [B, 1, C] if all R nodes have the same; may be overwritten
    token_ids: Tensor  # [C] the target's id for each logit
    fan: int  # how many children to keep for each node
    ngram_depth: int  # how deep the n-gram draft is followed: depth + 1, or deeper after the last step
