"""One reply's own llguidance matcher, and the limits on its work."""

from __future__ import annotations

import json
import re
import textwrap
from typing import TYPE_CHECKING, NamedTuple

from .vocabulary import LONGEST_FORCED_TEXT, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

# A grammar may force this many tokens in a row. llguidance tokenizes the whole run again at every step.
MAX_FORCED_TOKENS = 4096
MAX_ITEMS_IN_ROW = 10_000  # An optional property takes a few of the parser's items.


class Limits(NamedTuple):
    """llguidance's limits on the work for one mask, and on the size of a matcher's lexer."""

    step_lexer_fuel: int
    step_max_items: int
    max_lexer_states: int


# A matcher caches its lexer's states, so its work depends on every mask that it computed before, those of drafts
# included. Passing the low limits therefore ends no reply. They keep a mask short enough for the engine's thread, and
# they are so far below the full limits that whatever stays within them would pass those too, with any cache.
LOW_LIMITS = Limits(100_000, 20_000, 100_000)
FULL_LIMITS = Limits(2_000_000, 400_000, 250_000)


class Options(NamedTuple):
    """What may come next at some position."""

    mask: bytes
    forced: int | None = None  # This is the next token if the grammar leaves no choice.
    is_complete: bool = False
    error: str | None = None


class Matcher:
    """A grammar that is compiled for one reply.

    It is never copied from another. llguidance's `deep_copy` shares the lexer with the original, and with it a lock,
    the count of work, and any error.

    llguidance releases the GIL to compile and to compute a mask. With `releases_gil`, consuming a token does too, which
    costs a change of threads.
    """

    def __init__(self, vocabulary: Vocabulary, text: str, limits: Limits) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self._vocabulary = vocabulary
        own_limits = LLParserLimits(**limits._asdict(), max_items_in_row=MAX_ITEMS_IN_ROW, verbose_errors=False)
        self._inner = LLMatcher(vocabulary.tokenizer, serialized(text), log_level=0, limits=own_limits)
        self._executor: tuple[LLExecutor, LLMatcher] | None = None

    @property
    def warnings(self) -> list[str]:
        return self._inner.get_grammar_warnings()

    @property
    def error(self) -> str | None:
        """Return llguidance's error on one line, without its excerpt of the grammar. A matcher never recovers."""
        if not self._inner.is_error():
            return None
        lines = [line.strip() for line in self._inner.get_error().splitlines()]
        causes = [lines[0], *(line for line in lines[1:] if line.startswith("error:"))]
        message = " ".join(textwrap.shorten(cause, 250) for cause in causes[:3])
        message = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf, or alternatives that cannot overlap.", message)
        return message.replace("NoExtensionBias", "no token can continue it")

    def consume(self, token: int, releases_gil: bool) -> None:
        inner, aliases = self._inner, self._vocabulary.aliases
        if token in aliases and not inner.validate_tokens([token]):  # The grammar does not name it, so it is text.
            token = aliases[token]
        if not releases_gil:
            inner.consume_token(token)
            return
        if self._executor is None:
            from llguidance import LLExecutor, LLMatcher

            self._executor = LLExecutor(1), LLMatcher(self._vocabulary.tokenizer, "{", log_level=0)
        # The executor releases the GIL only for two matchers or more. The second one has failed, and does nothing.
        executor, idle = self._executor
        executor.consume_token_par([(inner, token), (idle, token)])

    def accepts(self, token: int) -> bool:
        """Return whether `consume` would take this token. This is much quicker than a mask."""
        alias, inner = self._vocabulary.aliases.get(token), self._inner
        return bool(inner.validate_tokens([token]) or (alias is not None and inner.validate_tokens([alias])))

    def forces_text(self) -> bool:
        return bool(self._inner.compute_ff_bytes())

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)

    def forced_tokens(self) -> list[int]:
        """Return the run of tokens that the grammar forces. Call `options` first, which finds it without the GIL."""
        originals = {alias: token for token, alias in self._vocabulary.aliases.items()}
        return [originals.get(token, token) for token in self._inner.compute_ff_tokens()]

    def options(self) -> Options:
        """Return the options for the next token. They mean nothing if `error` is set afterwards."""
        inner = self._inner
        mask = self._vocabulary.model_mask(inner.compute_bitmask())
        forced_bytes = len(inner.compute_ff_bytes())
        if not forced_bytes:
            return Options(mask, is_complete=inner.is_accepting())
        if forced_bytes > MAX_FORCED_TOKENS and (
            forced_bytes > LONGEST_FORCED_TEXT or len(inner.compute_ff_tokens()) > MAX_FORCED_TOKENS
        ):
            return Options(bytes(len(mask)), error=f"it forces more than {MAX_FORCED_TOKENS} tokens in a row")
        bits = int.from_bytes(mask, "little")
        return Options(mask, bits.bit_length() - 1 if bits.bit_count() == 1 else None)


def serialized(text: str) -> str:
    """Wrap a Lark grammar. Without this, llguidance would take one that starts with { for JSON."""
    return json.dumps({"grammars": [{"lark_grammar": text}]})
