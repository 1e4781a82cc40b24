"""A round's inputs and outputs, each packed into one buffer so that it takes one copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..kernels.records import Hints, Sampling
from .drafters.lookup import Hint
from .params import MAX_LOGPROBS
from .request import Request, TokenLogprob
from .tree import Shape

_FLOATS = {"temperature", "top_p", "min_p", "repetition", "presence", "frequency", "trust"}
_GREEDY_BELOW = 1e-5  # lower temperatures would overflow float32


@dataclass(frozen=True)
class Layout:
    """Everything that fixes a round's tensor shapes and operations, and so its CUDA graph."""

    requests: int
    pages: int
    shape: Shape
    adjusts: bool = False
    logprobs: bool = False

    def split(self, buffer: Tensor) -> dict[str, Tensor]:
        """Named views of `buffer` [size], which is int64; float64 fields share its bits."""
        views = zip(self._fields.items(), buffer.split([math.prod(shape) for shape in self._fields.values()]))
        return {
            name: (
                view.view(torch.float32)[: len(view)]
                if name == "trust"
                else view.view(torch.float64)
                if name in _FLOATS
                else view
            ).view(shape)
            for (name, shape), view in views
        }

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self._fields.values())

    @property
    def _fields(self) -> dict[str, tuple[int, ...]]:
        scalars = ["seats", "prefix", "roots", "temperature", "top_k", "top_p", "min_p", "seed"]
        scalars += ["adjusted", "min_tokens_left", "repetition", "presence", "frequency"] * self.adjusts
        widths = {
            "tables": self.pages,
            "forced": self.shape.depth + 1,
            "hints": self.shape.depth,
            "trust": self.shape.depth,
        }
        shapes: dict[str, tuple[int, ...]] = {name: (self.requests, width) for name, width in widths.items()}
        return shapes | dict.fromkeys(scalars, (self.requests,))


class Batch:
    """Views of a packed buffer on the device."""

    def __init__(self, layout: Layout, buffer: Tensor) -> None:
        self.layout, self.shape, self.fields = layout, layout.shape, layout.split(buffer)
        self.seats = self.fields["seats"]  # [B]
        self.prefix = self.fields["prefix"]  # [B] entries before the root, which is also the root's position
        self.roots = self.fields["roots"]  # [B]
        self.tables = self.fields["tables"]  # [B, P]
        self.forced = self.fields["forced"]  # [B, K + 1], -1 where the sample stands
        self.hints = Hints(self.fields["hints"], self.fields["trust"])
        self.sampling = Sampling(*(self.fields[name] for name in ("temperature", "top_k", "top_p", "min_p", "seed")))


def pack(layout: Layout, requests: list[Request], hints: list[Hint], spare_seat: int) -> Tensor:
    """The host buffer for a round. Rows beyond `requests` are padding, on the spare seat and the scratch page."""
    buffer = torch.from_numpy(np.zeros(layout.size, np.int64))
    fields = {name: view.numpy() for name, view in layout.split(buffer).items()}
    fields["seats"][:], fields["forced"][:] = spare_seat, -1
    for row, (request, hint) in enumerate(zip(requests, hints)):
        params, depth = request.params, layout.shape.depth
        values = {
            "seats": request.seat,
            "prefix": request.computed,
            "roots": request.tokens[-1],
            "temperature": params.temperature if (params.temperature or 0) >= _GREEDY_BELOW else 0,
            "top_k": max(params.top_k or 0, 0),
            "top_p": params.top_p,
            "min_p": params.min_p,
            "seed": request.seed,
        }
        if layout.adjusts:
            values |= {
                "adjusted": params.adjusts_logits,
                "min_tokens_left": params.min_tokens - request.generated,
                "repetition": params.repetition_penalty,
                "presence": params.presence_penalty,
                "frequency": params.frequency_penalty,
            }
        for name, value in values.items():
            fields[name][row] = value
        forced = request.forced[request.generated : request.generated + depth + 1]
        lists: dict[str, Sequence[float]] = {
            "tables": request.pages,
            "forced": forced,
            "hints": hint.tokens[:depth],
            "trust": hint.trust[:depth],
        }
        for name, items in lists.items():
            fields[name][row, : len(items)] = items
    return buffer


class Verdict:
    """One request's row of a round's result.

    The row holds the drafts accepted, the drafter's NaN flag, the path's K + 1 nodes and their samples; then, if
    asked for, one record a sample: the emitted token's logprob, the likeliest tokens' logprobs, and their ids.
    """

    def __init__(self, row: list[float], depth: int) -> None:
        self.broken_drafts = bool(row[1])
        self.path = [int(node) for node in row[3 : 3 + int(row[0])]]  # the accepted drafts
        self.sampled = [int(token) for token in row[3 + depth : 4 + depth + len(self.path)]]
        self._records = row[4 + 2 * depth :]
        self._record_size = len(self._records) // (depth + 1)

    def logprob(self, index: int, token: int, alternatives: int) -> TokenLogprob:
        logprob, *top = self._records[index * self._record_size : (index + 1) * self._record_size]
        ranked = sorted(zip(top[: len(top) // 2], top[len(top) // 2 :]), key=lambda pair: (-pair[0], pair[1]))
        return TokenLogprob(token, logprob, {int(token_id): value for value, token_id in ranked[:alternatives]})


def logprob_records(logits: Tensor, normalizer: Tensor, emitted: Tensor) -> Tensor:
    """`Verdict`'s records [B, (K + 1) * record size], from `logits` [B, K + 1, V]."""
    top = logits.topk(min(MAX_LOGPROBS, logits.shape[-1]))
    logprobs = torch.cat((logits.gather(2, emitted[:, :, None]), top.values), 2) - normalizer.view(*emitted.shape, 1)
    return torch.cat((logprobs.double(), top.indices.double()), 2).flatten(1)
