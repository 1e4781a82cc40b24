"""Deciding which requests run in each step and which pages they hold. Only the scheduler updates their progress."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .pages import SCRATCH_PAGE, PagePool, WindowPages


@dataclass(eq=False)
class SequenceState:
    """A request as the scheduler sees it. Its last token has no KV yet, and is the root of its next round."""

    tokens: list[int]
    partition: bytes = b""  # only sequences of one partition share pages
    unscored: range = range(0)  # positions whose logits are still wanted, and which must therefore be prefilled
    computed: int = 0  # how many leading tokens have the target's KV
    observed: int = 0  # how many leading tokens have the drafter's KV as well
    request_index: int = -1  # its row in per-request device state, while it runs
    pages: array[int] = field(default_factory=lambda: array("q"))
    published: int = 0  # how many leading pages were offered to the prefix cache
    keys: list[bytes] = field(default_factory=list)
    # These two are for a drafter that has a sliding window.
    window_pages: array[int] = field(default_factory=lambda: array("q"))
    first_window_page: int = 0  # the index of the first one that the request holds

    @property
    def is_running(self) -> bool:
        return self.request_index >= 0

    @property
    def unprefilled(self) -> int:
        return len(self.tokens) - 1 - self.computed


S = TypeVar("S", bound=SequenceState)


@dataclass(frozen=True)
class Chunk(Generic[S]):
    sequence: S
    start: int
    count: int


@dataclass(frozen=True)
class StepWork(Generic[S]):
    admitted: list[S]
    prefill: list[Chunk[S]]
    decode: list[S]  # includes those whose prefill ends in this step
    preempted: int


class Scheduler(Generic[S]):
    """Serves requests in order of arrival. When pages run out, the newest request gives up its own and waits."""

    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        lookahead: int,
        max_running: int,
        prefill_budget: int,
        prefix_caching: bool,
        budget_beside_replies: int | None = None,
        window: WindowPages | None = None,
    ) -> None:
        """Set the limits. Both budgets are in prompt tokens per step.

        `budget_beside_replies` applies while any request is decoding, because its reply has to wait for the prefill.
        """
        self.budget_beside_replies = min(budget_beside_replies or prefill_budget, prefill_budget)
        self.pool, self.page_size, self.window = pool, page_size, window
        self.lookahead = lookahead  # how many KV entries a round may write from its root on
        self.prefill_budget, self.prefix_caching = prefill_budget, prefix_caching
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.running: list[S] = []
        self.free_indices = list(range(max_running))[::-1]

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        self.waiting.pop(sequence, None)
        if sequence.request_index < 0:
            return
        self.running.remove(sequence)
        self.free_indices.append(sequence.request_index)
        for page in reversed(sequence.pages):  # so that a prefix's end is evicted before its start
            self.pool.release(page)
        if self.window:
            self.window.release(sequence.window_pages, sequence.first_window_page, len(sequence.window_pages))
        del sequence.pages[:], sequence.window_pages[:]
        sequence.request_index, sequence.computed, sequence.observed, sequence.published = -1, 0, 0, 0

    def preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def drop_cached(self) -> None:
        self.pool.drop_cached()
        if self.window:
            self.window.pool.drop_cached()

    def is_short_of_pages(self) -> bool:
        """Return whether `schedule` would have to preempt a request."""
        most_per_round = self.lookahead // self.page_size + 1
        if self.pool.available >= most_per_round * len(self.running):
            return False
        return sum(self._missing(sequence) for sequence in self.running) > self.pool.available

    def schedule(self) -> StepWork[S]:
        preempted = self._grow_running()
        admitted: list[S] = []
        unprefilled = [len(sequence.tokens) - 1 - sequence.computed for sequence in self.running]
        if not any(unprefilled) and not (self.waiting and self.free_indices):  # this is the usual step
            return StepWork([], [], self.running.copy(), preempted)
        pending, budget = sum(unprefilled), self.prefill_budget if all(unprefilled) else self.budget_beside_replies
        while self.waiting and self.free_indices and pending < budget and not preempted:
            sequence = next(iter(self.waiting))
            if not self._admit(sequence):
                break
            admitted.append(sequence)
            pending += sequence.unprefilled
        prefill, decode = [], []
        for sequence in self.running:
            if count := min(sequence.unprefilled, budget):
                prefill.append(Chunk(sequence, sequence.computed, count))
                budget -= count
            if count == sequence.unprefilled:
                decode.append(sequence)
        return StepWork(admitted, prefill, decode, preempted)

    def commit_prefill(self, chunk: Chunk[S]) -> None:
        """Record that the chunk's KV is written, for the target and the drafter, or for a drafter that had lagged."""
        sequence = chunk.sequence
        sequence.observed = chunk.start + chunk.count
        sequence.computed = max(sequence.computed, sequence.observed)
        sequence.unscored = range(max(sequence.unscored.start, sequence.computed), sequence.unscored.stop)
        self.publish(sequence)

    def commit_round(self, sequence: S, tokens: Iterable[int], observed: bool) -> None:
        """Append a round's tokens. `observed` says whether the drafter's KV kept up. `publish` should follow."""
        sequence.tokens += tokens
        sequence.computed = len(sequence.tokens) - 1
        if observed:
            sequence.observed = sequence.computed

    def cut_back(self, sequence: S, count: int) -> None:
        """Remove the last `count` tokens of an unpublished round, because the reply ended before them."""
        del sequence.tokens[-count:]
        sequence.computed = len(sequence.tokens) - 1
        sequence.observed = min(sequence.observed, sequence.computed)

    def publish(self, sequence: S) -> None:
        """Offer the prefix cache the pages whose target and drafter KV are both final."""
        while self.prefix_caching and sequence.published < sequence.observed // self.page_size:
            index, key = sequence.published, self._key(sequence, sequence.published)
            self.pool.publish(sequence.pages[index], key)
            if self.window and sequence.window_pages[index] != SCRATCH_PAGE:
                self.window.pool.publish(sequence.window_pages[index], key)
            sequence.published += 1

    def _key(self, sequence: S, index: int) -> bytes:
        """Return a page's key in the prefix cache.

        The key covers the prefix and one more token, because EAGLE's KV at a position depends on the next token.
        """
        keys, size = sequence.keys, self.page_size
        while len(keys) <= index:
            tokens = array("q", sequence.tokens[len(keys) * size : (len(keys) + 1) * size + 1])
            keys.append(hashlib.sha256((keys[-1] if keys else sequence.partition) + tokens.tobytes()).digest())
        return keys[index]

    def _missing(self, sequence: S) -> int:
        """Return how many more pages the sequence needs for its next round."""
        return -(-(len(sequence.tokens) - 1 + self.lookahead) // self.page_size) - len(sequence.pages)

    def _grow_running(self) -> int:
        """Give the running sequences the pages that they need, and return how many had to be preempted for that."""
        before, size, beyond = len(self.running), self.page_size, self.lookahead - 1
        for sequence in [each for each in self.running if len(each.tokens) + beyond > len(each.pages) * size]:
            while sequence.request_index >= 0 and self._missing(sequence) > self.pool.available:
                self.preempt(self.running[-1])
            if sequence.request_index >= 0:
                sequence.pages.extend(self.pool.allocate() for _ in range(self._missing(sequence)))
                self._slide_window(sequence)
        return before - len(self.running)

    def _slide_window(self, sequence: S) -> None:
        """Release the drafter's pages behind its window, and give it as many new ones as the target got."""
        if self.window:
            first = self.window.first_needed(len(sequence.tokens))
            self.window.release(sequence.window_pages, sequence.first_window_page, first)
            self.window.extend(sequence.window_pages, len(sequence.pages))
            sequence.first_window_page = first

    def _is_being_prefilled(self, sequence: S, index: int) -> bool:
        """Return whether a running request is about to write the very page that `sequence` needs at `index`."""
        key, end = self._key(sequence, index), (index + 1) * self.page_size
        writers = (other for other in self.running if other.computed < end < len(other.tokens))
        return any(self._key(other, index) == key for other in writers)

    def _admit(self, sequence: S) -> bool:
        hits: list[int] = []
        # One token is always left to prefill: the drafter starts from that token's features.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 2
        for index in range(reusable // self.page_size if self.prefix_caching else 0):
            if (page := self.pool.page_of.get(self._key(sequence, index))) is None:
                if self._is_being_prefilled(sequence, index):
                    return False  # it waits a step, and then shares that page
                break
            hits.append(page)
        if self.window:
            del hits[self.window.usable_hits(sequence.keys[: len(hits)], len(sequence.tokens)) :]
        if self._missing(sequence) - sum(page in self.pool.holders for page in hits) > self.pool.available:
            return False
        for page in hits:
            self.pool.share(page)
        sequence.pages.extend(hits)
        sequence.pages.extend(self.pool.allocate() for _ in range(self._missing(sequence)))
        if self.window:
            self.window.share(sequence.window_pages, sequence.keys[: len(hits)], len(sequence.tokens))
            sequence.first_window_page = self.window.first_needed(len(sequence.tokens))
            self._slide_window(sequence)
        sequence.published = len(hits)
        sequence.computed = sequence.observed = len(hits) * self.page_size
        sequence.request_index = self.free_indices.pop()
        del self.waiting[sequence]
        self.running.append(sequence)
        return True
