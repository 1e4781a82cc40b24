"""The compiler that checks a grammar against one model's vocabulary, within limits on time and size."""

from __future__ import annotations

import contextlib
import functools
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...base.errors import UserError
from ...base.models.source import ModelSource
from .masks import allows, without_tokens
from .matcher import FULL_LIMITS, Matcher, serialized
from .spec import grammar_text, kind_of
from .vocabulary import Vocabulary

CACHED_GRAMMARS = 64
COMPILE_SECONDS = 5
# A grammar of at least this length is compiled in a subprocess first. A shorter one cannot overflow the stack, and
# llguidance's own limits bound the time that it takes.
SUBPROCESS_FROM_CHARACTERS = 4096
# The subprocess compiles on a stack half the size of the smallest that one of our threads is likely to have.
_SUBPROCESS_PROGRAM = """
import sys, threading
sys.path[:] = sys.argv[1:]
from llguidance import LLMatcher
threading.stack_size(2**20)
threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""


class Marker:
    """The text after which a grammar applies, such as "</think>". Until it appears, the reply is unconstrained.

    The marker is searched for in the reply's bytes, with special tokens spelled out, so any tokens may spell it.
    "Progress" is the number of the marker's first bytes that the text so far ends with.

    A grammar has to start between two tokens, so the token that completes the marker may have only white space after
    it. For example, "</think" may be followed by ">" or ">\\n", but not by ">The".
    """

    def __init__(self, text: str, spellings: Sequence[bytes], every_token: bytes) -> None:
        """Build a mask for each value of progress. `spellings` has each token's bytes, and `every_token` allows all."""
        self._bytes, self._spellings = text.encode(), spellings
        self.length = len(self._bytes)
        suffixes = tuple(self._bytes[start:] for start in range(self.length))
        completing_tokens = [
            token
            for token, spelling in enumerate(spellings)
            if spelling.startswith(suffixes) or self._bytes in spelling
        ]
        self._masks = []
        for progress in range(self.length):
            overshooting = [token for token in completing_tokens if self._text_past_marker(progress, token).strip()]
            self._masks.append(without_tokens(every_token, overshooting))

    def mask(self, progress: int) -> bytes:
        return self._masks[progress]

    def progress_after(self, progress: int, token: int) -> int:
        return self.progress_of(self._bytes[:progress] + self._spellings[token])

    def progress_of(self, text: bytes) -> int:
        if self._bytes in text:
            return self.length
        return next(size for size in range(min(len(text), self.length), -1, -1) if text.endswith(self._bytes[:size]))

    def _text_past_marker(self, progress: int, token: int) -> bytes:
        return (self._bytes[:progress] + self._spellings[token]).partition(self._bytes)[2]


@dataclass(frozen=True, eq=False)
class Grammar:
    """A grammar that has passed its checks. Requests share it, so it holds no matcher and nothing in it changes."""

    vocabulary: Vocabulary
    text: str
    marker: Marker | None
    progress: int | None  # This is the prefix's progress through the marker, or None if the grammar applies at once.
    prefix: tuple[int, ...]  # The grammar consumes these tokens before the reply's first one.
    start_seconds: float  # It took this much CPU time to get the first mask.


class GrammarCompiler:
    """A thread-safe compiler with a cache."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._lock = source, threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._cached = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def prepare(self) -> None:
        """Index the vocabulary now. Otherwise the first grammar does, and stops all other threads for a second."""
        with contextlib.suppress(UserError):  # Each request with a grammar will get this error.
            self._indexed()

    def compile(self, spec: Mapping[str, Any], partition: bytes) -> Grammar:
        """Return the checked grammar for a request's `structured_outputs`.

        Only requests with the same `partition` share cached grammars. Otherwise a quick reply would tell one tenant
        which grammars another has used.
        """
        return self._cached(kind_of(spec), grammar_text(spec), spec.get("after"), spec.get("prefix") or "", partition)

    def _indexed(self) -> Vocabulary:
        with self._lock:
            self._vocabulary = self._vocabulary or Vocabulary(self._source)
            return self._vocabulary

    def _compile(self, kind: str, text: str, after: str | None, prefix: str, partition: bytes) -> Grammar:
        vocabulary, subject = self._indexed(), f"structured_outputs[{kind!r}]"
        if len(text) >= SUBPROCESS_FROM_CHARACTERS:
            _compile_in_subprocess(subject, serialized(text))
        marker, progress = None, None
        if after is not None:
            before, found, prefix = prefix.partition(after)
            if not found:
                marker = Marker(after, vocabulary.spellings, vocabulary.every_token)
                progress = marker.progress_of(before.encode())
        tokens, started = vocabulary.encode(prefix), time.thread_time()
        matcher = Matcher(vocabulary, text, FULL_LIMITS)
        prefix_seconds = 0.0 if matcher.error else _consume_prefix(subject, matcher, tokens)
        problem = matcher.options().error or matcher.error
        start_seconds = time.thread_time() - started + prefix_seconds
        problem = problem or _first_problem(matcher, vocabulary)
        if problem:
            if kind != "grammar":  # The line and column would refer to generated text that the user never saw.
                problem = re.sub(r"^at \d+\(\d+\): ", "", problem)
            raise UserError(f"{subject} cannot be used: {problem}")
        return Grammar(vocabulary, text, marker, progress, tuple(tokens), start_seconds)


def _consume_prefix(subject: str, matcher: Matcher, tokens: Sequence[int]) -> float:
    """Consume the text that the reply continues, and return how many seconds that took."""
    started = time.perf_counter()
    for token in tokens:
        matcher.consume(token, releases_gil=True)
        is_late = time.perf_counter() - started > COMPILE_SECONDS
        if problem := matcher.error or (is_late and f"it takes more than {COMPILE_SECONDS} seconds to parse"):
            raise UserError(f"{subject} cannot go on from the text so far: {problem}. Change or shorten that text.")
    return time.perf_counter() - started


def _first_problem(matcher: Matcher, vocabulary: Vocabulary) -> str | None:
    """Return the first problem that every reply would meet.

    Every reply takes the tokens that the grammar forces at the start. Then this takes one step and rolls it back, as
    drafts will. A warning counts as a problem, because it means that part of the grammar would be ignored.
    """
    if warnings := matcher.warnings:
        return warnings[0]
    for token in matcher.forced_tokens():
        matcher.consume(token, releases_gil=True)
    options = matcher.options()
    if problem := options.error or matcher.error:
        return problem
    used_bytes = len(options.mask.rstrip(b"\0"))
    allowed = (token for token in range(8 * used_bytes)[::-1] if allows(options.mask, token))
    if (step := next((token for token in allowed if token not in vocabulary.eos_ids), None)) is not None:
        matcher.consume(step, releases_gil=True)
        if matcher.error:  # A reply may take another token.
            return None
        matcher.rollback(1)
    return matcher.error


def _compile_in_subprocess(subject: str, grammar: str) -> None:
    """Refuse a grammar that is too slow or too deep to compile.

    This needs a subprocess, because llguidance cannot be interrupted, and because a long chain of rules overflows its
    stack, which kills the process.
    """
    command = [sys.executable, "-c", _SUBPROCESS_PROGRAM, *sys.path]
    try:
        result = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=COMPILE_SECONDS)
    except subprocess.TimeoutExpired:
        raise UserError(f"{subject} takes more than {COMPILE_SECONDS} seconds to compile. Simplify it.") from None
    if result.returncode < 0:  # A signal killed it.
        raise UserError(f"{subject} nests its rules or references too deeply to compile. Simplify it.")
    result.check_returncode()
