"""Drafting a request's next tokens on the host, from n-gram matches and from the tokens that its grammar forces."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...grammar.cursor import GrammarCursor
from ...options import MAX_NGRAM, EngineOptions
from .hit_rates import FORCED_BY_GRAMMAR, Evidence, HitRates, evidence_for
from .ngrams import Match, Ngrams, OwnIndex, SharedIndex

LEAST_CHANCE = 0.03  # a draft ends once the probability that all of it is right has fallen below this
GRADES = (0, 0.5, 1.5, 4)  # the boundaries between grades, in tokens that a draft is expected to get right


class DraftArrays(NamedTuple):
    """A round's n-gram drafts on the host. Both arrays are [B, K], and hold zeros after the end of a draft."""

    tokens: NDArray[np.int64]
    hit_rates: NDArray[np.float32]  # the probability that each token is right, given that those before it are


class NgramDraft(NamedTuple):
    """A chain of guessed tokens.

    A token that the request's grammar forces joins the chain in place of an n-gram match, and has a hit rate of its
    own. With lookup turned off, the chain holds only such forced tokens.
    """

    tokens: Sequence[int]
    hit_rates: Sequence[float]  # the probability that each token is right, given that those before it are

    @property
    def grade(self) -> int:
        """Return how many of GRADES the expected number of right tokens exceeds.

        Hit rates of 0.8 and 0.5 give an expected 0.8 + 0.4 tokens, which is grade 2.
        """
        return bisect.bisect_left(GRADES, sum(itertools.accumulate(self.hit_rates, operator.mul)))

    def count_hits(self, tokens: Sequence[int]) -> int:
        """Return how many of the first `tokens` the draft got right."""
        count = 0
        for guess, token in zip(self.tokens, tokens):
            if guess != token:
                break
            count += 1
        return count


NO_DRAFT = NgramDraft([], [])


class Guess(NamedTuple):
    """One source's guess at one token."""

    hit_rate: float
    token: int
    evidence: Evidence


class Lookup:
    """The state that all requests share. `ngrams` is None if lookup is off, and then only grammars give drafts."""

    def __init__(self, options: EngineOptions) -> None:
        self.hit_rates = HitRates()
        self.ngrams = Ngrams(options.prompt_lookup_min, options.prompt_lookup_max) if options.lookup else None
        self.replies = SharedIndex(self.ngrams) if self.ngrams and options.shared_lookup else None


class NgramProposer:
    """Makes one request's n-gram drafts. It reads the request's `tokens` as they grow, and learns from them.

    A draft is built token by token, so its source can change along the way. In `{"name": "Ada", "age":`, the grammar
    forces `name`, the prompt has `Ada`, and earlier replies show that the model puts a space after a colon.
    """

    def __init__(self, lookup: Lookup, tokens: list[int], partition: bytes, cursor: GrammarCursor | None) -> None:
        self._lookup, self._tokens, self._cursor = lookup, tokens, cursor
        self._partition = int.from_bytes(partition[:8], signed=True)
        self._own = OwnIndex(tokens, lookup.ngrams) if lookup.ngrams else None
        self._learned = len(tokens)  # this skips the prompt, which is never shared with other requests
        self._guesses: list[list[Guess]] = []  # the guesses at each token of the last draft, best first

    def propose(self, depth: int) -> NgramDraft:
        """Return a draft of up to `depth` tokens."""
        self.learn()
        if self._own:
            self._own.catch_up()
        recent = self._tokens[-MAX_NGRAM:]
        drafts: list[int] = []
        hit_rates = []
        chance = 1.0  # the probability that every token so far is right
        while len(drafts) < depth and chance >= LEAST_CHANCE and (guesses := self._guess(recent, drafts)):
            best = guesses[0]
            self._guesses.append(guesses)
            recent.append(best.token)
            drafts.append(best.token)
            hit_rates.append(best.hit_rate)
            chance *= best.hit_rate
        return NgramDraft(drafts, hit_rates)

    def learn(self) -> None:
        """Score the last draft's guesses against the tokens that came since, and add those to the shared index."""
        lookup, tokens = self._lookup, self._tokens
        for guesses, token in zip(self._guesses, tokens[self._learned :]):
            for guess in guesses:
                lookup.hit_rates.record(guess.evidence, guess.token == token)
            if guesses[0].token != token:
                break  # the later guesses assumed a token that did not come
        if lookup.ngrams and lookup.replies:
            for end in range(self._learned, len(tokens)):
                lookup.replies.add(self._partition, lookup.ngrams.hashes(tokens, end), tokens[end])
        self._learned, self._guesses = len(tokens), []

    def _guess(self, recent: list[int], drafts: list[int]) -> list[Guess]:
        """Return the guesses at the token after `recent`, highest hit rate first. `recent` ends with `drafts`."""
        hit_rates = self._lookup.hit_rates
        own, shared = self._matches(recent)
        if self._cursor:
            path = tuple(drafts)
            if (forced := self._cursor.forced(path)) is not None:
                return [Guess(hit_rates.of(FORCED_BY_GRAMMAR), forced, FORCED_BY_GRAMMAR)]
            own = own if own and self._cursor.allows(path, own.token) else None
            shared = shared if shared and self._cursor.allows(path, shared.token) else None
        guesses = []
        for source, match, other in (("own", own, shared), ("shared", shared, own)):
            if match:
                evidence = evidence_for(source, match, other)
                guesses.append(Guess(hit_rates.of(evidence), match.token, evidence))
        return sorted(guesses, reverse=True)

    def _matches(self, recent: list[int]) -> tuple[Match | None, Match | None]:
        """Return the match in the request's own text, and the match in the replies of its partition."""
        ngrams, replies = self._lookup.ngrams, self._lookup.replies
        if ngrams is None or self._own is None:
            return None, None
        hashes = ngrams.hashes(recent, len(recent))
        return self._own.match(recent, hashes), replies.match(self._partition, hashes) if replies else None
