"""The buffers that carry a round's input to the device. They never move, as graphs require."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.records import NgramDrafts, Penalties, Sampling
from ..batch import DecodeBatch, TreeMasks
from ..drafting.protocol import Drafter
from ..grammar.masks import mask_size
from ..options import MAX_DEPTH
from ..params import SamplingParams
from ..shape import MAX_ROWS, Shape
from .device_queue import upload
from .records import Admission, RoundInput

NEVER_SAMPLED = -2  # a draft with this token is never accepted, not even by a failed sample, which is -1
GREEDY_BELOW = 1e-5  # lower temperatures would overflow float32
_NOTHING = np.zeros(0)
_CHANGING = ("prefix", "roots", "min_tokens_left")
_FRACTIONS = ("temperature", "top_p", "min_p", "repetition", "presence", "frequency")
# Each field is one int64 per request. A fraction is stored as the bits of a float64.
_FIELDS = (*_CHANGING, "request_indices", "top_k", "seed", "active", "masked", *_FRACTIONS)


class Layout(NamedTuple):
    """Everything that determines a round's tensor shapes and operations, and therefore its graph."""

    requests: int
    shape: Shape
    penalties: bool  # whether logits may be changed: by penalties, or by a grammar's masks


@dataclass(frozen=True, eq=False)
class RequestSettings:
    """A request's settings, converted once into the form that all its rounds use. Each admission makes a new one."""

    fields: tuple[int, ...]  # the values of the _FIELDS from top_k on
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

    The device is idle while these are written, so a round writes only what differs from the round before it. No round
    may be in flight at that time, because on a CPU the host's buffers are the device's.
    """

    def __init__(
        self,
        max_requests: int,
        max_pages: int,
        spare_index: int,
        page_size: int,
        device: torch.device,
        drafter: Drafter,
    ) -> None:
        room = max_requests + max_requests % 2  # every field then is 16-byte aligned, which Triton specializes on
        self._field_words = len(_FIELDS) * room
        self._ngram_start = self._field_words + room * (MAX_DEPTH + 1)  # n-gram drafts follow the forced tokens
        self._host = torch.zeros(self._ngram_start + 2 * room * MAX_DEPTH, dtype=torch.long)
        self._has_window = drafter.context_tokens is not None  # the drafter's page tables then follow the target's
        self._host_tables = torch.zeros(1 + self._has_window, room, max_pages, dtype=torch.long)
        self._device, self._device_tables = self._host.to(device), self._host_tables.to(device)
        by_field = self._host[: self._field_words].view(len(_FIELDS), room).numpy()
        self._by_request, (self._prefixes, self._roots, self._min_tokens_left) = by_field.T, by_field[: len(_CHANGING)]
        self._forced, self._tables = (
            self._host[self._field_words : self._ngram_start].numpy(),
            self._host_tables.numpy(),
        )
        self._ngram_arrays = [part.numpy() for part in self._ngram_parts(self._host)]
        self._padding = np.array([spare_index if name == "request_indices" else 0 for name in _FIELDS])
        self._written: tuple[int, int, list[RequestSettings]] | None = None  # the arguments of `_write_requests`
        self._page_counts: list[int] = []  # how many pages of each row's table have been written
        self._min_tokens: list[int] = []  # empty if no request has any
        self._holds_forced = True
        self._page_size, self._lookahead = page_size, drafter.lookahead

    def _ngram_parts(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flat buffers for the n-gram drafts' tokens and hit rates."""
        tokens, hit_rates = words[self._ngram_start :].chunk(2)
        return tokens, hit_rates.view(torch.float32)

    def write(self, layout: Layout, round_input: RoundInput, settings: list[RequestSettings]) -> None:
        count, depth = len(settings), layout.shape.depth
        padding_pages = max(layout.shape.lookahead, self._lookahead) // self._page_size + 1
        has_new_rows = self._written != (layout.requests, padding_pages, settings)
        if has_new_rows:
            self._write_requests(layout.requests, padding_pages, settings, round_input.request_indices)
        self._prefixes[:count], self._roots[:count] = round_input.prefixes, round_input.roots
        if self._min_tokens:
            self._min_tokens_left[:count] = np.subtract(self._min_tokens, round_input.generated)
        if self._holds_forced or round_input.forced:
            self._write_forced(round_input.forced, depth + 1)
        if depth:
            arrays: Sequence[np.ndarray] = round_input.ngram_drafts or (_NOTHING, _NOTHING)
            for buffer, drafts in zip(self._ngram_arrays, arrays):
                buffer[: drafts.size], buffer[drafts.size : layout.requests * depth] = drafts.ravel(), 0
        has_new_pages = self._write_new_pages(round_input.pages, round_input.window_pages or round_input.pages)
        if self._device is not self._host:
            upload(self._device, self._host)
            if has_new_rows or has_new_pages:
                used = (slice(layout.requests), slice(max([padding_pages, *self._page_counts])))
                for on_device, on_host in zip(self._device_tables, self._host_tables):
                    upload(on_device[used], on_host[used])

    def _write_requests(
        self, rows: int, padding_pages: int, settings: list[RequestSettings], request_indices: Sequence[int]
    ) -> None:
        """Write what stays the same for as long as the same requests run, and the padding."""
        count = len(settings)
        self._by_request[:rows], self._tables[:, count:rows, :padding_pages] = self._padding, 0
        if count:
            fields = [(index, *own.fields) for index, own in zip(request_indices, settings)]
            self._by_request[:count, len(_CHANGING) :] = fields
        min_tokens = [own.min_tokens for own in settings]
        self._min_tokens, self._page_counts = min_tokens if any(min_tokens) else [], [0] * count
        self._written = rows, padding_pages, settings

    def _write_forced(self, forced: Sequence[Sequence[int]], path_length: int) -> None:
        self._forced[:], self._holds_forced = -1, bool(forced)
        for row, tokens in enumerate(forced):
            self._forced[row * path_length : row * path_length + len(tokens)] = tokens

    def _write_new_pages(self, pages: Sequence[Sequence[int]], window_pages: Sequence[Sequence[int]]) -> bool:
        """Extend the page tables, which only grow while a request runs. Return whether any of them grew.

        A page that has fallen behind the drafter's window stays in its table, where no row attends to it any more.
        """
        written, self._page_counts = self._page_counts, list(map(len, pages))
        if written == self._page_counts:
            return False
        for row, (old, new) in enumerate(zip(written, self._page_counts)):
            if old < new:
                for tables, by_request in zip(self._tables, (pages, window_pages)):
                    tables[row, old:new] = by_request[row][old:]
        return True

    def write_padding(self, layout: Layout) -> None:
        self.write(layout, RoundInput(layout.shape, [], [], [], [], []), [])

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
            tables=self._device_tables[0, :requests],
            forced=self._device[self._field_words :][: requests * path_length].view(requests, path_length),
            sampling=Sampling(**{name: fields[name] for name in ("temperature", "top_k", "top_p", "min_p", "seed")}),
            penalties=penalties if layout.penalties else None,
            masks=masks.views(fields["masked"], layout.shape.nodes) if layout.penalties else None,
            ngram_drafts=NgramDrafts(*ngram_parts) if depth else None,
            window_tables=self._device_tables[1, :requests] if self._has_window else None,
        )


class MaskBuffers:
    """A round's grammar masks. Only the requests that have a grammar use their rows."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        bits = torch.empty(MAX_ROWS, mask_size(vocab_size) // 4, dtype=torch.int32)
        self._host = bits, torch.zeros(MAX_ROWS, dtype=torch.long)
        self._bytes, self._tokens = bits.numpy().view(np.uint8), self._host[1].numpy()
        self._device = [tensor.to(device) for tensor in self._host]

    def views(self, active: Tensor, nodes: int) -> TreeMasks:
        requests = len(active)
        bits, tokens = (tensor[: requests * nodes] for tensor in self._device)
        return TreeMasks(active, bits.view(requests, nodes, -1), tokens.view(requests, nodes))

    def write(self, tokens: list[list[int]], masks: Sequence[Sequence[bytes | None] | None]) -> None:
        """Copy the masks for these trees to the device. Each request has None, or for each node a mask or None.

        A node without a mask is taken out of its tree, since its sample could break the grammar.
        """
        spans = []
        for request, own in enumerate(masks):
            if own is None:
                continue
            first = request * len(own)
            spans.append(slice(first, first + len(own)))
            for row, (token, mask) in enumerate(zip(tokens[request], own), first):
                self._bytes[row] = 0xFF if mask is None else np.frombuffer(mask, np.uint8)
                self._tokens[row] = NEVER_SAMPLED if mask is None else token
        for on_device, on_host in zip(self._device, self._host):
            if spans and on_device is not on_host:
                used = slice(spans[0].start, spans[-1].stop)
                upload(on_device[used], on_host[used])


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
