"""Drafting a batch's next tokens on the host, from n-gram matches and from the tokens that grammars force."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...grammar.cursor import GrammarCursor
from ...options import MAX_DEPTH, EngineOptions
from .hit_rates import SOURCES, HitRates
from .ngrams import NO_TOKEN, Integers, NgramTable, Places, Region, Span

LEAST_CHANCE = 0.03  # a draft ends once the probability that all of it is right has fallen below this
GRADES = np.array([0, 0.5, 1.5, 4])  # the boundaries between grades, in tokens that a draft is expected to get right
GRADED_DEPTH, ASSUMED_HIT_RATE = 8, 0.85  # a draft that could go on is graded as if it did, this far and this well
INDEXED_PER_ROUND = 2048  # a long prompt is indexed over several rounds, so that it stalls no other request
SHARED_SLOTS = 2**20
SLOTS_PER_NGRAM = 4  # a request's own region has at least this many, so that few of its n-grams collide
LEAST_OWN_SLOTS = 2**13


class DraftArrays(NamedTuple):
    """A round's n-gram drafts on the host. Both arrays are [B, K], and hold zeros after the end of a draft."""

    tokens: NDArray[np.int64]
    hit_rates: NDArray[np.float32]  # the probability that each token is right, given that those before it are


@dataclass(eq=False, slots=True)
class Text:
    """A request as lookup sees it. Its owner may append to `tokens`, and may shorten them just before closing it."""

    tokens: list[int]
    salt: int  # a hash of its partition, which only the holders of its cache salt know
    cursor: GrammarCursor | None
    shared: int  # the tokens before this are in the shared region, or belong to the prompt, which is never shared
    indexed: int = 1  # the tokens before this are in its own region
    region: Region | None = None


class Lookup:
    """Indexes each request's text in a region of its own, and all replies in a shared region of fixed size.

    The same text has a different hash in each partition of the shared region, so one partition never finds another's
    replies. `table` is None if lookup is off, and then only grammars give drafts.
    """

    def __init__(self, options: EngineOptions) -> None:
        self.table = table = (
            NgramTable(options.prompt_lookup_min, options.prompt_lookup_max) if options.lookup else None
        )
        self.hit_rates = HitRates(table.lengths if table else ())
        self._shares = bool(options.shared_lookup)
        self._replies = table.allocate(SHARED_SLOTS if self._shares else 2) if table else Region(0, 0)
        self._last_tokens: list[Span] = []  # the ends of closed replies, which the next call of `index` shares

    def open(self, prompt: list[int], partition: bytes, cursor: GrammarCursor | None) -> Text:
        """Start following a list of tokens, which so far holds only the prompt."""
        salt = int.from_bytes(hashlib.blake2b(partition, digest_size=8).digest(), signed=True)
        return Text(prompt, salt, cursor, shared=len(prompt))

    def close(self, text: Text) -> None:
        if self.table and text.region:
            self.table.free(text.region)
            self._last_tokens += self._unshared([text])
            text.region = None

    def forget_replies(self) -> None:
        self._last_tokens.clear()
        if self.table:
            self.table.clear(self._replies)

    def index(self, texts: Sequence[Text]) -> None:
        """Index the tokens that the texts have gained. Drafts do not need this to be up to date."""
        if self.table is None:
            return
        behind = [text for text in texts if text.indexed < len(text.tokens) or text.region is None]
        regions = [self._with_room(self.table, text) for text in behind]  # this may move the other regions
        spans, self._last_tokens = self._last_tokens + self._unshared(behind), []
        for text, region in zip(behind, regions):
            start, text.indexed = text.indexed, min(len(text.tokens), text.indexed + INDEXED_PER_ROUND)
            spans.append(Span(text.tokens, start, text.indexed, region.address(0)))
        if spans:
            self.table.add(spans)

    def _with_room(self, table: NgramTable, text: Text) -> Region:
        """Return the text's region, after making it large enough for all its tokens."""
        wanted = len(text.tokens) * len(table.lengths) * SLOTS_PER_NGRAM
        if text.region is None:
            text.region = table.allocate(max(1 << wanted.bit_length(), LEAST_OWN_SLOTS))
        elif text.region.size < wanted:
            text.region = table.doubled(text.region)
        return text.region

    def _unshared(self, texts: Sequence[Text]) -> list[Span]:
        """Return the parts of the replies that the shared region lacks, and count them as shared."""
        spans = []
        for text in texts:
            if self._shares and text.shared < len(text.tokens):
                # The shared region was allocated first, so it never moves and the span may wait.
                spans.append(Span(text.tokens, text.shared, len(text.tokens), self._replies.address(text.salt)))
                text.shared = len(text.tokens)
        return spans

    def draft(self, texts: Sequence[Text], depth: int) -> NgramChains:
        """Return the texts' drafts of up to `depth` tokens. A text that has never been indexed is indexed first."""
        places = None
        if self.table:
            if new := [text for text in texts if text.region is None]:
                self.index(new)
            _, shift, offset = self._replies.address(0)
            both = [(*text.region.address(0), text.salt, shift, offset) for text in texts if text.region]
            places = self.table.places(np.array(both).reshape(len(texts), 1, SOURCES, 3).T)
        chains = NgramChains(self, texts, places)
        chains.extend(depth)
        return chains

    def review(self, chains: NgramChains, following: Sequence[Sequence[int]]) -> list[int]:
        """Learn from the tokens that followed each text, and return how many of them its draft got right."""
        depth = chains.depth
        if not depth:
            return [0] * len(following)
        padding = [-1] * depth
        actual = np.array([[*tokens, *padding][:depth] for tokens in following]).T
        has_guess = chains.hit_rates[:depth] > 0
        is_right = np.logical_and.accumulate((chains.tokens[:depth] == actual) & has_guess)
        is_judged = has_guess & (actual >= 0)
        is_judged[1:] &= is_right[:-1]  # the guesses after a miss assumed a token that did not come
        guesses = chains.guesses[:depth]
        judged = is_judged[:, None] & (guesses != NO_TOKEN)
        self.hit_rates.record(chains.evidence[:depth][judged], (guesses == actual[:, None])[judged])
        return is_right.sum(0).tolist()


class NgramChains:
    """One chain of guessed tokens per request. They grow together, by one array operation at a time.

    A chain is built token by token, so its source can change along the way. In `{"name": "Ada", "age":`, the grammar
    forces `name`, the prompt has `Ada`, and earlier replies show that the model puts a space after a colon.
    """

    def __init__(self, lookup: Lookup, texts: Sequence[Text], places: Places | None) -> None:
        self._table, self._rates, self._places = lookup.table, lookup.hit_rates, places
        self._cursors = [(row, text.cursor) for row, text in enumerate(texts) if text.cursor]
        longest = self._table.longest if self._table else 0
        self._texts = np.zeros((longest + MAX_DEPTH, len(texts)), np.int64)  # each text's end, and then its chain
        if table := self._table:
            self._texts.T[:, :longest] = [table.context(text.tokens, end := len(text.tokens), end) for text in texts]
        self.depth = 0  # the length of the longest chain; the following arrays are filled this far
        self.tokens = self._texts[longest:]
        self.hit_rates = np.zeros((MAX_DEPTH, len(texts)), np.float32)  # 0 after the end of a chain
        self.guesses, self.evidence = np.empty((2, MAX_DEPTH, SOURCES, len(texts)), np.int64)
        self._rows = np.arange(len(texts))
        self._chances = np.ones(len(texts))  # the probability that all of a chain is right
        self._is_growing = np.ones(len(texts), np.bool_)

    def extend(self, depth: int) -> None:
        """Grow the chains to `depth` tokens. Call this before the texts or the index change."""
        while self.depth < depth and np.count_nonzero(self._is_growing):
            at, matches = self.depth, self._matches()
            guesses = np.bitwise_and(matches, NO_TOKEN, out=self.guesses[at])
            evidence = self.evidence[at] = self._rates.evidence(matches, guesses)
            rates = self._rates.rates[evidence]
            chosen = rates.argmax(0), self._rows
            self.tokens[at] = guesses[chosen]
            best = self.hit_rates[at] = rates[chosen] * self._is_growing
            self._chances *= best
            self._is_growing = self._chances >= LEAST_CHANCE
            self.depth += 1

    def _matches(self) -> Integers:
        """Return both sources' matches [2, B] for the next token. A grammar may replace them or rule them out."""
        at, no_guess = self.depth, self._rates.no_guess
        if self._table and self._places:
            matches = self._table.match(self._texts[at : at + self._table.longest], self._places)
        else:
            matches = np.full((SOURCES, len(self._chances)), no_guess)
        for row, cursor in self._cursors:
            if not self._is_growing[row]:
                continue
            path = tuple(self.tokens[:at, row].tolist())
            if (forced := cursor.forced(path)) is not None:
                matches[:, row] = self._rates.forced + forced, no_guess
                continue
            for source, match in enumerate(matches[:, row].tolist()):
                if match != no_guess and not cursor.allows(path, match & NO_TOKEN):
                    matches[source, row] = no_guess
        return matches

    @property
    def grades(self) -> list[int]:
        """Return for each chain how many of GRADES its expected number of right tokens exceeds.

        Hit rates of 0.8 and 0.5 in a chain that has ended give an expected 0.8 + 0.4 tokens, which is grade 2.
        """
        unbuilt = sum(ASSUMED_HIT_RATE**step for step in range(1, GRADED_DEPTH - self.depth + 1))
        expected = self.hit_rates[: self.depth].cumprod(0).sum(0) + self._chances * unbuilt
        return GRADES.searchsorted(expected).tolist()

    def arrays(self, depth: int) -> DraftArrays:
        hit_rates = self.hit_rates[:depth].T
        return DraftArrays(self.tokens[:depth].T * (hit_rates > 0), hit_rates)
