"""Two indexes of the tokens that followed each n-gram: one of a request's own text, and one of all replies."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

LONGEST_MATCH = 8  # longer matches share this length's hit rate
INDEXED_PER_ROUND = 1024  # a long prompt is indexed over several rounds, so that it stalls no other request
SHARED_SLOTS = 2**19  # 41 bytes each
FOLLOWERS = 8  # how many of the latest tokens that followed a shared n-gram are kept


class Match(NamedTuple):
    token: int  # the token that followed the n-gram
    length: int  # the n-gram's length
    votes: int = 1  # how often that token followed it
    occurrences: int = 1  # how often the n-gram occurred


class Ngrams:
    """The n-gram lengths that are looked up, longest first."""

    def __init__(self, shortest: int, longest: int) -> None:
        self.longest, self.lengths = longest, range(longest, shortest - 1, -1)
        self._suffixes = [slice(-length, None) for length in self.lengths]

    def hashes(self, tokens: Sequence[int], end: int) -> list[int]:
        """Return one hash per length, of the n-grams that end just before position `end`."""
        tail = tuple(tokens[max(0, end - self.longest) : end])
        return [hash(tail[suffix]) for suffix in self._suffixes]


class OwnIndex:
    """The n-grams of one request. Each token is indexed once, so a round's cost does not grow with the context."""

    def __init__(self, tokens: list[int], ngrams: Ngrams) -> None:
        """Index `tokens`, a list that the caller may append to but not otherwise change."""
        self._tokens, self._ngrams = tokens, ngrams
        self._followers: dict[int, int] = {}  # maps an n-gram's hash to the position after its latest occurrence
        self._indexed = ngrams.lengths[-1] - 1  # the n-grams that end at or before this position are indexed

    def catch_up(self) -> None:
        for end in range(self._indexed + 1, min(len(self._tokens), self._indexed + 1 + INDEXED_PER_ROUND)):
            for key in self._ngrams.hashes(self._tokens, end):
                self._followers[key] = end
            self._indexed = end

    def match(self, recent: Sequence[int], hashes: list[int]) -> Match | None:
        """Find the token after the latest occurrence of the longest n-gram that `recent` ends with."""
        tokens, after = self._tokens, next(filter(None, map(self._followers.get, hashes)), 0)
        length, limit = 0, min(after, len(recent), LONGEST_MATCH)
        while length < limit and tokens[after - 1 - length] == recent[-1 - length]:
            length += 1
        return Match(tokens[after], length) if length else None


class SharedIndex:
    """The n-grams of all replies, in a hash table of fixed size, so that neither memory nor a round's cost grows.

    A slot holds one n-gram and the latest tokens that followed it. When another n-gram collides with it, one of those
    followers is removed, and the new n-gram takes the slot once none is left. Common n-grams therefore outlast rare
    ones.

    An n-gram's key is its hash mixed with `partition`, which is 64 bits that only the holders of a cache salt know. The
    same text has a different key in each partition, so one partition never finds another's text.
    """

    def __init__(self, ngrams: Ngrams, slots: int = SHARED_SLOTS) -> None:
        self._lengths, self._slots = ngrams.lengths, slots
        self._keys = array("q", [0]) * slots
        self._followers = array("i", [0]) * (slots * FOLLOWERS)  # each slot's followers, latest first
        self._counts = bytearray(slots)  # how many followers each slot has

    def clear(self) -> None:
        self._counts = bytearray(self._slots)

    def add(self, partition: int, hashes: list[int], token: int) -> None:
        """Record that `token` followed the n-grams with these hashes."""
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
        """Find the most common follower of the longest known n-gram. A tie goes to the latest follower."""
        for length, ngram in zip(self._lengths, hashes):
            key = ngram ^ partition
            slot = key % self._slots
            if self._keys[slot] == key and (count := self._counts[slot]):
                followers = self._followers[slot * FOLLOWERS : slot * FOLLOWERS + count].tolist()
                is_unanimous = followers.count(followers[0]) == count
                token = followers[0] if is_unanimous else max(followers, key=followers.count)
                return Match(token, min(length, LONGEST_MATCH), followers.count(token), count)
        return None
