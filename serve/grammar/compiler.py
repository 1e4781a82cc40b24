"""The compiler that turns a grammar into a matcher for one model's vocabulary, within limits on time and size."""

from __future__ import annotations

import functools
import json
import re
import subprocess
import sys
import textwrap
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...base.errors import UserError, first_line
from ...base.models.source import ModelSource
from .masks import allows, mask_size, with_tokens, without_tokens
from .spec import grammar_text, kind_of

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 64
COMPILE_SECONDS = 5
# A grammar may force this many tokens in a row. llguidance tokenizes the whole run again at every step.
MAX_FORCED_TOKENS = 4096
FORCES_TOO_MUCH = f"it forces more than {MAX_FORCED_TOKENS} tokens in a row"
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
        text = self._bytes[:progress] + self._spellings[token]
        if self._bytes in text:
            return self.length
        return next(size for size in range(min(len(text), self.length), -1, -1) if text.endswith(self._bytes[:size]))

    def _text_past_marker(self, progress: int, token: int) -> bytes:
        return (self._bytes[:progress] + self._spellings[token]).partition(self._bytes)[2]


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled grammar. Requests share it, and each works on its own copy of `matcher`."""

    matcher: LLMatcher  # It stays at the start of the reply.
    marker: Marker | None
    eos_ids: frozenset[int]
    every_token: bytes  # This mask allows every token that both the model and its tokenizer have.


class GrammarCompiler:
    """A thread-safe compiler with a cache. The first grammar takes about a second longer, to index the vocabulary."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._lock = source, threading.Lock()
        self._vocabulary: _Vocabulary | None = None
        self._cached = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def compile(self, spec: Mapping[str, Any], partition: bytes) -> Grammar:
        """Return the compiled grammar for a request's `structured_outputs`.

        Only requests with the same `partition` share cached grammars. Otherwise a quick reply would tell one tenant
        which grammars another has used.
        """
        with self._lock:
            self._vocabulary = self._vocabulary or _Vocabulary.of(self._source)
        return self._cached(kind_of(spec), grammar_text(spec), spec.get("after"), partition)

    def _compile(self, kind: str, text: str, after: str | None, partition: bytes) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary, subject = self._vocabulary, f"structured_outputs[{kind!r}]"
        assert vocabulary is not None
        # Without this wrapper, llguidance would take a grammar that starts with { for JSON.
        wrapped = json.dumps({"grammars": [{"lark_grammar": text}]})
        if len(text) >= SUBPROCESS_FROM_CHARACTERS:
            _compile_in_subprocess(subject, wrapped)
        matcher = LLMatcher(vocabulary.tokenizer, wrapped, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if problem := _first_problem(matcher):
            if kind != "grammar":  # The line and column would refer to generated text that the user never saw.
                problem = re.sub(r"^at \d+\(\d+\): ", "", problem)
            raise UserError(f"{subject} cannot be used: {problem}")
        marker = None if after is None else Marker(after, vocabulary.spellings, vocabulary.every_token)
        return Grammar(matcher, marker, vocabulary.eos_ids, vocabulary.every_token)


def describe_error(matcher: LLMatcher) -> str:
    """Return llguidance's error message on one line, without its excerpt of the grammar."""
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    causes = [lines[0], *(line for line in lines[1:] if line.startswith("error:"))]
    message = " ".join(textwrap.shorten(cause, 250) for cause in causes[:3])
    message = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf, or alternatives that cannot overlap.", message)
    return message.replace("NoExtensionBias", "no token can continue it")


def _first_problem(matcher: LLMatcher) -> str | None:
    """Take one step and roll it back, as every round will, and return the first problem that this shows.

    A warning counts as a problem, because it means that part of the grammar would be ignored.
    """
    if len(matcher.compute_ff_tokens()) > MAX_FORCED_TOKENS:
        return FORCES_TOO_MUCH
    mask = matcher.compute_bitmask()
    if not matcher.is_stopped():
        copy = matcher.deep_copy()
        allowed = (token for token in range(8 * len(mask))[::-1] if allows(mask, token))
        if copy.consume_token(next(allowed)) and not copy.rollback(1):
            return describe_error(copy)
    if matcher.is_error():
        return describe_error(matcher)
    return next(iter(matcher.get_grammar_warnings()), None)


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


@dataclass(frozen=True)
class _Vocabulary:
    tokenizer: LLTokenizer
    spellings: list[bytes]  # These are the bytes of each of the model's tokens. Padding tokens have none.
    eos_ids: frozenset[int]
    every_token: bytes

    @staticmethod
    def of(source: ModelSource) -> _Vocabulary:
        try:
            from llguidance.hf import from_tokenizer
        except ImportError:
            raise UserError("structured output needs llguidance. Install it: pip install llguidance") from None

        vocab_size, known = source.text_config.vocab_size, set(source.tokenizer.get_vocab().values())
        eos_ids = sorted(token for token in source.eos_token_ids if token < vocab_size)
        if not eos_ids:
            raise UserError(f"structured output needs an EOS token to end a reply with, but {source.name} has none.")
        try:
            tokenizer = from_tokenizer(source.tokenizer, max(vocab_size, max(known) + 1), eos_ids)
        except ValueError as error:
            message = f"structured output does not work with the tokenizer of {source.name}: {first_line(error)}"
            raise UserError(message) from None
        spellings = [tokenizer.decode_bytes([token]) if token in known else b"" for token in range(vocab_size)]
        every_token = with_tokens(bytes(mask_size(vocab_size)), (token for token in known if token < vocab_size))
        return _Vocabulary(tokenizer, spellings, frozenset(eos_ids), every_token)
