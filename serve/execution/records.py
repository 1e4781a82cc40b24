"""The records that pass between the host and the device. They hold plain numbers, with one list entry per request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..drafting.lookup.chains import DraftArrays
from ..params import SamplingParams
from ..shape import Shape


class Admission(NamedTuple):
    """What the device keeps about a request while it runs."""

    request_index: int
    params: SamplingParams  # with the defaults filled in
    seed: int
    stop_ids: frozenset[int]
    prompt: Sequence[int]
    reply: Sequence[int]  # the tokens generated so far, if the request was preempted


class PrefillChunk(NamedTuple):
    request_index: int
    pages: Sequence[int]
    start: int
    tokens: Sequence[int]  # the tokens to prefill, and the one after them
    scored: range = range(0)  # the positions at which the next token's logprob is wanted
    alternatives: int = 0  # how many likely tokens to list at each of those positions
    window_pages: Sequence[int] = ()  # the pages of a drafter that has a sliding window; by default, `pages`
    window_start: int = 0  # that drafter needs no KV before this position

    @property
    def rows(self) -> int:
        return len(self.tokens) - 1

    @property
    def rows_behind_window(self) -> int:
        return min(self.rows, max(0, self.window_start - self.start))

    def on_window_pages(self, skipped: int = 0) -> PrefillChunk:
        """Return the chunk as a drafter with a sliding window takes it, without its first `skipped` rows."""
        pages = self.window_pages or self.pages
        return PrefillChunk(self.request_index, pages, self.start + skipped, self.tokens[skipped:])


class RoundInput(NamedTuple):
    shape: Shape
    request_indices: Sequence[int]
    prefixes: Sequence[int]
    roots: Sequence[int]
    generated: Sequence[int]  # the number of tokens in the reply so far
    pages: Sequence[Sequence[int]]
    forced: Sequence[Sequence[int]] = ()  # the next tokens to emit whatever is sampled; usually there are none
    ngram_drafts: DraftArrays | None = None
    needs_masks: bool = False  # whether a request has a grammar
    window_pages: Sequence[Sequence[int]] = ()  # the pages of a drafter that has a sliding window; by default, `pages`


# It takes the tokens and the parents of each request's tree. For a request with a grammar it returns each node's mask,
# or None for a node that must not be accepted. For any other request it returns None.
MakeMasks = Callable[[list[list[int]], list[list[int]]], Sequence[Sequence[bytes | None] | None]]


class Logprobs(NamedTuple):
    emitted: float  # NaN if any logit is NaN or infinity
    top: dict[int, float]  # best first


class RoundResult(NamedTuple):
    nodes: list[list[int]]  # the node of each sample; the entries after a request's last sample are meaningless
    samples: list[list[int]]  # the target's samples at the root and at each accepted draft
    logprobs: list[list[Logprobs] | None]  # one per sample, if the request asked for them
    seconds: float  # how long the device took, including any wait for masks
    mask_seconds: float  # that wait
    broken_drafts: bool  # whether the drafter produced NaN

    def paths(self) -> list[tuple[int, ...]]:
        """Return the accepted drafts, as nodes."""
        return [tuple(nodes[1 : len(samples)]) for nodes, samples in zip(self.nodes, self.samples)]
