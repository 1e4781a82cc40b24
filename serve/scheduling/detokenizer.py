"""Token ids to streamed text."""

from __future__ import annotations

from typing import Any

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes one token at a time, so that the text does not depend on how tokens were grouped into rounds."""

    def __init__(self, tokenizer: Any, previous: int | None = None) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._decode = lambda ids: backend.decode(ids, skip_special_tokens=True)
        # Some tokenizers drop a leading space, so each piece is decoded behind the one before it.
        self._window = [] if previous is None or INCOMPLETE in self._decode([previous]) else [previous]
        self._shown = len(self._window)

    def push(self, token: int) -> str:
        """The text that `token` completes; none while a character is unfinished."""
        self._window.append(token)
        piece = self.flush()
        if piece.endswith(INCOMPLETE) and len(self._window) - self._shown < 64:
            return ""
        if piece:
            del self._window[: self._shown]
        elif not self._decode([token]) and len(self._window) > self._shown + 1:
            self._window.pop()  # a run of special tokens must not grow the window
        self._shown = len(self._window) if piece else self._shown
        return piece

    def flush(self) -> str:
        shown, whole = self._decode(self._window[: self._shown]), self._decode(self._window)
        # With byte fallback, one bad byte turns the whole run of bytes into replacement characters.
        return whole[len(shown) :] if whole.startswith(shown) else self._decode(self._window[self._shown :])
