"""The settings of a model's generation_config.json. Each one that changes tokens is either applied or refused."""

from __future__ import annotations

import json
import math
import shlex
from dataclasses import replace
from typing import Any

from ..base.errors import UnservableError, UserError
from ..base.models.source import ModelSource
from .params import SamplingParams
from .settings import check_number

# The engine cannot apply these settings of transformers. Each has no effect if it is empty, 0 or the value given here.
_NOT_APPLIED: dict[str, Any] = {
    "num_beams": 1, "num_beam_groups": 1, "guidance_scale": 1, "encoder_repetition_penalty": 1,
    **dict.fromkeys((
        "begin_suppress_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha", "dola_layers",
        "exponential_decay_length_penalty", "force_words_ids", "constraints", "token_healing", "max_time",
    )),
}  # fmt: skip
_NOT_APPLIED_IN_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 1, "eta_cutoff": 1}
_NOT_APPLIED_IF_SET = ("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")
_UNSET_MAX_LENGTH = 20  # transformers' default, which its older releases saved with the rest
_LARGEST_BIAS = 100


class ModelDefaults:
    """Completes a request's settings with the model's. Building this raises `UserError` if it could not."""

    def __init__(self, source: ModelSource) -> None:
        self._settings, self._vocab_size = source.generation_config, source.text_config.vocab_size
        self._eos_ids = source.eos_token_ids
        self._suppressed: set[int] = set()
        self._bias: dict[int, float] = {}
        try:
            self._check_numbers()
            refused = self._read_token_rules() + self._unsupported_keys()
            stops = SamplingParams(stop=self._settings.get("stop_strings") or None).stop_strings
        except UserError as error:
            raise UserError(
                f"the generation_config.json of {source.name} is wrong: {error} Correct it there, or with "
                "--override-generation-config."
            ) from None
        if refused:
            override = shlex.quote(json.dumps(dict.fromkeys(refused)))
            raise UnservableError(
                f"the engine cannot apply {', '.join(refused)} from the generation_config.json of {source.name}.\n"
                f"To generate without that, give serve-head or eval-head --override-generation-config {override}"
            )
        # A special token leaves no text in which a stop string could be found, so it has to be known by its id.
        added = source.tokenizer.added_tokens_decoder if stops else {}
        special = {token.content: at for at, token in added.items() if token.special and at < self._vocab_size}
        self._stop_strings = tuple(stop for stop in stops if stop not in special)
        self._stop_ids = {special[stop] for stop in stops if stop in special}

    def _check_numbers(self) -> None:
        SamplingParams().resolved(self._settings)
        for key in ("min_new_tokens", "min_length", "max_length"):
            check_number(key, self._settings.get(key), 0, 2**31 - 1, whole=True)
        check_number("max_new_tokens", self._settings.get("max_new_tokens"), 1, whole=True)
        if not isinstance(do_sample := self._settings.get("do_sample", True), bool):
            raise UserError(f"do_sample must be true or false, not {do_sample!r:.60}.")

    def _unsupported_keys(self) -> list[str]:
        settings = self._settings
        neutral = _NOT_APPLIED | (_NOT_APPLIED_IN_SAMPLING if settings.get("do_sample", True) else {})
        active = [key for key, value in neutral.items() if settings.get(key) and settings[key] != value]
        return active + [key for key in _NOT_APPLIED_IF_SET if key in settings]

    def _read_token_rules(self) -> list[str]:
        """Note the bans and biases of single tokens. Return the keys whose rules cannot be applied."""
        refused = set()
        for key in ("suppress_tokens", "bad_words_ids", "sequence_bias"):
            for tokens, bias in self._rules_of(key):
                if len(tokens) > 1 or not (abs(bias) <= _LARGEST_BIAS or bias == -math.inf):
                    refused.add(key)
                elif tokens[0] >= self._vocab_size or (key == "bad_words_ids" and tokens[0] in self._eos_ids):
                    continue  # the first is never sampled, and transformers does not ban the second
                elif bias == -math.inf:
                    self._suppressed.add(tokens[0])
                else:
                    self._bias[tokens[0]] = bias
        return sorted(refused)

    def _rules_of(self, key: str) -> list[tuple[list[int], float]]:
        """Return each sequence of tokens that the setting names, with the bias that its last token gets."""
        listed, rules = self._settings.get(key) or [], list[Any]()
        for entry in listed if isinstance(listed, list | tuple) else [None]:
            as_pair = {"suppress_tokens": ([entry], -math.inf), "bad_words_ids": (entry, -math.inf)}.get(key, entry)
            match as_pair:
                case [[*tokens], int() | float() as bias] if tokens and all(type(t) is int and t >= 0 for t in tokens):
                    rules.append((tokens, bias))
                case _:
                    raise UserError(f"{key} is not a list of token ids in transformers' form: {listed!r:.60}.")
        return rules

    def longest_reply(self, prompt_length: int) -> int | None:
        """Return the model's limit on a reply, which applies to a request that sets none."""
        max_length = self._settings.get("max_length", 0)
        limits_reply = max_length != _UNSET_MAX_LENGTH and max_length > prompt_length
        return self._settings.get("max_new_tokens") or (max_length - prompt_length if limits_reply else None)

    def complete(self, params: SamplingParams, prompt_length: int) -> SamplingParams:
        """Fill in what the request leaves unset, and add the model's bans, biases and stop strings to its own."""
        params, settings = params.resolved(self._settings), self._settings
        changes: dict[str, Any] = {}
        shortest = settings.get("min_new_tokens", settings.get("min_length", 0) - prompt_length)
        if shortest > 0 and not params.min_tokens:
            changes["min_tokens"] = shortest if params.max_tokens is None else min(shortest, params.max_tokens)
        if self._suppressed:
            changes["suppress_tokens"] = sorted(self._suppressed.union(params.suppress_tokens or ()))
        if self._bias:
            changes["logit_bias"] = self._bias | dict(params.logit_bias or {})
        if self._stop_strings and not params.ignore_eos:
            changes["stop"] = (*params.stop_strings, *self._stop_strings)
        if self._stop_ids and not params.ignore_eos:
            own = () if params.stop_token_ids is None else params.stop_token_ids
            changes["stop_token_ids"] = [*own, *sorted(self._stop_ids)]
        return replace(params, **changes) if changes else params
