"""Growing a round's n-gram drafts, grading them, and learning from what followed them."""

from __future__ import annotations

import bisect
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...grammar.cursor import GrammarCursor
from ...options import MAX_DEPTH
from .hit_rates import SOURCES, HitRates
from .ngrams import NO_TOKEN, Address, Integers, NgramTable

LEAST_CHANCE = 0.03  # a draft ends once the probability that all of it is right has fallen below this
GRADES = (0, 0.5, 1.5, 4)  # the boundaries between grades, in tokens that a draft is expected to get right
GRADED_DEPTH, ASSUMED_HIT_RATE = 8, 0.7  # a draft that could go on is graded as if it did, this far and this well


class DraftArrays(NamedTuple):
    """A round's n-gram drafts on the host. Both arrays are [B, K], and hold zeros after the end of a draft."""

    tokens: NDArray[np.int64]
    hit_rates: NDArray[np.float32]  # the probability that each token is right, given that those before it are


class NgramChains(ABC):
    """One chain of guessed tokens per request.

    A chain is built token by token, so its source can change along the way. In `{"name": "Ada", "age":`, the grammar
    forces `name`, the prompt has `Ada`, and earlier replies show that the model puts a space after a colon.
    """

    def __init__(
        self,
        table: NgramTable | None,
        rates: HitRates,
        recent: list[list[int]],
        addresses: list[tuple[Address, Address]],
        cursors: list[GrammarCursor | None],
    ) -> None:
        """Take each request's last tokens, the addresses of both its sources, and its position in any grammar."""
        self._table, self._rates, self._cursors = table, rates, cursors
        self._recent, self._addresses = recent, addresses
        self.depth = 0  # the number of depths that have been built
        self._start()

    @abstractmethod
    def _start(self) -> None:
        """Create the empty chains."""

    @abstractmethod
    def extend(self, depth: int) -> None:
        """Grow the chains to `depth` tokens. Call this before the texts or the index change."""

    @property
    @abstractmethod
    def grades(self) -> list[int]:
        """Return for each chain how many of GRADES its expected number of right tokens exceeds.

        Hit rates of 0.8 and 0.5 in a chain that has ended give an expected 0.8 + 0.4 tokens, which is grade 2.
        """

    @abstractmethod
    def arrays(self, depth: int) -> DraftArrays:
        """Return the chains, cut or padded to `depth` tokens."""

    @abstractmethod
    def review(self, following: Sequence[Sequence[int]]) -> list[int]:
        """Update the hit rates, and return the number of right tokens in each chain."""

    @property
    def _unbuilt(self) -> float:
        """Return how many more tokens a chain is expected to get right if all that have been built are."""
        return sum(ASSUMED_HIT_RATE**step for step in range(1, GRADED_DEPTH - self.depth + 1))

    def _under_grammar(self, cursor: GrammarCursor, chain: list[int], matches: list[int]) -> list[int]:
        """Replace both sources' matches by the token that the grammar forces, or drop those that it forbids."""
        path, no_guess = tuple(chain), self._rates.no_guess
        if (forced := cursor.forced(path)) is not None:
            return [self._rates.forced + forced, no_guess]
        return [each if each != no_guess and cursor.allows(path, each & NO_TOKEN) else no_guess for each in matches]


class ManyChains(NgramChains):
    """Grows all chains together, so that the number of array operations does not depend on the batch."""

    def _start(self) -> None:
        requests, longest = len(self._recent), len(self._recent[0])
        self._texts = np.zeros((longest + MAX_DEPTH, requests), np.int64)  # each text's end, and then its chain
        self._texts.T[:, :longest] = self._recent
        if self._table:
            flat = np.fromiter(itertools.chain.from_iterable(own + shared for own, shared in self._addresses), np.int64)
            self._places = self._table.places(flat.reshape(requests, 1, SOURCES, 3).T)
        self._grammars = [(row, cursor) for row, cursor in enumerate(self._cursors) if cursor]
        self._tokens = self._texts[longest:]
        self._hit_rates = np.zeros((MAX_DEPTH, requests), np.float32)  # 0 after the end of a chain
        self._guesses, self._evidence = np.empty((2, MAX_DEPTH, SOURCES, requests), np.int64)
        self._rows = np.arange(requests)
        self._chances = np.ones(requests)  # the probability that all of a chain is right
        self._is_growing = np.ones(requests, np.bool_)

    def extend(self, depth: int) -> None:
        while self.depth < depth and np.count_nonzero(self._is_growing):
            at, matches = self.depth, self._matches()
            guesses = np.bitwise_and(matches, NO_TOKEN, out=self._guesses[at])
            evidence = self._evidence[at] = self._rates.evidence(matches, guesses)
            rates = self._rates.rates[evidence]
            chosen = rates.argmax(0), self._rows
            self._tokens[at] = guesses[chosen]
            best = self._hit_rates[at] = rates[chosen] * self._is_growing
            self._chances *= best
            self._is_growing = self._chances >= LEAST_CHANCE
            self.depth += 1

    def _matches(self) -> Integers:
        """Return both sources' matches [2, B] for the next token."""
        at = self.depth
        if self._table:
            matches = self._table.match(self._texts[at : at + self._table.longest], self._places)
        else:
            matches = np.full((SOURCES, len(self._rows)), self._rates.no_guess)
        for row, cursor in self._grammars:
            if self._is_growing[row]:
                matches[:, row] = self._under_grammar(cursor, self._tokens[:at, row].tolist(), matches[:, row].tolist())
        return matches

    @property
    def grades(self) -> list[int]:
        expected = self._hit_rates[: self.depth].cumprod(0).sum(0) + self._chances * self._is_growing * self._unbuilt
        return np.searchsorted(GRADES, expected).tolist()

    def arrays(self, depth: int) -> DraftArrays:
        hit_rates = self._hit_rates[:depth].T
        return DraftArrays(self._tokens[:depth].T * (hit_rates > 0), hit_rates)

    def review(self, following: Sequence[Sequence[int]]) -> list[int]:
        depth = self.depth
        if not depth:
            return [0] * len(following)
        padding = [-1] * depth
        actual = np.array([[*tokens, *padding][:depth] for tokens in following]).T
        has_guess = self._hit_rates[:depth] > 0
        is_right = np.logical_and.accumulate((self._tokens[:depth] == actual) & has_guess)
        is_judged = has_guess & (actual >= 0)
        is_judged[1:] &= is_right[:-1]  # the guesses after a miss assumed a token that did not come
        guesses = self._guesses[:depth]
        judged = is_judged[:, None] & (guesses != NO_TOKEN)
        self._rates.record(self._evidence[:depth][judged], (guesses == actual[:, None])[judged])
        return is_right.sum(0).tolist()


class _Guess(NamedTuple):
    """One token of a chain, and the evidence and the token of each source that had a guess."""

    token: int
    hit_rate: float
    by_source: list[tuple[int, int]]


class FewChains(NgramChains):
    """Builds the same chains in plain Python, which is faster for one or two requests. ngrams.py says why."""

    def _start(self) -> None:
        self._chains: list[list[_Guess]] = [[] for _ in self._recent]
        self._chances = [1.0] * len(self._recent)

    def extend(self, depth: int) -> None:
        while self.depth < depth and max(self._chances):
            for row, chain in enumerate(self._chains):
                guess = self._guess(row) if self._chances[row] else None
                chance = self._chances[row] * guess.hit_rate if guess else 0.0
                self._chances[row] = chance if chance >= LEAST_CHANCE else 0.0
                chain += [guess] if guess else []
            self.depth += 1

    def _guess(self, row: int) -> _Guess | None:
        table, rates, chain = self._table, self._rates, [guess.token for guess in self._chains[row]]
        matches = [rates.no_guess] * SOURCES
        if table:
            hashes = table.hashes_of(self._recent[row] + chain)
            matches = [table.match_one(hashes, address) for address in self._addresses[row]]
        if cursor := self._cursors[row]:
            matches = self._under_grammar(cursor, chain, matches)
        both = zip(rates.evidence_of_one(*matches), matches)
        by_source = [(evidence, match & NO_TOKEN) for evidence, match in both if match != rates.no_guess]
        if not by_source:
            return None
        evidence, token = max(by_source, key=lambda guess: rates.rates.item(guess[0]))
        return _Guess(token, rates.rates.item(evidence), by_source)

    @property
    def grades(self) -> list[int]:
        built = [sum(itertools.accumulate((guess.hit_rate for guess in chain), operator.mul)) for chain in self._chains]
        return [bisect.bisect_left(GRADES, own + chance * self._unbuilt) for own, chance in zip(built, self._chances)]

    def arrays(self, depth: int) -> DraftArrays:
        padded = [(chain + [_Guess(0, 0.0, [])] * depth)[:depth] for chain in self._chains]
        tokens = np.array([[guess.token for guess in chain] for chain in padded], np.int64)
        return DraftArrays(tokens, np.array([[guess.hit_rate for guess in chain] for chain in padded], np.float32))

    def review(self, following: Sequence[Sequence[int]]) -> list[int]:
        hits = [0] * len(following)
        for row, (chain, tokens) in enumerate(zip(self._chains, following)):
            for guess, token in zip(chain, tokens):
                for evidence, guessed in guess.by_source:
                    self._rates.record_one(evidence, guessed == token)
                if guess.token != token:
                    break
                hits[row] += 1
        return hits
