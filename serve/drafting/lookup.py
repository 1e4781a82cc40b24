"""N-gram lookup: guess that the text goes on as it did the last time it ended this way. Such a guess is a hint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.records import Hints
from ..batch import DecodeBatch
from ..options import MAX_DEPTH
from .protocol import Drafter
from .tree import Drafts

# How often the next token repeats too, by the length of the match so far (benchmarks/lookup_trust.py).
TRUST = (0.0, 0.17, 0.49, 0.61, 0.67, 0.75, 0.75, 0.77, 0.85)
LONGEST_MATCH = len(TRUST) - 1  # a longer one earns no more trust
_TRUST_BY_LENGTH = TRUST + TRUST[-1:] * MAX_DEPTH
INDEXED_A_ROUND = 1024  # so that a long prompt stalls nobody; it is all indexed after a few rounds


class Hint(NamedTuple):
    tokens: Sequence[int]
    trust: Sequence[float]  # the chance that each token is right, if those before it are

    @property
    def grade(self) -> int:
        """0 for no hint; otherwise 1 to 4, by the quarter in which the trust in its first token lies."""
        return 1 + int(4 * self.trust[0]) if self.trust else 0

    def foretold(self, tokens: Sequence[int]) -> int:
        """How many of the first `tokens` it got right."""
        count = 0
        for guess, token in zip(self.tokens, tokens):
            if guess != token:
                break
            count += 1
        return count


NO_HINT = Hint([], [])


class NgramIndex:
    """One request's n-grams. Each token is indexed once, so a round's cost does not grow with the context."""

    def __init__(self, shortest: int, longest: int) -> None:
        self.longest = longest
        self._suffixes = [slice(-size, None) for size in range(longest, shortest - 1, -1)]
        self._followers: dict[int, int] = {}  # an n-gram's hash -> the position after its latest occurrence
        self._indexed = shortest - 1  # the n-grams that end up to here
        self._latest: tuple[int, list[int]] = (0, [])  # the end and the hashes of the last search

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """The length of the longest suffix seen before, and the position that followed it. `tokens` may only grow."""
        followers, (searched_end, searched) = self._followers, self._latest
        for end in range(self._indexed + 1, min(len(tokens), self._indexed + 1 + INDEXED_A_ROUND)):
            for key in searched if end == searched_end else self._hashes(tokens, end):
                followers[key] = end
            self._indexed = end
        self._latest = len(tokens), self._hashes(tokens, len(tokens))
        start = next(filter(None, map(followers.get, self._latest[1])), 0)
        length, limit = 0, min(start, LONGEST_MATCH)
        while length < limit and tokens[start - 1 - length] == tokens[-1 - length]:
            length += 1
        return length, start

    def hint(self, tokens: list[int], depth: int) -> Hint:
        length, start = self.match(tokens)
        if not length:
            return NO_HINT
        following = tokens[start : start + depth]
        if len(following) < depth:  # a match near the end predicts a loop
            following = (following * depth)[:depth]
        return Hint(following, _TRUST_BY_LENGTH[length : length + depth])

    def _hashes(self, tokens: list[int], end: int) -> list[int]:
        """Of the n-grams that end there, longest first."""
        tail = tuple(tokens[max(0, end - self.longest) : end])
        return [hash(tail[suffix]) for suffix in self._suffixes]


class HintBuffer:
    """Carries a round's hints to the device, always at the same address."""

    def __init__(self, max_requests: int, device: torch.device) -> None:
        size = (max_requests, MAX_DEPTH)
        self._host = torch.zeros(size, dtype=torch.long), torch.zeros(size, dtype=torch.float32)
        self._arrays = [tensor.numpy() for tensor in self._host]
        self._device = [tensor.to(device) for tensor in self._host]

    def write(self, hints: Sequence[Hint]) -> None:
        tokens, trust = self._arrays
        tokens[: len(hints)] = trust[: len(hints)] = 0
        for row, hint in enumerate(hints):
            if hint.tokens:
                tokens[row, : len(hint.tokens)], trust[row, : len(hint.trust)] = hint
        for on_device, on_host in zip(self._device, self._host):
            if on_device is not on_host:
                on_device.copy_(on_host)

    def read(self, requests: int) -> Hints:
        return Hints(*(tensor[:requests] for tensor in self._device))


class LookupDrafter(Drafter):
    """Proposes each request's hint, as a chain."""

    def __init__(self, hints: HintBuffer) -> None:
        self.hints = hints

    def propose(self, batch: DecodeBatch, kv: Tensor) -> Drafts:
        tokens = self.hints.read(len(batch)).tokens[:, : batch.shape.depth]
        parents = torch.arange(batch.shape.depth, device=tokens.device)
        return Drafts(tokens, parents.expand_as(tokens))
