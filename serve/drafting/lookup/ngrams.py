"""What followed the text's last few tokens before: in the request's own text, and in all requests' replies."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

LONGEST_MATCH = 8  # a longer one earns no more trust
INDEXED_A_ROUND = 1024  # so that a long prompt stalls nobody; it is all indexed after a few rounds
SHARED_SLOTS = 2**19  # 41 bytes each
FOLLOWERS = 8  # of a shared n-gram, the latest that are kept


class Match(NamedTuple):
    token: int  # that followed
    length: int  # of the n-gram
    votes: int = 1  # how often that token followed it
    occurrences: int = 1  # of the n-gram


class Ngrams:
    """The lengths that are looked up, longest first."""

    def __init__(self, shortest: int, longest: int) -> None:
        self.longest, self.lengths = longest, range(longest, shortest - 1, -1)
        self._suffixes = [slice(-length, None) for length in self.lengths]

    def hashes(self, tokens: Sequence[int], end: int) -> list[int]:
        """Of the n-grams that end there, one for each length."""
        tail = tuple(tokens[max(0, end - self.longest) : end])
        return [hash(tail[suffix]) for suffix in self._suffixes]


class OwnIndex:
    """One request's n-grams. Each token is indexed once, so a round's cost does not grow with the context."""

    def __init__(self, tokens: list[int], ngrams: Ngrams) -> None:
        """`tokens` may only grow."""
        self._tokens, self._ngrams = tokens, ngrams
        self._followers: dict[int, int] = {}  # an n-gram's hash -> the position after its latest occurrence
        self._indexed = ngrams.lengths[-1] - 1  # the n-grams that end up to here

    def catch_up(self) -> None:
        for end in range(self._indexed + 1, min(len(self._tokens), self._indexed + 1 + INDEXED_A_ROUND)):
            for key in self._ngrams.hashes(self._tokens, end):
                self._followers[key] = end
            self._indexed = end

    def match(self, recent: Sequence[int], hashes: list[int]) -> Match | None:
        """The token after the latest occurrence of the longest n-gram that `recent` ends with."""
        tokens, after = self._tokens, next(filter(None, map(self._followers.get, hashes)), 0)
        length, limit = 0, min(after, len(recent), LONGEST_MATCH)
        while length < limit and tokens[after - 1 - length] == recent[-1 - length]:
            length += 1
        return Match(tokens[after], length) if length else None


class SharedIndex:
    """The n-grams of all replies, in a hash table of fixed size: neither its memory nor a round's cost can grow.

    A slot holds one n-gram and its latest followers. Another n-gram that wants the slot takes one follower away, and
    moves in once none is left, so common n-grams outlast rare ones.

    An n-gram's key is its hash mixed with `partition`, 64 bits that only a salt's holders know. The same text has
    another key in each partition, and so is never found from another.
    """

    def __init__(self, ngrams: Ngrams, slots: int = SHARED_SLOTS) -> None:
        self._lengths, self._slots = ngrams.lengths, slots
        self._keys = array("q", [0]) * slots
        self._followers = array("i", [0]) * (slots * FOLLOWERS)  # each slot's, latest first
        self._counts = bytearray(slots)  # of each slot's followers

    def clear(self) -> None:
        self._counts = bytearray(self._slots)

    def add(self, partition: int, hashes: list[int], token: int) -> None:
        """`token` followed the n-grams with these hashes."""
        keys, followers, counts = self._keys, self._followers, self._counts
        for ngram in hashes:
            key = ngram ^ partition
            slot = key % self._slots
            first, count = slot * FOLLOWERS, counts[slot]
            if keys[slot] == key:
                followers[first + 1 : first + FOLLOWERS] = followers[first : first + FOLLOWERS - 1]
                followers[first], counts[slot] = token, min(count + 1, FOLLOWERS)
            elif count > 1:
                counts[slot] = count - 1
            else:
                keys[slot], followers[first], counts[slot] = key, token, 1

    def match(self, partition: int, hashes: list[int]) -> Match | None:
        """The commonest follower of the longest n-gram that is known; the latest, if several are as common."""
        for length, ngram in zip(self._lengths, hashes):
            key = ngram ^ partition
            slot = key % self._slots
            if self._keys[slot] == key and (count := self._counts[slot]):
                followers = self._followers[slot * FOLLOWERS : slot * FOLLOWERS + count].tolist()
                is_unanimous = followers.count(followers[0]) == count
                token = followers[0] if is_unanimous else max(followers, key=followers.count)
                return Match(token, min(length, LONGEST_MATCH), followers.count(token), count)
        return None
