"""Reads the fields of a row that say how its reply is generated, such as its schema, its sampling and its stops.

They are only gathered here, under the names of OpenAI's API. The server's own code checks them (serve/openai/rows.py).
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .call_forms import function_of
from .chat import REASONING_EFFORTS, standard_tool
from .rows import Fields, column_key, from_json_text, lowercase_keys, none_if_nan, without_padding

ALL_FIELDS = "all"  # in a list of fields to ignore
MAX_CHOICES = 128  # This limits the number of a request's prompts times its n.
COMPLETION_TOKENS = 16  # This is OpenAI's default limit for a text completion.
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "seed")
PENALTY_FIELDS = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# These are the fields of a request to our server that change its reply, besides those that only make up the prompt.
REPLY_FIELDS = (
    *SAMPLING_FIELDS, *PENALTY_FIELDS, "logit_bias", "response_format", "structured_outputs", "tool_choice",
    "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos",
)  # fmt: skip
_RENDERING_FIELDS = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
_RENAMED = {
    "stop_sequences": "stop",
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "max_tokens"),
}
# Other servers take these. They are gathered so that they are refused, and not mistaken for a dataset's own columns.
_FOREIGN_FIELDS = (
    "guided_json", "guided_regex", "guided_choice", "guided_grammar", "guided_whitespace_pattern", "structural_tag",
    "best_of", "use_beam_search", "num_beams", "length_penalty", "bad_words", "allowed_token_ids", "logits_processors",
    "truncate_prompt_tokens", "no_repeat_ngram_size", "typical_p", "top_a", "mirostat", "repeat_penalty", "n_predict",
    "web_search_options",
)  # fmt: skip
# Datasets have columns of these names too, so in a plain row they count only beside one of the fields above.
_AMBIGUOUS_FIELDS = ("n", "parallel_tool_calls", "suffix", "modalities", "verbosity", "grammar", "json_schema")
_BULKY_FIELDS = ("audio", "documents")  # These are ambiguous too, and are never read from a columnar file.
_PLAIN_FIELDS = (*REPLY_FIELDS, *_RENDERING_FIELDS, *_RENAMED, *_FOREIGN_FIELDS)
_BY_LETTERS = {name.replace("_", ""): name for name in _PLAIN_FIELDS}  # for "Max Tokens" and "maxTokens"
REQUEST_COLUMNS = frozenset({*_PLAIN_FIELDS, *_BY_LETTERS, *_AMBIGUOUS_FIELDS, "extra_body", "function_call", "url"})
# In a logged body, these are read as the prompt, or cannot change the reply's tokens. Gateways add the last ones.
_NOT_SETTINGS = frozenset({
    "model", "messages", "prompt", "system", "tools", "functions", "function_call", "chat_template_kwargs",
    "reasoning_effort", "extra_body", "stream", "stream_options", "echo", "logprobs", "top_logprobs", "prompt_logprobs",
    "return_token_ids", "return_token_sources", "return_tokens_as_token_ids", "include_reasoning",
    "include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens", "user", "safety_identifier",
    "cache_salt", "cache_prompt", "metadata", "store", "service_tier", "priority", "prediction", "request_id",
    "prompt_cache_key", "prompt_cache_retention",
    "api_key", "api_base", "api_version", "base_url", "headers", "extra_headers", "extra_query", "timeout", "tags",
    "max_retries", "num_retries", "cache", "caching", "custom_llm_provider", "proxy_server_request", "secret_fields",
})  # fmt: skip


class LoggedBody(NamedTuple):
    """The body of a request in a log or a batch file."""

    fields: Fields
    is_completion: bool = False  # whether it went to /v1/completions
    has_only_api_fields: bool = True  # If not, it may be an application's own object, and is read as a plain row is.


@dataclass(frozen=True)
class RowRequest:
    """What a row's request says besides its prompt."""

    fields: Mapping[str, Any]
    is_chat: bool = True  # A text completion has no chat template, tools or reasoning.
    continued: str | None = None  # the final message, if the reply continues it
    choice: int = 0  # which of the request's n replies this row stands for

    @property
    def has_schema(self) -> bool:
        return "structured_outputs" in self.fields or self.fields.get("response_format") not in (None, {"type": "text"})

    def with_fields(self, changes: Mapping[str, Any]) -> RowRequest:
        return replace(self, fields={**self.fields, **changes})

    def without(self, ignored: Collection[str]) -> RowRequest | None:
        names = {_RENAMED.get(name, name) for name in ignored}
        kept = {name: value for name, value in self.fields.items() if name not in names}
        return None if ALL_FIELDS in names else replace(self, fields=kept)

    def to_json(self) -> str:
        """Return the form in which records and stored text keep it. The keys within a schema keep their order."""
        stated = {name: value for name, value in vars(self).items() if value != getattr(RowRequest, name, None)}
        return json.dumps(stated | {"fields": dict(sorted(self.fields.items()))}, separators=(",", ":"), default=str)

    @staticmethod
    def from_json(text: str) -> RowRequest:
        """Parse what `to_json` returned, or raise `ValueError`."""
        with contextlib.suppress(TypeError):
            request = RowRequest(**json.loads(text))
            if isinstance(request.fields, dict) and isinstance(request.continued, str | None):
                return request
        raise ValueError("it is not a stored request")


def request_fields(row: Fields, body: LoggedBody | None, tools: list[Any] | None, ignored: Collection[str]) -> Fields:
    """Return the row's fields that affect its reply. `row` holds a logged body's prompt, tools and tool_choice too."""
    is_api_body = body is not None and body.has_only_api_fields
    source = ({} if is_api_body else row) | (body.fields if body else {})
    extra = from_json_text(source.get("extra_body"))
    given = _filled(lowercase_keys(extra) if isinstance(extra, Mapping) else {})
    given |= _filled(source) if is_api_body else _settings_among_columns(_filled(source))
    if body and body.is_completion:
        given.setdefault("max_tokens", COMPLETION_TOKENS)
    given |= {ours: given[theirs] for theirs, ours in _RENAMED.items() if theirs in given}
    left_out = {*_NOT_SETTINGS, *_RENAMED, "tool_choice", *(_RENAMED.get(name, name) for name in ignored)}
    fields = {
        name: value
        for name, value in given.items()
        if name not in left_out and not name.startswith("litellm_") and (name, value) != ("n", 1)
    }
    if (effort := row.get("reasoning_effort")) and column_key(effort) not in REASONING_EFFORTS:
        fields["reasoning_effort"] = effort
    choice, offered = tool_choice_of(row), [_offered(tool) for tool in tools or ()]
    if fields or choice not in ("auto", "none") or any(function_of(tool).get("strict") for tool in offered):
        fields |= ({"tools": offered} if offered else {}) | ({} if choice == "auto" else {"tool_choice": choice})
    return fields


def _filled(stored: Fields) -> Fields:
    named = {_BY_LETTERS.get(name.replace(" ", "").replace("-", ""), name): value for name, value in stored.items()}
    parsed = {name: _parsed(name, value) if name in REQUEST_COLUMNS else value for name, value in named.items()}
    return {name: value for name, value in parsed.items() if value not in (None, "", [], {})}


def _parsed(name: str, value: Any) -> Any:
    """Undo what storage does to a value: a CSV cell holds it as text, and Arrow and pandas turn 5 into 5.0."""
    if _RENAMED.get(name, name) == "stop":
        listed = from_json_text(value)
        is_strings = isinstance(listed, list) and all(isinstance(item, str) for item in listed)
        return listed if is_strings else none_if_nan(value)
    if isinstance(value, str):
        words = {"true": True, "false": False, "null": None, "nan": None, "inf": math.inf}
        with contextlib.suppress(ValueError, RecursionError):
            value = words[column_key(value)] if column_key(value) in words else json.loads(value, strict=False)
    is_unlimited = name.startswith("max_") and value == math.inf  # Langfuse logs a missing limit like this.
    return None if is_unlimited else without_padding(none_if_nan(value))


def _settings_among_columns(row: Fields) -> Fields:
    """Pick a plain row's settings. A `seed` that is a text, or a `stop` that is a number, is a dataset's own."""
    settings = {name: row[name] for name in _PLAIN_FIELDS if name in row}
    kinds: dict[str, Any] = {"seed": int | float, "stop": str | list}
    asks_for_choices = "messages" in row and type(row.get("n")) is int
    if not (asks_for_choices or any(isinstance(value, kinds.get(name, object)) for name, value in settings.items())):
        return {}
    return settings | {name: row[name] for name in (*_AMBIGUOUS_FIELDS, *_BULKY_FIELDS) if name in row}


def tool_choice_of(row: Fields) -> Any:
    """Return the row's `tool_choice` as OpenAI's chat API has it. A value of no known form is left as it is."""
    legacy = row.get("function_call") if row.get("functions") else None
    choice = without_padding(from_json_text(row.get("tool_choice") or legacy or "auto"))
    if isinstance(choice, Mapping):
        if "arguments" in choice:  # This is a dataset's answer, in a column of the same name.
            return "auto"
        if "name" in choice:  # This is the form of Anthropic's API, of the Responses API and of `function_call`.
            return {"type": "function", "function": {"name": choice["name"]}}
        choice = choice["type"] if choice.get("type") in ("auto", "none", "any", "required") else choice
    return {"any": "required"}.get(column_key(choice), column_key(choice)) if isinstance(choice, str) else choice


def _offered(tool: Any) -> Any:
    """Return a tool in OpenAI's form, with what a grammar needs: its name, its parameters and whether it is strict."""
    function = function_of(standard_tool(tool))
    if "name" not in function:
        return tool
    given = {key: value for key, value in function_of(tool).items() if value}
    has_parameters = callable(tool) or given.keys() & {"parameters", "input_schema", "inputSchema"}
    needed = {"name": function["name"]} | ({"parameters": function["parameters"]} if has_parameters else {})
    return {"type": "function", "function": needed | ({"strict": given["strict"]} if "strict" in given else {})}
