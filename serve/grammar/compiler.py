"""Compiling grammars for one model's tokens, within limits."""

from __future__ import annotations

import functools
import json
import re
import subprocess
import sys
import textwrap
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...base.errors import UserError, first_line
from ...base.models.source import ModelSource
from .marker import Marker
from .masks import allows, mask_size, with_tokens
from .spec import grammar_text, kind_of

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 64
COMPILE_SECONDS = 5
MAX_FORCED_TOKENS = 4096  # in a row: llguidance tokenizes the whole run again at every step
FORCES_TOO_MUCH = f"it dictates more than {MAX_FORCED_TOKENS} tokens in a row"
# A shorter grammar cannot overflow a stack, and llguidance's own limits on work bound its time.
TRIAL_FROM_CHARACTERS = 4096
# On half the smallest stack that a thread of ours is likely to have.
_TRIAL = """
import sys, threading
sys.path[:] = sys.argv[1:]
from llguidance import LLMatcher
threading.stack_size(2**20)
threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""


@dataclass(frozen=True, eq=False)
class Grammar:
    """Shared by requests, each of which works on a copy of `matcher`."""

    matcher: LLMatcher  # at the start of the reply
    marker: Marker | None
    eos_ids: frozenset[int]
    every_token: bytes  # the mask of the tokens that both the model and its tokenizer have


class GrammarCompiler:
    """Any thread may use it. The first grammar takes about a second more, to index the vocabulary."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._lock = source, threading.Lock()
        self._vocabulary: _Vocabulary | None = None
        self._cached = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def compile(self, spec: Mapping[str, Any], partition: bytes) -> Grammar:
        """Only requests of one `partition` share a grammar, since a quick answer shows that it was cached."""
        with self._lock:
            self._vocabulary = self._vocabulary or _Vocabulary.of(self._source)
        return self._cached(kind_of(spec), grammar_text(spec), spec.get("after"), partition)

    def _compile(self, kind: str, text: str, after: str | None, partition: bytes) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary, subject = self._vocabulary, f"structured_outputs[{kind!r}]"
        assert vocabulary is not None
        wrapped = json.dumps({"grammars": [{"lark_grammar": text}]})  # or text that starts with { would pass for JSON
        if len(text) >= TRIAL_FROM_CHARACTERS:
            _try_in_another_process(subject, wrapped)
        matcher = LLMatcher(vocabulary.tokenizer, wrapped, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if problem := _first_problem(matcher):
            if kind != "grammar":  # a line and column would be those of our own wrapping
                problem = re.sub(r"^at \d+\(\d+\): ", "", problem)
            raise UserError(f"{subject} cannot be used: {problem}")
        marker = None if after is None else Marker(after, vocabulary.spellings, vocabulary.every_token)
        return Grammar(matcher, marker, vocabulary.eos_ids, vocabulary.every_token)


def describe_error(matcher: LLMatcher) -> str:
    """llguidance's message on one line, without its excerpt of the grammar."""
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    causes = [lines[0], *(line for line in lines[1:] if line.startswith("error:"))]
    message = " ".join(textwrap.shorten(cause, 250) for cause in causes[:3])
    message = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf, or alternatives that cannot overlap.", message)
    return message.replace("NoExtensionBias", "no token can continue it")


def _first_problem(matcher: LLMatcher) -> str | None:
    """Takes one step and goes back, as every round will. A warning counts: it says that something is ignored."""
    if len(matcher.compute_ff_tokens()) > MAX_FORCED_TOKENS:
        return FORCES_TOO_MUCH
    mask = matcher.compute_bitmask()
    if not matcher.is_stopped():
        probe = matcher.deep_copy()
        allowed = (token for token in range(8 * len(mask))[::-1] if allows(mask, token))
        if probe.consume_token(next(allowed)) and not probe.rollback(1):
            return describe_error(probe)
    if matcher.is_error():
        return describe_error(matcher)
    return next(iter(matcher.get_grammar_warnings()), None)


def _try_in_another_process(subject: str, grammar: str) -> None:
    """llguidance cannot be interrupted, and a long chain of rules overflows its stack, which ends the process."""
    command = [sys.executable, "-c", _TRIAL, *sys.path]
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=COMPILE_SECONDS)
    except subprocess.TimeoutExpired:
        raise UserError(f"{subject} takes more than {COMPILE_SECONDS} seconds to compile. Simplify it.") from None
    if trial.returncode < 0:  # ended by a signal
        raise UserError(f"{subject} nests its rules or references too deeply to compile. Simplify it.")
    trial.check_returncode()


@dataclass(frozen=True)
class _Vocabulary:
    tokenizer: LLTokenizer
    spellings: list[bytes]  # of each of the model's tokens; empty for its padding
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
            raise UserError(f"structured output needs an EOS token to end a reply with, and {source.name} has none.")
        try:
            tokenizer = from_tokenizer(source.tokenizer, max(vocab_size, max(known) + 1), eos_ids)
        except ValueError as error:
            message = f"structured output does not work with the tokenizer of {source.name}: {first_line(error)}"
            raise UserError(message) from None
        spellings = [tokenizer.decode_bytes([token]) if token in known else b"" for token in range(vocab_size)]
        every_token = with_tokens(bytes(mask_size(vocab_size)), (token for token in known if token < vocab_size))
        return _Vocabulary(tokenizer, spellings, frozenset(eos_ids), every_token)
