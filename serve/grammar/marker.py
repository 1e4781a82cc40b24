"""Watching free text for the marker after which a grammar applies."""

from __future__ import annotations

from collections.abc import Sequence

from .masks import without_tokens


class Marker:
    """Found in the reply's bytes, special tokens spelled out, so it does not matter which tokens spell it.

    Progress is the count of the marker's bytes that the text ends with. The grammar starts between two tokens, so the
    token that completes the marker may carry only white space past it: after "</think", ">" and ">\\n" may come, and
    ">The" may not.
    """

    def __init__(self, text: str, spellings: Sequence[bytes], every_token: bytes) -> None:
        """`spellings` has each token's bytes, and `every_token` is the mask that allows them all."""
        self._bytes, self._spellings = text.encode(), spellings
        self.length = len(self._bytes)
        endings = tuple(self._bytes[start:] for start in range(self.length))
        finishers = [
            token for token, spelling in enumerate(spellings) if spelling.startswith(endings) or self._bytes in spelling
        ]
        self._masks = []
        for progress in range(self.length):
            overshooting = [token for token in finishers if self._text_past_marker(progress, token).strip()]
            self._masks.append(without_tokens(every_token, overshooting))

    def mask(self, progress: int) -> bytes:
        return self._masks[progress]

    def progress_after(self, progress: int, token: int) -> int:
        text = self._bytes[:progress] + self._spellings[token]
        if self._bytes in text:
            return self.length
        return next(size for size in range(min(len(text), self.length), -1, -1) if text.endswith(self._bytes[:size]))

    def _text_past_marker(self, progress: int, token: int) -> bytes:
        return (self._bytes[:progress] + self._spellings[token]).partition(self._bytes)[2]
