"""The body of each route's request, with the limits on its fields."""

from __future__ import annotations

import re
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, ValidationError, field_validator

from ...base.data.chat import effort_options
from ...base.data.row_requests import COMPLETION_TOKENS, MAX_CHOICES
from ...base.data.rows import without_nulls
from ..chat.plan import Toolset
from ..params import MAX_LOGPROBS, SamplingParams
from .chat_fields import AllowedToolsChoice, ChatMessage, NamedToolChoice, ResponseFormat, ToolDefinition
from .errors import ApiError
from .validation import Items, StrictModel

MAX_MESSAGES = 10_000
MAX_STOPS, MAX_STOP_CHARS = 16, 256
MAX_IDS = 1024  # This limits logit_bias and stop_token_ids.
MAX_TEXT_TOKENS = 2**18  # This limits /tokenize and /detokenize, unless the model's context is longer.
MAX_TOOLS = 512
MAX_SALT_CHARS = 1024
# These keys of structured_outputs adjust a constraint, and are none themselves. They change nothing when false.
_GRAMMAR_SWITCHES = ("disable_any_whitespace", "disable_additional_properties", "disable_fallback")


class Body(StrictModel):
    ignored_keys = frozenset({
        "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
        "parallel_tool_calls", "prediction", "request_id",
    })  # fmt: skip
    harmless_values: ClassVar[dict[str, list[Any]]] = {
        "tools": [[]], "functions": [[]], "tool_choice": ["none", "auto"], "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}], "modalities": [["text"]], "verbosity": ["medium"], "echo": [False],
        "suffix": [""], "best_of": [1], "use_beam_search": [False], "early_stopping": [False], "length_penalty": [1],
        "skip_special_tokens": [True], "spaces_between_special_tokens": [True], "include_stop_str_in_output": [False],
        "include_reasoning": [True], "return_token_ids": [False], "return_tokens_as_token_ids": [False],
        "return_token_strs": [False], "priority": [0], "bad_words": [[]], "logits_processors": [[]], "documents": [[]],
        "mm_processor_kwargs": [{}], "kv_transfer_params": [{}], "vllm_xargs": [{}], "extra_body": [{}],
    }  # fmt: skip

    model: str | None = None


class StreamOptions(StrictModel):
    harmless_values: ClassVar[dict[str, list[Any]]] = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    """The fields that chat and text completions share. SamplingParams checks the ranges of the sampling fields."""

    default_max_tokens: ClassVar[int | None] = None

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_sources: bool = False
    return_token_ids: bool = False
    echo: bool = False
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = Field(None, max_length=16)
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_SALT_CHARS)
    # Each of these two may name the end user. They are only compared, so any JSON value will do.
    user: Any = None
    safety_identifier: Any = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = 0
    stop: Items[Annotated[str, Field(max_length=MAX_STOP_CHARS)]] = Field([], max_length=MAX_STOPS)
    stop_token_ids: Items[int] = Field([], max_length=MAX_IDS)
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] = Field({})

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        if isinstance(stop, str):
            return [stop] if stop else []
        if not isinstance(stop, list):
            raise ValueError("must be a string or a list of strings")
        return stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_biased_ids(cls, biases: Any) -> Any:
        if not isinstance(biases, dict):
            raise ValueError("must be an object that maps token ids to numbers")
        biases = {key: bias for key, bias in biases.items() if bias is not None}
        if len(biases) > MAX_IDS:
            raise ValueError(f"has {len(biases)} entries, but the limit is {MAX_IDS}")
        for key, bias in biases.items():
            if not (len(key) < 10 and key.isascii() and key.isdigit()):
                raise ValueError(f"must have token ids as its keys, but one key is {key[:40]!r}")
            if not isinstance(bias, int | float):
                raise ValueError(f"must have a number for token {key}")
        return biases

    def alternatives(self) -> int | None:
        """Return how many top logprobs to list per generated token, or None if the reply needs no logprobs."""
        raise NotImplementedError

    def prompt_alternatives(self) -> int | None:
        """Return how many top logprobs to list per prompt token, or None if the prompt needs no logprobs."""
        return self.prompt_logprobs

    def answer_constraint(self) -> dict[str, Any] | None:
        """Return the constraint from response_format or structured_outputs, in the form of structured_outputs."""
        by_format = self.response_format.as_structured_outputs() if self.response_format else None
        given = {
            key: value
            for key, value in (self.structured_outputs or {}).items()
            if value is not None and not (key in _GRAMMAR_SWITCHES and value is False)
        }
        if by_format is None:
            return None if self.structured_outputs is None else given
        if given.keys() - _GRAMMAR_SWITCHES:
            message = "response_format cannot be combined with structured_outputs. Leave one of them out."
            raise ApiError(400, message, "response_format")
        return by_format | given

    def sampling_params(self, cache_salt: str | None) -> SamplingParams:
        if self.stream and self.prompt_logprobs is not None:
            message = "prompt_logprobs cannot be streamed. Leave it out, or set stream to false."
            raise ApiError(400, message, "prompt_logprobs")
        values = {item.name: getattr(self, item.name) for item in fields(SamplingParams) if hasattr(self, item.name)}
        values |= {
            "structured_outputs": self.answer_constraint(),
            "prompt_logprobs": self.prompt_alternatives(),
            "logprobs": self.alternatives(),
            "max_tokens": self._max_tokens(),
            "cache_salt": cache_salt,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "stop": self.stop or None,
        }
        return SamplingParams(**values)

    def asked_tokens(self) -> int | None:
        """Return the limit that the client set on the reply, as max_completion_tokens or as max_tokens."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _max_tokens(self) -> int | None:
        if self.asked_tokens() is None and self.default_max_tokens is not None:
            return max(self.default_max_tokens, self.min_tokens)
        return self.asked_tokens()


class MessagesBody(Body):
    """A conversation and its tools, as /v1/chat/completions and /tokenize take them."""

    messages: Items[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    tools: Items[ToolDefinition] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True

    _drop_nulls = field_validator("chat_template_kwargs", mode="before")(without_nulls)

    def template_options(self) -> dict[str, Any]:
        options = {"continue_final_message": self.continue_final_message, **effort_options(self.reasoning_effort)}
        return options | self.chat_template_kwargs

    def toolset(self) -> Toolset:
        choice, functions = self.tool_choice, {tool.function.name: tool.function for tool in self.tools}
        if len(functions) < len(self.tools):
            raise ApiError(400, "tools has two functions of the same name. Rename one.", "tools")
        if isinstance(choice, AllowedToolsChoice):
            mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
        elif isinstance(choice, NamedToolChoice):
            mode, names = "required", [choice.function.name]
        elif choice == "none":
            return Toolset()
        else:
            mode, names = choice, list(functions)
        if mode == "required" and not (functions and names):
            raise ApiError(400, "tool_choice requires a tool call, but the request has no tools for it.", "tool_choice")
        for name in sorted(set(names) - functions.keys()):
            raise ApiError(400, f"tool_choice names a function that is not in tools: {name!r:.140}", "tool_choice")
        functions = {name: functions[name] for name in names}
        return Toolset(
            shown=[tool.for_template() for tool in self.tools],
            schemas={name: function.arguments_schema for name, function in functions.items()},
            strict=frozenset(name for name, function in functions.items() if function.strict),
            required=mode == "required",
            parallel=self.parallel_tool_calls and not isinstance(choice, NamedToolChoice),
        )


class ChatBody(GenerationBody, MessagesBody):
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class CompletionBody(GenerationBody):
    default_max_tokens = COMPLETION_TOKENS

    prompt: str | Items[int] | Items[str] | Items[Items[int]] = Field(union_mode="left_to_right")
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True

    def alternatives(self) -> int | None:
        return self.logprobs

    def prompt_alternatives(self) -> int | None:
        """Also score an echoed prompt if it needs logprobs or max_tokens is 0, which the engine otherwise refuses."""
        counts = [self.prompt_logprobs]
        if self.echo:
            counts += [self.logprobs, 0 if self.max_tokens == 0 else None]
        return max((count for count in counts if count is not None), default=None)

    def prompts(self) -> list[Any]:
        """Return a list of the prompts. Each is a string or a list of token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Items[int]


B = TypeVar("B", bound=Body)


def validate(kind: type[B], values: dict[str, Any]) -> B:
    """Return `values` as a body of this kind, or raise an ApiError that describes the first mistake in them."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
    path = [str(part) for part in problem["loc"]]
    if path[:1] == ["tool_choice"]:  # Pydantic's first error would mention only the three words.
        path = ["tool_choice"]
        cause = (
            'must be none, auto, required, {"type": "function", "function": {"name": ...}} or '
            '{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}'
        )
    elif problem["type"] == "unsupported":
        key = problem["ctx"]["key"]
        if not re.fullmatch(r"[\w-]{1,40}", key, re.ASCII):  # It may be a user's text, so keep it out of the log.
            owner = ".".join(path) or "the body"
            raise ApiError(400, f"{owner} has a key that is not supported: {key!r}. Leave it out.", [*path, key][0])
        path.append(key)
        cause = "is not supported by this server. Leave it out"
    elif problem["type"] == "missing":
        cause = "is missing"
    elif problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
    elif kind is CompletionBody and path[0] == "prompt":  # Pydantic's first error would mention only a string.
        path, cause = ["prompt"], "must be a string, a list of token ids, or a list of either"
    elif "arguments" in path:
        path, cause = path[: path.index("arguments") + 1], "must be a JSON object, or a string that holds one"
    else:
        cause = f"is invalid: {problem['msg']}"
    raise ApiError(400, f"{'.'.join(path)} {cause}.", path[0])
