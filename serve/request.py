"""What goes into the engine and what comes out. All of it is immutable, except the `Output` that a caller owns."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .grammar.compiler import Grammar
from .params import SamplingParams

# A stop rule is given each token of a reply in turn, with its text, and returns whether the reply ends there.
StopRule = Callable[[int, str], bool]


@dataclass(frozen=True, eq=False)
class Request:
    """A checked prompt and its resolved settings. The request's progress is kept inside the engine."""

    prompt: tuple[int, ...]
    params: SamplingParams
    max_tokens: int
    seed: int
    stop_ids: frozenset[int]
    forced: tuple[int, ...] = ()  # tokens to emit whatever is sampled, for golden token injection
    grammar: Grammar | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    new_stop_rule: Callable[[], StopRule] | None = None  # for stops that depend on the reply's parts, such as reasoning
    origin: str | None = None  # the settings in the client's body, as a RowRequest's JSON, for the recorder


@dataclass(frozen=True)
class TokenLogprob:
    """The target's log-probabilities at one position, before temperature and penalties are applied."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first


class Delta(NamedTuple):
    """What one round added to a reply. A request that is aborted or fails also ends with a delta."""

    request: Request
    token_ids: tuple[int, ...]
    text: str
    sources: tuple[str, ...]
    pieces: tuple[str, ...]
    logprobs: tuple[TokenLogprob, ...] | None
    overridden: tuple[tuple[int, int], ...]  # each forced token's index in the reply, and the sample that it replaced
    finish_reason: str | None
    error: str | None
    generated: int  # the number of tokens in the reply so far
    cached_tokens: int  # the number of prompt tokens that were found in the prefix cache
    admitted_at: float
    prompt_logprobs: tuple[TokenLogprob | None, ...] | None = None  # only the first delta has them

    @property
    def accepted(self) -> int:
        """Return the number of accepted drafts. A draft that ends the reply counts as the target's own token."""
        return len(self.token_ids) - 1 if self.token_ids else 0


@dataclass
class Output:
    """A whole reply, or the part of one that a round added."""

    token_ids: list[int] = field(default_factory=list)  # includes a final EOS
    text: str = ""
    finish_reason: str | None = None  # stop, length, abort or error
    logprobs: list[TokenLogprob] | None = None
    error: str | None = None
    # These depend on the drafter and the cache, so they take no part in comparisons.
    sources: list[str] = field(default_factory=list, compare=False)  # one per token: head, lookup or target
    pieces: list[str] = field(default_factory=list, compare=False)  # each token's text, including stop strings
    cached_tokens: int = field(default=0, compare=False)
    prompt_logprobs: list[TokenLogprob | None] | None = None  # the first entry is None, since nothing predicts it

    def extend(self, delta: Delta | Output) -> Output:
        self.token_ids += delta.token_ids
        self.text += delta.text
        self.sources += delta.sources
        self.pieces += delta.pieces
        self.finish_reason, self.error, self.cached_tokens = delta.finish_reason, delta.error, delta.cached_tokens
        if delta.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += delta.logprobs
        if delta.prompt_logprobs is not None:
            self.prompt_logprobs = list(delta.prompt_logprobs)
        return self
