"""One request's life: its tokens, its text, and when it stops."""

from __future__ import annotations

import time
from collections import Counter, deque
from dataclasses import dataclass, field

from .drafters.lookup import NgramIndex
from .params import SamplingParams
from .scheduler import Sequence
from .scheduling.detokenizer import Detokenizer


@dataclass(frozen=True)
class TokenLogprob:
    """The target's raw log-probabilities, before temperature and penalties."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass
class Output:
    """A whole reply, or the part of one that a round added."""

    token_ids: list[int] = field(default_factory=list)  # includes a final EOS
    text: str = ""
    finish_reason: str | None = None  # stop, length, abort or error
    logprobs: list[TokenLogprob] | None = None
    error: str | None = None
    # These depend on the drafter, so they take no part in comparisons.
    sources: list[str] = field(default_factory=list, compare=False)  # of each token: head, lookup or target
    pieces: list[str] = field(
        default_factory=list, compare=False
    )  # the text each token completed, stop strings included

    def extend(self, delta: Output) -> None:
        self.token_ids += delta.token_ids
        self.text += delta.text
        self.sources += delta.sources
        self.pieces += delta.pieces
        self.finish_reason, self.error = delta.finish_reason, delta.error
        if delta.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += delta.logprobs


class Request(Sequence):
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        seed: int,
        stop_ids: frozenset[int],
        detokenizer: Detokenizer,
        lookup: NgramIndex | None,
    ) -> None:
        super().__init__(list(prompt))
        self.prompt_length, self.params, self.max_tokens, self.seed = len(prompt), params, max_tokens, seed
        self.stop_ids, self.lookup = stop_ids, lookup
        self.deltas: deque[Output] = deque()
        self.finished = False
        self.arrived_at = self.admitted_at = time.monotonic()
        self.cached_tokens: int | None = None  # prompt tokens found in the prefix cache, once admitted
        self.rounds: Counter[int] = Counter()  # by drafts accepted
        self.forced: list[int] = []  # tokens to emit whatever is sampled, for golden token injection
        self.overridden: dict[int, int] = {}  # reply index -> the token that was sampled there instead
        self._detokenizer = detokenizer
        self._unsent = ""  # text that may yet turn out to begin a stop string

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def new_delta(self) -> Output:
        self.deltas.append(Output(logprobs=None if self.params.logprobs is None else []))
        return self.deltas[-1]

    def emit(self, delta: Output, token: int, source: str, logprob: TokenLogprob | None) -> None:
        """Add one token and apply every stop rule, exactly as if it had been decoded alone."""
        self.tokens.append(token)
        delta.token_ids.append(token)
        delta.sources.append(source)
        if delta.logprobs is not None and logprob is not None:
            delta.logprobs.append(logprob)
        stops = token in self.stop_ids
        piece = "" if stops else self._detokenizer.push(token)
        if stops or self.generated == self.max_tokens:
            piece += self._detokenizer.flush()
            self.finished, delta.finish_reason = True, "stop" if stops else "length"
        delta.pieces.append(piece)
        delta.text += self._release(piece, delta)

    def fail(self, delta: Output, reason: str, error: str | None = None) -> None:
        self.finished, delta.finish_reason, delta.error = True, reason, error
        delta.text += self._unsent

    def _release(self, piece: str, delta: Output) -> str:
        text, stops = self._unsent + piece, self.params.stop_strings
        if self.generated >= self.params.min_tokens:
            found = [text.find(stop, max(0, len(self._unsent) - len(stop) + 1)) for stop in stops]
            if starts := [start for start in found if start >= 0]:
                self.finished, delta.finish_reason = True, "stop"
                return text[: min(starts)]
        sure = len(text)
        if stops and not self.finished:
            open_ends = range(max(0, len(text) - max(map(len, stops)) + 1), len(text))
            sure = next((at for at in open_ends if any(stop.startswith(text[at:]) for stop in stops)), sure)
        self._unsent = text[sure:]
        return text[:sure]
