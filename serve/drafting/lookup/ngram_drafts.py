"""Guessing a request's next tokens on the host, from lookup and from its grammar. Such a guess is a hint."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ...grammar.cursor import GrammarCursor
from ...options import MAX_NGRAM, EngineOptions
from .hit_rates import FORCED, Evidence, Trust, evidence_for
from .ngrams import Match, Ngrams, OwnIndex, SharedIndex

LEAST_CHANCE = 0.03  # a hint ends once the chance that all of it is right has fallen below this
GRADES = (0, 0.5, 1.5, 4)  # in tokens that a hint is expected to foretell


class Hint(NamedTuple):
    tokens: Sequence[int]
    trust: Sequence[float]  # the chance that each token is right, if those before it are

    @property
    def grade(self) -> int:
        """How many of GRADES it is expected to exceed. Trusts of 0.8 and 0.5 foretell 0.8 + 0.4 tokens: grade 2."""
        return bisect.bisect_left(GRADES, sum(itertools.accumulate(self.trust, operator.mul)))

    def foretold(self, tokens: Sequence[int]) -> int:
        """How many of the first `tokens` it got right."""
        count = 0
        for guess, token in zip(self.tokens, tokens):
            if guess != token:
                break
            count += 1
        return count


NO_HINT = Hint([], [])


class Guess(NamedTuple):
    """One source's idea of one token."""

    trust: float
    token: int
    evidence: Evidence


class Lookup:
    """What the hints of all requests share. `ngrams` is None if lookup is off, and only grammars give hints."""

    def __init__(self, options: EngineOptions) -> None:
        self.trust = Trust()
        self.ngrams = Ngrams(options.prompt_lookup_min, options.prompt_lookup_max) if options.lookup else None
        self.replies = SharedIndex(self.ngrams) if self.ngrams and options.shared_lookup else None


class Hinter:
    """One request's hints. It reads the request's `tokens` as they grow, and learns from them.

    A hint is built token by token, so it can change source as it goes. In `{"name": "Ada", "age":`, the grammar forces
    `name`, the prompt has `Ada`, and earlier replies show the space that the model likes after a colon.
    """

    def __init__(self, lookup: Lookup, tokens: list[int], partition: bytes, cursor: GrammarCursor | None) -> None:
        self._lookup, self._tokens, self._cursor = lookup, tokens, cursor
        self._partition = int.from_bytes(partition[:8], signed=True)
        self._own = OwnIndex(tokens, lookup.ngrams) if lookup.ngrams else None
        self._learned = len(tokens)  # the prompt is its request's alone
        self._guesses: list[list[Guess]] = []  # for each token of the last hint, the one that was chosen first

    def hint(self, depth: int) -> Hint:
        """Up to `depth` tokens."""
        self.learn()
        if self._own:
            self._own.catch_up()
        recent = self._tokens[-MAX_NGRAM:]
        drafts: list[int] = []
        trust, chance = [], 1.0  # of each draft, and that all are right
        while len(drafts) < depth and chance >= LEAST_CHANCE and (guesses := self._guess(recent, drafts)):
            best = guesses[0]
            self._guesses.append(guesses)
            recent.append(best.token)
            drafts.append(best.token)
            trust.append(best.trust)
            chance *= best.trust
        return Hint(drafts, trust)

    def learn(self) -> None:
        """Judge the last hint's guesses by the tokens that have come since, and share those tokens."""
        lookup, tokens = self._lookup, self._tokens
        for guesses, token in zip(self._guesses, tokens[self._learned :]):
            for guess in guesses:
                lookup.trust.record(guess.evidence, guess.token == token)
            if guesses[0].token != token:
                break  # the later guesses were about another text
        if lookup.ngrams and lookup.replies:
            for end in range(self._learned, len(tokens)):
                lookup.replies.add(self._partition, lookup.ngrams.hashes(tokens, end), tokens[end])
        self._learned, self._guesses = len(tokens), []

    def _guess(self, recent: list[int], drafts: list[int]) -> list[Guess]:
        """At the token after `recent`, which ends with `drafts`. The most trusted comes first."""
        trust = self._lookup.trust
        own, shared = self._matches(recent)
        if self._cursor:
            path = tuple(drafts)
            if (forced := self._cursor.forced(path)) is not None:
                return [Guess(trust.of(FORCED), forced, FORCED)]
            own = own if own and self._cursor.allows(path, own.token) else None
            shared = shared if shared and self._cursor.allows(path, shared.token) else None
        guesses = []
        for source, match, other in (("own", own, shared), ("shared", shared, own)):
            if match:
                evidence = evidence_for(source, match, other)
                guesses.append(Guess(trust.of(evidence), match.token, evidence))
        return sorted(guesses, reverse=True)

    def _matches(self, recent: list[int]) -> tuple[Match | None, Match | None]:
        """In the request's own text, and in the replies of its partition."""
        ngrams, replies = self._lookup.ngrams, self._lookup.replies
        if ngrams is None or self._own is None:
            return None, None
        hashes = ngrams.hashes(recent, len(recent))
        return self._own.match(recent, hashes), replies.match(self._partition, hashes) if replies else None
