"""N-gram lookup: guess that the text goes on as it did the last time it ended this way."""

from __future__ import annotations

from dataclasses import dataclass

# How often the next token repeats too, by the length of the match so far (benchmarks/lookup_trust.py).
TRUST = (0.0, 0.17, 0.49, 0.61, 0.67, 0.75, 0.75, 0.77, 0.85)


@dataclass(frozen=True)
class Hint:
    tokens: list[int]
    trust: list[float]  # the chance that each token is right, if those before it are

    @property
    def grade(self) -> int:
        """0 for no hint; otherwise 1 to 4, by the quarter in which the trust in its first token lies."""
        return 1 + int(4 * self.trust[0]) if self.trust else 0

    def foretold(self, tokens: list[int]) -> int:
        """How many of the first `tokens` it got right."""
        pairs = list(zip(self.tokens, tokens))
        return next((index for index, (guess, token) in enumerate(pairs) if guess != token), len(pairs))


NO_HINT = Hint([], [])


class NgramIndex:
    """One request's n-grams. Each token is indexed once, so a round's cost does not grow with the context."""

    def __init__(self, shortest: int, longest: int) -> None:
        self.shortest, self.longest = shortest, longest
        self._followers: dict[int, int] = {}  # an n-gram's hash -> the position after its latest occurrence
        self._indexed = 0

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """The length of the longest suffix seen before, and the position that followed it. `tokens` may only grow."""
        for end in range(self._indexed + 1, len(tokens)):
            self._followers.update(dict.fromkeys(self._hashes(tokens, end), end))
        self._indexed = len(tokens) - 1
        found = [self._followers[key] for key in self._hashes(tokens, len(tokens)) if key in self._followers]
        if not found:
            return 0, 0
        length, start = 0, found[-1]
        while length < min(start, len(TRUST)) and tokens[start - 1 - length] == tokens[-1 - length]:
            length += 1
        return length, start

    def hint(self, tokens: list[int], depth: int) -> Hint:
        length, start = self.match(tokens)
        if not length:
            return NO_HINT
        period = len(tokens) - start  # a match near the end predicts a loop
        return Hint(
            [tokens[start + step % period] for step in range(depth)],
            [TRUST[min(length + step, len(TRUST) - 1)] for step in range(depth)],
        )

    def _hashes(self, tokens: list[int], end: int) -> list[int]:
        return [hash(tuple(tokens[end - size : end])) for size in range(self.shortest, min(self.longest, end) + 1)]
