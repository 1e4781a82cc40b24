"""Text in and out: prompts to token ids, and token ids to streamed text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..heads.errors import UserError, first_line

Conversation = Sequence[Mapping[str, Any]]
INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def encode(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("the text is not valid Unicode: it holds half of a surrogate pair.") from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def render_chat(tokenizer: Any, messages: Conversation, add_generation_prompt: bool = True, **options: Any) -> str:
    if not tokenizer.chat_template:
        raise UserError("this model has no chat template. Send a plain prompt, or give one with --chat-template.")
    if isinstance(messages, str) or not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise UserError('a conversation is a list of messages such as {"role": "user", "content": "Hello"}.')
    try:
        return tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )
    except Exception as error:  # a template can raise anything
        raise UserError(f"the chat template refused the conversation: {first_line(error)}") from error


def encode_chat(tokenizer: Any, messages: Conversation, **options: Any) -> list[int]:
    return encode(tokenizer, render_chat(tokenizer, messages, **options), add_special_tokens=False)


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
