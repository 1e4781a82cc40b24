"""Request bodies: bounded, then checked field by field. A field is honoured or refused, never ignored.

Pydantic reports every mistake in a body, at about 1 KB each. So that a refusal stays cheap, every list here stops at
its first bad item, a mapping is measured before its items are read, and an object stops at its first unknown key.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError
from starlette.requests import ClientDisconnect

from ..params import MAX_LOGPROBS, SamplingParams
from .errors import ApiError

MAX_BODY_BYTES = 8 * 2**20
MAX_CHOICES = 128  # prompts times n
MAX_MESSAGES = 10_000
MAX_STOPS, MAX_STOP_CHARS = 16, 256
MAX_IDS = 1024  # in logit_bias and in stop_token_ids
MAX_TEXT_TOKENS = 2**18  # for /tokenize and /detokenize, unless the context is longer

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    # Keys that cannot change the output, and are dropped.
    inert: ClassVar[frozenset[str]] = frozenset()
    # Keys that are not implemented, with the values at which they would change nothing.
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("must be an object")
        known, declared = {}, cls.model_fields
        for key, value in values.items():
            if key in declared:
                known[key] = value
            elif key not in cls.inert and value not in cls.neutral.get(key, ()):
                raise PydanticCustomError("unsupported", "is not supported", {"key": key[:100]})
        return known


class Body(Strict):
    inert = frozenset({
        "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
        "parallel_tool_calls", "prediction", "request_id",
    })  # fmt: skip
    neutral: ClassVar[dict[str, list[Any]]] = {
        "tools": [[]], "functions": [[]], "tool_choice": ["none", "auto"], "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}], "modalities": [["text"]], "verbosity": ["medium"], "echo": [False],
        "suffix": [""], "best_of": [1], "use_beam_search": [False], "early_stopping": [False], "length_penalty": [1],
        "skip_special_tokens": [True], "spaces_between_special_tokens": [True], "include_stop_str_in_output": [False],
        "include_reasoning": [True], "return_token_ids": [False], "return_tokens_as_token_ids": [False],
        "return_token_strs": [False], "priority": [0], "bad_words": [[]], "logits_processors": [[]], "documents": [[]],
        "mm_processor_kwargs": [{}], "kv_transfer_params": [{}], "vllm_xargs": [{}], "extra_body": [{}],
    }  # fmt: skip

    model: str | None = None


class StreamOptions(Strict):
    neutral: ClassVar[dict[str, list[Any]]] = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    """SamplingParams checks the ranges."""

    default_max_tokens: ClassVar[int | None] = None

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_sources: bool = False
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
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, float] = {}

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
            raise ValueError("must be an object from token ids to numbers")
        if len(biases) > MAX_IDS:
            raise ValueError(f"has {len(biases)} entries, and the limit is {MAX_IDS}")
        for key, bias in biases.items():
            if not (len(key) < 10 and key.isascii() and key.isdigit()):
                raise ValueError(f"has the key {key[:40]!r}, but its keys are token ids")
            if not isinstance(bias, int | float):
                raise ValueError(f"must have a number for token {key}")
        return biases

    def alternatives(self) -> int | None:
        raise NotImplementedError

    def sampling_params(self) -> SamplingParams:
        values = {item.name: getattr(self, item.name) for item in fields(SamplingParams)}
        values["max_tokens"] = self._max_tokens()
        values["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        values["logprobs"], values["stop"] = self.alternatives(), self.stop or None
        return SamplingParams(**values)

    def asked_tokens(self) -> int | None:
        """The client's own limit on the reply, under either of its names."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def _max_tokens(self) -> int | None:
        if self.asked_tokens() is None and self.default_max_tokens is not None:
            return max(self.default_max_tokens, self.min_tokens)
        return self.asked_tokens()


class TextPart(Strict):
    inert = frozenset({"cache_control", "annotations"})

    type: Literal["text"]
    text: str


class ChatMessage(Strict):
    # Clients and proxies add these, or echo them back from earlier replies.
    inert = frozenset({"type", "id", "index", "status", "annotations", "parsed", "cache_control", "metadata",
                       "provider_specific_fields"})  # fmt: skip
    neutral: ClassVar[dict[str, list[Any]]] = {
        "tool_calls": [[]], "refusal": [""], "images": [[]], "thinking_blocks": [[]], "reasoning_details": [[]],
        "prefix": [False],
    }  # fmt: skip

    role: Literal["system", "developer", "user", "assistant"]
    content: Items[TextPart] = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for reasoning_content

    @field_validator("content", mode="before")
    @classmethod
    def _content_as_parts(cls, content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ValueError("must be a string or a list of text parts")
        return content

    def for_template(self) -> dict[str, str]:
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
            "name": self.name,
            "reasoning_content": self.reasoning if self.reasoning_content is None else self.reasoning_content,
        }
        return {key: value for key, value in message.items() if value is not None}


class MessagesBody(Body):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class ChatBody(GenerationBody, MessagesBody):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class CompletionBody(GenerationBody):
    default_max_tokens = 16  # OpenAI's

    prompt: str | Items[int] | Items[str] | Items[Items[int]] = Field(union_mode="left_to_right")
    logprobs: int | None = None
    add_special_tokens: bool = True

    def alternatives(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Items[int]


async def read_bytes(request: HttpRequest) -> bytes:
    too_large = f"the request body is larger than the limit of {MAX_BODY_BYTES} bytes."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, too_large)
    except ClientDisconnect:
        raise ApiError(400, "the connection closed before the request body ended.") from None
    return bytes(body)


B = TypeVar("B", bound=Body)


def validate(kind: type[B], values: dict[str, Any]) -> B:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
    path = [str(part) for part in problem["loc"]]
    if problem["type"] == "unsupported":
        path.append(problem["ctx"]["key"])
        cause = "is not supported by this server. Leave it out"
    elif problem["type"] == "missing":
        cause = "is missing"
    elif problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
    elif kind is CompletionBody and path[0] == "prompt":  # the first problem is only that it is not a string
        path, cause = ["prompt"], "must be a string, a list of token ids, or a list of either"
    else:
        cause = f"is invalid: {problem['msg']}"
    raise ApiError(400, f"{'.'.join(path)} {cause}.", path[0])
