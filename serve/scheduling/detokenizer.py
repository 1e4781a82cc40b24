"""Turning token ids into streamed text."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import Decoder, DecodeStream
from tokenizers.models import WordLevel

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
MAX_HELD_TOKENS = 64


class Detokenizer:
    """Decodes one token at a time, so that the text does not depend on how tokens were grouped into rounds.

    `previous` is the prompt's last token. SentencePiece drops the space at the start of a text, so a reply that was
    decoded with nothing before it would lose its leading space.

    DecodeStream does the work. This class handles the cases that DecodeStream gets wrong on a model's arbitrary output,
    and tests/serve/scheduling/test_detokenizer.py has an example of each.
    """

    def __init__(self, tokenizer: Any, previous: int | None = None) -> None:
        vocabulary = _vocabulary_of(tokenizer)
        self._backend, self._special, self._letter = vocabulary.backend, vocabulary.special, vocabulary.letter
        context = [] if previous is None else [previous]
        if INCOMPLETE in self._backend.decode(context):  # part of a character, such as an emoji's last byte
            context = self._letter
        self._start(context)

    def push(self, token: int) -> str:
        """Return the text that `token` completes, which is empty while a character is unfinished."""
        if token in self._special:
            return ""
        self._held.append(token)
        try:
            piece = self._stream.step(self._backend, token)
        except Exception:
            # With byte fallback, one bad byte spoils the characters before it, and DecodeStream never recovers.
            return self._give_up_held()
        if piece is not None:
            self._held.clear()
            return piece
        # DecodeStream would hold a run of bad bytes without limit, and decode all of it again at every step.
        return self._give_up_held() if len(self._held) == MAX_HELD_TOKENS else ""

    def flush(self) -> str:
        """Return the text of the tokens that are still held back, which DecodeStream has no way to return."""
        if not self._held:
            return ""
        letter = self._backend.decode(self._letter)
        return self._backend.decode(self._letter + self._held)[len(letter) :]

    def _start(self, context: list[int]) -> None:
        self._stream = DecodeStream(context, skip_special_tokens=True)
        self._held: list[int] = []  # the tokens that were pushed since text was last returned

    def _give_up_held(self) -> str:
        text = self.flush()
        self._start(self._letter)
        return text


@dataclass(frozen=True)
class _Vocabulary:
    backend: Tokenizer
    special: frozenset[int]  # the tokens that have no text
    letter: list[int]  # the tokens of "a", which stand in for whatever text came before


@functools.lru_cache(maxsize=8)
def _vocabulary_of(tokenizer: Any) -> _Vocabulary:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if isinstance(backend, Tokenizer):
        letter = backend.encode("a", add_special_tokens=False).ids
    else:  # a model may come with a tokenizer that is written in Python, which DecodeStream does not accept
        letter = tokenizer.encode("a", add_special_tokens=False)
        backend = Tokenizer(WordLevel({str(token): token for token in range(len(tokenizer))}))
        backend.decoder = Decoder.custom(_PythonDecoder(tokenizer))
    special = frozenset(token for token, added in backend.get_added_tokens_decoder().items() if added.special)
    return _Vocabulary(backend, special, letter)


@dataclass(frozen=True)
class _PythonDecoder:
    tokenizer: Any

    def decode_chain(self, numerals: list[str]) -> list[str]:
        return [self.tokenizer.decode([int(numeral) for numeral in numerals], skip_special_tokens=True)]
