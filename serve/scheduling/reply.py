"""Turning a round's samples into a delta. This applies forced tokens, decodes the text and checks every stop rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...kernels.records import NO_TOKEN
from ..execution.records import Logprobs
from ..grammar.cursor import GrammarCursor
from ..request import Delta, Request, TokenLogprob
from .detokenizer import Detokenizer
from .stop_strings import StopStrings

NAN_LOGITS = "the target's logits hold NaN or infinity; float16 may have overflowed."


class ReplyBuilder:
    """Builds a reply from its rounds, each of which passes through `accept` and then through `describe`.

    `accept` does only what the next round needs, and `describe` runs while that round does. A stop that depends on the
    text is therefore found when the next round has already been launched.
    """

    def __init__(self, request: Request, tokenizer: Any) -> None:
        self.request, self.generated = request, 0
        self.accepted = 0  # this is ahead of `generated` between `accept` and `describe`
        self.wants_tokens = request.max_tokens > 0
        self.cached_tokens: int | None = None  # known once the request is admitted
        self.admitted_at = request.arrived_at
        self._detokenizer = Detokenizer(tokenizer, request.prompt[-1])
        self._has_stop_strings = bool(request.params.stop_strings)
        self._stop_strings = StopStrings(request.params.stop_strings)
        self._stop_rule = request.new_stop_rule() if request.new_stop_rule else None
        self._prompt_logprobs: list[TokenLogprob | None] = [None]  # held until the first delta takes them
        self.cursor: GrammarCursor | None = None
        if request.grammar:
            params = request.params
            self.cursor = GrammarCursor(request.grammar, request.stop_ids, params.min_tokens, bool(params.ignore_eos))
        # A reply that is shorter than this can only end with one of `_last_tokens`, and needs no other check.
        is_ordinary = not (request.forced or request.grammar) and request.params.logprobs is None
        self._unchecked_tokens = request.max_tokens if is_ordinary else 0
        self._last_tokens = request.stop_ids | {NO_TOKEN}
        self._overridden: list[tuple[int, int]] = []  # `accept` leaves these two for `describe`
        self._error: str | None = None

    def score_prompt(self, start: int, logprobs: Sequence[Logprobs]) -> None:
        """Store the prompt's logprobs from position `start` on. Each one is the logprob of the following token."""
        tokens = self.request.prompt[start + 1 : start + 1 + len(logprobs)]
        self._prompt_logprobs[start + 1 :] = [TokenLogprob(token, *entry) for token, entry in zip(tokens, logprobs)]

    def take(self, samples: list[int], logprobs: Sequence[Logprobs] | None, by_lookup: int) -> Delta:
        return self.describe(self.accept(samples, logprobs), len(samples) - 1, logprobs, by_lookup)

    def accept(self, samples: list[int], logprobs: Sequence[Logprobs] | None) -> list[int]:
        """Return the tokens that `samples` add, up to the first stop that can be seen without their text."""
        accepted = self.accepted + len(samples)
        if accepted < self._unchecked_tokens and self._last_tokens.isdisjoint(samples):  # the device waits for this
            self.accepted = accepted
            return samples
        tokens = self._accept_each(samples, logprobs)
        self.accepted += len(tokens)
        if self.cursor and tokens:
            self.cursor.advance(tokens)
        return tokens

    def _accept_each(self, samples: list[int], logprobs: Sequence[Logprobs] | None) -> list[int]:
        request = self.request
        tokens: list[int] = []
        for index, token in enumerate(samples):
            # A mask can hide a NaN from the sampler, but not from the logprobs.
            if token == NO_TOKEN or (logprobs and math.isnan(logprobs[index].emitted)):
                self._error = (self.cursor.error(tokens) if self.cursor else None) or NAN_LOGITS
                self.wants_tokens = False
                break
            place = self.accepted + index
            if place < len(request.forced) and token != request.forced[place]:
                self._overridden.append((place, token))
                token = request.forced[place]
            tokens.append(token)
            if token in request.stop_ids or place + 1 == request.max_tokens:
                self.wants_tokens = False
                break
        return tokens

    def describe(self, tokens: list[int], drafted: int, logprobs: Sequence[Logprobs] | None, by_lookup: int) -> Delta:
        """Emit the accepted `tokens` one by one, exactly as if each had been decoded alone, until a rule stops them.

        The round's first `drafted` samples were drafted: `by_lookup` of them by lookup, and the rest by the head.
        """
        request = self.request
        sources, pieces = [], []
        text, reason, error = "", None, None
        for index, token in enumerate(tokens):
            piece, reason = self._decode(token)
            if self._stop_rule and reason != "stop" and self._stop_rule(token, piece):
                reason = "stop"
            sources.append("target" if index == drafted else "lookup" if index < by_lookup else "head")
            pieces.append(piece)
            released, reason = self._release(piece, reason) if self._has_stop_strings else (piece, reason)
            text += released
            if reason:
                tokens = tokens[: index + 1]
                break
        if self._error and not reason:
            text, reason, error = text + self._stop_strings.unsent, "error", self._error
        overridden: tuple[tuple[int, int], ...] = ()
        if self._overridden:
            overridden, self._overridden = tuple(each for each in self._overridden if each[0] < self.generated), []
        entries = None
        if logprobs is not None:
            entries = tuple(TokenLogprob(token, *entry) for token, entry in zip(tokens, logprobs))
        return Delta(
            request, tuple(tokens), text, tuple(sources), tuple(pieces), entries, overridden, reason, error,
            self.generated, self.cached_tokens or 0, self.admitted_at, self._take_prompt_logprobs(),
        )  # fmt: skip

    def cut_off(self, reason: str, error: str | None = None) -> Delta:
        """Return a last delta that has no tokens, and holds any text that was held back."""
        nothing = self.describe([], 0, None if self.request.params.logprobs is None else (), 0)
        return nothing._replace(text=self._stop_strings.unsent, finish_reason=reason, error=error)

    def _take_prompt_logprobs(self) -> tuple[TokenLogprob | None, ...] | None:
        """Return the prompt's logprobs once, and only if they are complete: a request may end during its prefill."""
        scored, self._prompt_logprobs = self._prompt_logprobs, []
        is_due = self.request.params.prompt_logprobs is not None and len(scored) == len(self.request.prompt)
        return tuple(scored) if is_due else None

    def _decode(self, token: int) -> tuple[str, str | None]:
        """Return the text that `token` completes, and the finish reason if the reply ends with it."""
        self.generated += 1
        if token in self.request.stop_ids:
            return self._detokenizer.flush(), "stop"
        piece = self._detokenizer.push(token)
        if self.generated == self.request.max_tokens:
            return piece + self._detokenizer.flush(), "length"
        return piece, None

    def _release(self, piece: str, reason: str | None) -> tuple[str, str | None]:
        """Return the text that is safe to send, and the finish reason."""
        may_stop = self.generated >= self.request.params.min_tokens
        text, has_stopped = self._stop_strings.release(piece, may_stop, is_last=reason is not None)
        return text, "stop" if has_stopped else reason
