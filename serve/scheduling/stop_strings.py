"""Finds stop strings in a text that arrives piece by piece."""

from __future__ import annotations

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.unsent = ""  # text that may yet turn out to begin a stop string

    def release(self, piece: str, may_stop: bool, is_last: bool) -> tuple[str, bool]:
        """Return the text that is safe to send, and whether a stop ends it. With "END", "the E" releases "the "."""
        text, stops = self.unsent + piece, self._stops
        if may_stop:
            # Only a match that ends in the new piece counts: an earlier one came while stops were not allowed.
            found = [text.find(stop, max(0, len(self.unsent) - len(stop) + 1)) for stop in stops]
            if starts := [start for start in found if start >= 0]:
                self.unsent = ""
                return text[: min(starts)], True
        safe = len(text)
        if not is_last:
            open_ends = range(max(0, len(text) - max(map(len, stops)) + 1), len(text))
            safe = next((at for at in open_ends if any(stop.startswith(text[at:]) for stop in stops)), safe)
        self.unsent = text[safe:]
        return text[:safe], False
