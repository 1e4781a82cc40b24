"""Checking a prompt and its settings, and turning them into a request."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from numbers import Integral

from ...base.errors import UserError
from ...base.models.source import ModelSource
from ..grammar.compiler import GrammarCompiler
from ..model_defaults import ModelDefaults
from ..params import SamplingParams
from ..request import Request


class Intake:
    """Makes requests, on any thread.

    Compiling a grammar can take seconds, so this should not run on the thread that steps the engine.
    """

    def __init__(self, source: ModelSource, max_model_len: int, capacity: int) -> None:
        """Set the limits. `capacity` is the number of tokens that the KV cache holds."""
        self.source, self.max_model_len, self.capacity = source, max_model_len, capacity
        self.grammars = GrammarCompiler(source)
        self._defaults = ModelDefaults(source)

    def new_request(self, prompt: Sequence[int], params: SamplingParams, forced: Sequence[int] = ()) -> Request:
        if not len(prompt):
            raise UserError("the prompt is empty.")
        shortest_reply = 0 if params.max_tokens == 0 else 1
        if len(prompt) + shortest_reply > self.max_model_len:
            raise UserError(
                f"the prompt has {len(prompt)} tokens, and the context holds {self.max_model_len} with the reply: that "
                "is this model's maximum context length. Shorten it."
            )
        tokens = self.check_tokens("the prompt", prompt)
        self.check_tokens("the reference's reply", forced)
        self.check_tokens("logit_bias", params.logit_bias or ())
        self.check_tokens("suppress_tokens", params.suppress_tokens or ())
        params = self._defaults.complete(params, len(tokens))
        room = min(self.capacity, self.max_model_len) - len(tokens)
        by_default = max(min(room, self._defaults.longest_reply(len(tokens)) or room), 1)
        asked = by_default if params.max_tokens is None else params.max_tokens
        max_tokens = min(asked, self.max_model_len - len(tokens))
        if max_tokens > room:
            raise UserError(
                f"the request needs {len(tokens) + max_tokens} tokens of KV, and the pool holds {self.capacity}: that "
                "is the maximum context length here. Shorten the prompt, lower max_tokens or raise kv_cache_tokens."
            )
        seed = secrets.randbits(63) if params.seed is None else _as_int64(int(params.seed))
        stop_ids, spec = self._stop_ids(params), params.structured_outputs
        grammar = None if spec is None else self.grammars.compile(spec, params.partition)
        return Request(tuple(tokens), params, int(max_tokens), seed, stop_ids, tuple(forced), grammar)

    def check_tokens(self, what: str, tokens: Iterable[int]) -> list[int]:
        vocab_size, checked = self.source.text_config.vocab_size, []
        for token in tokens:
            is_integer = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
            if not is_integer or not 0 <= token < vocab_size:
                raise UserError(f"{what} holds {token!r:.40}, but token ids are integers from 0 to {vocab_size - 1}.")
            checked.append(int(token))
        return checked

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        vocab_size, given = self.source.text_config.vocab_size, params.stop_token_ids
        stop_ids = frozenset(self.check_tokens("stop_token_ids", () if given is None else given))
        if not params.ignore_eos or params.structured_outputs:  # only EOS can follow a complete grammar
            stop_ids |= {token for token in self.source.eos_token_ids if token < vocab_size}
        if len(suppressed := set(params.suppress_tokens or ())) == vocab_size:
            raise UserError("suppress_tokens holds every token, so there is none to generate. Drop some.")
        if params.min_tokens and len(stop_ids | suppressed) == vocab_size:
            raise UserError("min_tokens cannot be met, since every token stops the reply. Drop some stop_token_ids.")
        return stop_ids


def _as_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
