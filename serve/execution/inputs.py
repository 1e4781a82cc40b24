"""The buffers that carry a round's input to the device. They never move, as graphs require."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.records import NgramDrafts, Penalties, Sampling
from ..batch import DecodeBatch, TreeMasks
from ..grammar.masks import mask_size
from ..options import MAX_DEPTH
from ..params import SamplingParams
from ..shape import MAX_ROWS, Shape
from .records import Admission, RoundInput

NEVER_SAMPLED = -2  # a draft with this token is never accepted, not even by a failed sample, which is -1
GREEDY_BELOW = 1e-5  # lower temperatures would overflow float32
_NOTHING = np.zeros(0)
_CHANGING = ("request_indices", "prefix", "roots", "min_tokens_left")
_FRACTIONS = ("temperature", "top_p", "min_p", "repetition", "presence", "frequency")
# Each field is one int64 per request. A fraction is stored as the bits of a float64.
_FIELDS = (*_CHANGING, "top_k", "seed", "active", "masked", *_FRACTIONS)


class Layout(NamedTuple):
    """Everything that determines a round's tensor shapes and operations, and therefore its graph."""

    requests: int
    shape: Shape
    penalties: bool  # whether logits may be changed: by penalties, or by a grammar's masks


class RequestSettings(NamedTuple):
    """A request's settings, converted once into the form that all its rounds use."""

    fields: tuple[int, ...]  # the values of the _FIELDS that never change
    min_tokens: int = 0
    has_penalties: bool = False
    logprobs: int | None = None

    @staticmethod
    def of(params: SamplingParams, seed: int) -> RequestSettings:
        temperature = params.temperature if (params.temperature or 0) >= GREEDY_BELOW else 0
        penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        bits = struct.unpack("6q", struct.pack("6d", temperature, params.top_p, params.min_p, *penalties))
        masked = params.structured_outputs is not None
        fields = (max(int(params.top_k or 0), 0), seed, int(params.adjusts_logits), int(masked), *bits)
        # Under a grammar, the masks enforce min_tokens, because the grammar may have to end the reply sooner.
        min_tokens = 0 if masked else int(params.min_tokens)
        return RequestSettings(fields, min_tokens, params.adjusts_logits or masked, params.logprobs)


class InputBuffers:
    """The per-request inputs of a round.

    Rows after the round's requests are padding. They decode greedily on the scratch page, and their request index is
    `spare_index`.
    """

    def __init__(
        self, max_requests: int, max_pages: int, spare_index: int, page_size: int, device: torch.device, lookahead: int
    ) -> None:
        """Allocate the buffers. `lookahead` is that of the drafter."""
        room = max_requests + max_requests % 2  # every field then is 16-byte aligned, which Triton specializes on
        self._field_words = len(_FIELDS) * room
        self._ngram_start = self._field_words + room * (MAX_DEPTH + 1)  # n-gram drafts follow the forced tokens
        self._host = torch.zeros(self._ngram_start + 2 * room * MAX_DEPTH, dtype=torch.long)
        self._host_tables = torch.zeros(room, max_pages, dtype=torch.long)
        self._device, self._device_tables = self._host.to(device), self._host_tables.to(device)
        self._by_request = self._host[: self._field_words].view(len(_FIELDS), room).numpy().T
        self._forced, self._tables = self._host[self._field_words :].numpy(), self._host_tables.numpy()
        self._ngram_arrays = [part.numpy() for part in self._ngram_parts(self._host)]
        self._padding = np.array([spare_index] + [0] * (len(_FIELDS) - 1))
        self._page_size, self._lookahead = page_size, lookahead

    def _ngram_parts(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat buffers for the n-gram drafts' tokens and hit rates."""
        tokens, hit_rates = words[self._ngram_start :].chunk(2)
        return tokens, hit_rates.view(torch.float32)

    def write(self, layout: Layout, round_input: RoundInput, settings: list[RequestSettings]) -> None:
        count, path_length = len(settings), layout.shape.depth + 1
        pages, forced = round_input.pages, round_input.forced
        changing = zip(round_input.request_indices, round_input.prefixes, round_input.roots, round_input.generated)
        if count:
            self._by_request[:count] = [
                (index, prefix, root, own.min_tokens - done, *own.fields)
                for (index, prefix, root, done), own in zip(changing, settings)
            ]
        self._forced[: layout.requests * path_length] = -1
        for row in range(count):
            self._tables[row, : len(pages[row])] = pages[row]
            if forced[row]:
                self._forced[row * path_length : row * path_length + len(forced[row])] = forced[row]
        if depth := layout.shape.depth:
            for buffer, drafts in zip(self._ngram_arrays, round_input.ngram_drafts or (_NOTHING, _NOTHING)):
                buffer[: drafts.size], buffer[drafts.size : layout.requests * depth] = drafts.ravel(), 0
        padding_pages = max(layout.shape.lookahead, self._lookahead) // self._page_size + 1
        if count < layout.requests:
            self._by_request[count : layout.requests] = self._padding
            self._tables[count : layout.requests, :padding_pages] = 0
        if self._device is not self._host:
            used = (slice(layout.requests), slice(max([padding_pages, *map(len, pages)])))
            self._device.copy_(self._host)
            self._device_tables[used].copy_(self._host_tables[used])

    def write_padding(self, layout: Layout) -> None:
        self.write(layout, RoundInput(layout.shape, [], [], [], [], [], []), [])

    def batch(self, layout: Layout, tables: PenaltyTables, masks: MaskBuffers) -> DecodeBatch:
        """Return a batch whose tensors are views of the buffers on the device."""
        requests, path_length = layout.requests, layout.shape.depth + 1
        rows = self._device[: self._field_words].view(len(_FIELDS), -1)[:, :requests]
        fields = {name: row.view(torch.float64) if name in _FRACTIONS else row for name, row in zip(_FIELDS, rows)}
        penalty_fields = ("active", "request_indices", "repetition", "presence", "frequency", "min_tokens_left")
        penalties = Penalties(**{name: fields[name] for name in penalty_fields}, **vars(tables))
        depth = layout.shape.depth
        ngram_parts = [part[: requests * depth].view(requests, depth) for part in self._ngram_parts(self._device)]
        return DecodeBatch(
            layout.shape,
            fields["request_indices"],
            fields["prefix"],
            fields["roots"],
            tables=self._device_tables[:requests],
            forced=self._device[self._field_words :][: requests * path_length].view(requests, path_length),
            sampling=Sampling(**{name: fields[name] for name in ("temperature", "top_k", "top_p", "min_p", "seed")}),
            penalties=penalties if layout.penalties else None,
            masks=masks.views(fields["masked"], layout.shape.nodes) if layout.penalties else None,
            ngram_drafts=NgramDrafts(*ngram_parts) if depth else None,
        )


class MaskBuffers:
    """A round's grammar masks, and the trees that they were made for. Only requests with a grammar use their rows."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._host = torch.empty(MAX_ROWS, mask_size(vocab_size) // 4, dtype=torch.int32)
        self._bytes, self._device = self._host.numpy().view(np.uint8), self._host.to(device)
        self._trees = torch.zeros(2, MAX_ROWS, dtype=torch.long, device=device)

    def views(self, active: Tensor, nodes: int) -> TreeMasks:
        requests = len(active)
        tokens, parents = self._trees[:, : requests * nodes].view(2, requests, nodes)
        return TreeMasks(active, self._device[: requests * nodes].view(requests, nodes, -1), tokens, parents)

    def write(self, masks: Sequence[Sequence[bytes | None] | None]) -> None:
        """Copy the masks to the device. Each request has None, or for each node a mask or None.

        A node without a mask is taken out of the previewed tree, since its sample could break the grammar.
        """
        unmasked: list[int] = []
        for request, own in enumerate(masks):
            if own is None:
                continue
            first = request * len(own)
            for row, mask in enumerate(own, first):
                if mask is None:
                    unmasked.append(row)
                self._bytes[row] = 0xFF if mask is None else np.frombuffer(mask, np.uint8)
            if self._device is not self._host:
                self._device[first : first + len(own)].copy_(self._host[first : first + len(own)])
        if unmasked:
            self._trees[0].index_fill_(0, torch.tensor(unmasked).to(self._trees.device), NEVER_SAMPLED)


def _zeros(rows: int, columns: int, dtype: type, device: torch.device) -> torch.Tensor:
    """Return zeros that take no memory on a CPU until they are written. `torch.zeros` would write them all."""
    return torch.from_numpy(np.zeros((rows, columns), dtype)).to(device)


class PenaltyTables:
    """What logit bias, penalties and min_tokens need to know about each running request.

    There is one row per request index. A row is only read while a request that changes its logits holds that index.
    """

    def __init__(self, rows: int, vocab_size: int, device: torch.device) -> None:
        self.counts = _zeros(rows, vocab_size, np.int32, device)  # how often each token occurs in the reply
        self.bias = _zeros(rows, vocab_size, np.float32, device)
        self.in_prompt = _zeros(rows, vocab_size, np.bool_, device)
        self.stops = _zeros(rows, vocab_size, np.bool_, device)

    def admit(self, admission: Admission) -> None:
        row, bias = admission.request_index, admission.params.logit_bias or {}
        prompt, reply, stops, biased = (
            torch.tensor(list(tokens), dtype=torch.long, device=self.counts.device)
            for tokens in (admission.prompt, admission.reply, admission.stop_ids, bias)
        )
        self.counts[row] = reply.bincount(minlength=self.counts.shape[1])
        self.in_prompt[row].zero_()[prompt] = True
        self.stops[row].zero_()[stops] = True
        self.bias[row].zero_()[biased] = self.bias.new_tensor(list(bias.values()))
        if suppressed := admission.params.suppress_tokens:
            self.bias[row].index_fill_(0, prompt.new_tensor(suppressed), -torch.inf)
