"""A hash table of the token that follows each n-gram. Each read or write of it serves a whole batch.

A slot is one int64. Its upper half holds 32 bits of the n-gram's hash, and its lower half holds a *match*:

    match = (rank * STATES + state) << TOKEN_BITS | token

The rank is 0 for the longest n-gram, so the smallest of several matches is that of the longest. The state says how
regularly the token has followed the n-gram. In shapes, L is the number of n-gram lengths.

Between two rounds on a CPU the caches are cold, and a few dozen numpy calls then take a twentieth of a small model's
round. So reading and writing each have a second form in plain Python, which is faster for a few tokens.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Address = tuple[int, int, int]  # see Region.address

TOKEN_BITS = 21
NO_TOKEN = (1 << TOKEN_BITS) - 1  # this is also the mask that takes the token out of a match
LEAST_SPARE_SLOTS = 2**18
FEW_TOKENS = 16  # up to this many are written in plain Python
MOST_VOTES = 6
# A state is the stored token's votes, plus one of these.
UNCONTESTED, CONTESTED, JUST_MISSED = 0, 8, 16  # no other token has followed; one has; one did the last time
STATES = 24
# These are the events that a write can meet in a slot.
OTHER_NGRAM, OTHER_TOKEN, SAME_TOKEN = range(3)


def _next_state(event: int, state: int) -> tuple[int, bool]:
    """Return a slot's state after a write, and whether the written n-gram and token replace the stored ones.

    The stored token gains two votes when it follows again, and loses one to any other token or to a colliding n-gram.
    It is replaced when it has none left. So a frequent follower outlasts rare ones, and a common n-gram rare ones.
    """
    votes, history = state % 8, state - state % 8
    if event == SAME_TOKEN:
        return min(votes + 2, MOST_VOTES) + min(history, CONTESTED), False
    if votes > 1:
        return votes - 1 + (JUST_MISSED if event == OTHER_TOKEN else history), False
    return 1 + (CONTESTED if event == OTHER_TOKEN else UNCONTESTED), True


@dataclass(eq=False, slots=True)
class Region:
    """A range of the table's slots. Its size is a power of two."""

    start: int
    size: int

    def address(self, salt: int) -> Address:
        """Return the salt, and the shift and the offset that turn a signed hash into a slot of the region."""
        return salt, 65 - self.size.bit_length(), self.start + self.size // 2


class Span(NamedTuple):
    """The tokens from `start` to `end`, each of which is to be stored as the follower of the n-grams before it."""

    tokens: list[int]
    start: int
    end: int
    address: Address


class Places(NamedTuple):
    """The addresses of the regions that a batch reads or writes. Each array is [..., L, B]."""

    salts: Integers
    shifts: Integers
    offsets: Integers


class NgramTable:
    """Holds all regions in one array, so that one lookup reads those of all requests.

    N-grams are found only in the region and with the salt that they were stored with.
    """

    def __init__(self, shortest: int, longest: int) -> None:
        self.longest, self.lengths = longest, range(longest, shortest - 1, -1)
        self.kinds = len(self.lengths) * STATES  # a match's kind is its rank and state together
        self.no_match = self.kinds << TOKEN_BITS | NO_TOKEN
        # An n-gram's hash is the sum of its tokens, each times a random factor, and a random number for its length.
        factors, constants = np.random.default_rng(0).integers(-(2**63), 2**63, (2, longest)) | 1
        is_in_ngram = np.arange(longest) >= np.arange(len(self.lengths))[:, None]
        self._factors, self._constants = factors * is_in_ngram, constants[: len(self.lengths), None]
        self._factors_from_last, self._constant_list = factors[::-1].tolist(), self._constants[:, 0].tolist()
        self._first_kinds = np.arange(0, self.kinds, STATES)[:, None]
        changes = [[_next_state(event, state) for state in range(STATES)] for event in range(3)]
        self._changes = changes
        self._next_states, self._replaces = np.array(changes).reshape(-1, 2).T.copy()
        self.slots: Integers = np.zeros(0, np.int64)
        self._regions: dict[Region, None] = {}  # in the order of their starts
        self._end = 0  # no region reaches past this slot
        self._used = 0  # the sum of their sizes

    def allocate(self, size: int) -> Region:
        self._used += size
        if self._end + size > len(self.slots):
            self._compact()
        region = Region(self._end, size)
        self._regions[region], self._end = None, self._end + size
        self.clear(region)
        return region

    def doubled(self, region: Region) -> Region:
        """Replace a region by one of twice the size. Each slot is copied to both that its n-gram may now have."""
        larger = self.allocate(2 * region.size)
        self._view(larger)[:] = self._view(region).repeat(2)
        self.free(region)
        return larger

    def clear(self, region: Region) -> None:
        self._view(region)[:] = 0

    def free(self, region: Region) -> None:
        del self._regions[region]
        self._used -= region.size
        if len(self.slots) > 4 * (self._used + LEAST_SPARE_SLOTS):
            self._compact()

    def _view(self, region: Region) -> Integers:
        return self.slots[region.start : region.start + region.size]

    def _compact(self) -> None:
        """Close the gaps between the regions, and resize the array if it is too small or much too large."""
        size = self._used + max(self._used // 2, LEAST_SPARE_SLOTS)
        slots = self.slots if size <= len(self.slots) <= 2 * size else np.empty(size + size // 4, np.int64)
        self._end = 0
        for region in self._regions:
            slots[self._end : self._end + region.size] = self._view(region)
            region.start, self._end = self._end, self._end + region.size
        self.slots = slots

    def context(self, tokens: list[int], start: int, end: int) -> list[int]:
        """Return the tokens from `longest` before `start` up to `end`, padded where that is before the text."""
        first = start - self.longest
        return tokens[first:end] if first >= 0 else [NO_TOKEN] * -first + tokens[:end]

    def places(self, addresses: Integers) -> Places:
        """Expand `addresses` [3, ..., 1, B] to one entry per length, since operations on equal shapes are faster."""
        salts, shifts, offsets = addresses.repeat(len(self.lengths), -2)
        return Places(salts + self._constants, shifts, offsets)

    def match(self, recent: Integers, places: Places) -> Integers:
        """Return the match [..., B] of the longest known n-gram that `recent` [longest, B] ends with, or `no_match`."""
        slots, checks = self._locate(recent, places)
        matches = self.slots[slots] ^ checks  # another n-gram's slot leaves bits in the upper half
        return np.minimum.reduce(matches.view(np.uint64), axis=-2, initial=self.no_match).view(np.int64)

    def add(self, spans: Sequence[Span]) -> None:
        """Store the spans' n-grams. Where several of many share a slot, only the last counts."""
        counts = [span.end - span.start for span in spans]
        if sum(counts) <= FEW_TOKENS:
            for tokens, start, end, address in spans:
                for at in range(start, end):
                    self._add_one(self.hashes_of(self.context(tokens, at, at)), tokens[at], address)
            return
        joined: list[int] = []
        for tokens, start, end, _ in spans:
            joined += self.context(tokens, start, end)
        contexts_before = np.arange(0, len(spans) * self.longest, self.longest).repeat(counts)
        firsts = contexts_before + np.arange(len(contexts_before))
        windows = np.array(joined).take(firsts + np.arange(self.longest + 1)[:, None])
        followers = windows[-1]
        addresses = np.array([span.address for span in spans]).T.repeat(counts, 1)
        slots, checks = self._locate(windows[:-1], self.places(addresses[:, None]))

        stored = self.slots.take(slots)
        is_same_ngram = (stored ^ checks) >> 32 == 0
        events = is_same_ngram * (OTHER_TOKEN + (stored & NO_TOKEN == followers))
        states = (stored.astype(np.uint32) >> TOKEN_BITS) % STATES
        changes = events * STATES + states
        new_states = self._next_states.take(changes)
        replaced = checks | (self._first_kinds + new_states) << TOKEN_BITS | followers
        kept = stored + ((new_states - states) << TOKEN_BITS)
        self.slots.put(slots, np.where(self._replaces.take(changes), replaced, kept))

    def _locate(self, ngrams: Integers, places: Places) -> tuple[Integers, Integers]:
        """Return the slots [..., L, B] of all suffixes of `ngrams` [longest, B], and the upper halves to expect."""
        hashes = self._factors.dot(ngrams) + places.salts
        return (hashes >> places.shifts) + places.offsets, hashes << 32

    def hashes_of(self, recent: list[int]) -> list[int]:
        """Return the unsalted hashes of the n-grams that `recent` ends with, longest first."""
        sums = list(itertools.accumulate(map(operator.mul, self._factors_from_last, reversed(recent))))
        return list(map(operator.add, reversed(sums), self._constant_list))

    def match_one(self, hashes: list[int], address: Address) -> int:
        """Return what `match` would for one request and one region."""
        salt, shift, offset = address
        for unsalted in hashes:
            hashed = _signed(unsalted + salt)
            stored = self.slots.item((hashed >> shift) + offset)
            if (stored >> 32 ^ hashed) & 0xFFFFFFFF == 0:
                return min(stored & 0xFFFFFFFF, self.no_match)
        return self.no_match

    def _add_one(self, hashes: list[int], follower: int, address: Address) -> None:
        salt, shift, offset = address
        for rank, unsalted in enumerate(hashes):
            hashed = _signed(unsalted + salt)
            slot = (hashed >> shift) + offset
            stored = self.slots.item(slot)
            is_same_ngram = (stored >> 32 ^ hashed) & 0xFFFFFFFF == 0
            state = ((stored & 0xFFFFFFFF) >> TOKEN_BITS) % STATES
            new_state, replaces = self._changes[is_same_ngram * (OTHER_TOKEN + (stored & NO_TOKEN == follower))][state]
            if replaces:
                self.slots[slot] = _signed(hashed << 32) | (rank * STATES + new_state) << TOKEN_BITS | follower
            else:
                self.slots[slot] = stored + ((new_state - state) << TOKEN_BITS)


def _signed(number: int) -> int:
    """Wrap a number around as an int64 does."""
    return (number + 2**63 & 2**64 - 1) - 2**63
