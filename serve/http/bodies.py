"""Request bodies: bounded, then checked field by field. A field is honoured or refused, never ignored."""

from __future__ import annotations

import json
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..params import MAX_LOGPROBS, SamplingParams

MAX_BODY_BYTES = 8 * 2**20
MAX_NESTING = 32
MAX_CHOICES = 128  # prompts times n
MAX_STOPS, MAX_STOP_CHARS = 16, 256
MAX_IDS = 1024  # in logit_bias and in stop_token_ids

# Fields that are not implemented, with the values at which they would change nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]], "functions": [[]], "tool_choice": ["none", "auto"], "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}], "modalities": [["text"]], "echo": [False], "suffix": [""], "best_of": [1],
    "use_beam_search": [False], "length_penalty": [1], "skip_special_tokens": [True], "bad_words": [[]],
    "spaces_between_special_tokens": [True], "include_stop_str_in_output": [False], "priority": [0],
}  # fmt: skip
_NO_EFFECT = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
    "request_id",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Body(Strict):
    model: str | None = None


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


Stop = Annotated[str, Field(max_length=MAX_STOP_CHARS)]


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
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] | Stop | None = None
    stop_token_ids: list[int] = Field([], max_length=MAX_IDS)
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = Field({}, max_length=MAX_IDS)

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
    type: Literal["text"]
    text: str


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] | str = ""
    name: str | None = None
    reasoning_content: str | None = None
    # Clients echo these back from earlier replies.
    tool_calls: list[Any] = Field([], max_length=0)
    annotations: list[Any] = []

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        extra = self.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
        return {"role": "system" if self.role == "developer" else self.role, "content": text, **extra}


class MessagesBody(Body):
    messages: list[ChatMessage] = Field(min_length=1, max_length=10_000)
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

    prompt: str | list[int] | list[str] | list[list[int]] = Field(union_mode="left_to_right")
    logprobs: int | None = None
    add_special_tokens: bool = True

    def alternatives(self) -> int | None:
        return self.logprobs


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[int]


async def read_bytes(request: Request) -> bytes:
    too_large = ApiError(413, f"the request body is larger than the limit of {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def parse_json(body: bytes) -> dict[str, Any]:
    """A JSON object without its nulls, which OpenAI's API treats as absent fields."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    too_deep = ApiError(400, f"the request body is nested deeper than the limit of {MAX_NESTING}.")
    try:
        value = json.loads(
            body.decode("utf-8-sig"),
            parse_constant=refuse,
            object_hook=lambda item: {k: v for k, v in item.items() if v is not None},
        )
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # finds lone surrogates and overflowed numbers
    except RecursionError:
        raise too_deep from None
    except UnicodeError:
        raise ApiError(400, "the request body is not valid Unicode.") from None
    except ValueError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the request body must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        level = [
            x for item in level for x in (item.values() if isinstance(item, dict) else item) if type(x) in (dict, list)
        ]
    if level:
        raise too_deep
    return value


B = TypeVar("B", bound=Body)


def validate(kind: type[B], values: dict[str, Any]) -> B:
    for name in values.keys() & _NEUTRAL.keys():
        if values[name] not in _NEUTRAL[name]:
            raise ApiError(400, f"{name} is not supported by this server. Leave it out.", name)
    try:
        return kind(
            **{name: value for name, value in values.items() if name not in _NEUTRAL and name not in _NO_EFFECT}
        )
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
        path = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))[:100]
        cause = (
            "is not supported by this server. Leave it out"
            if problem["type"] == "extra_forbidden"
            else f"is invalid: {problem['msg']}"
        )
        if path.startswith("prompt") and problem["type"] != "extra_forbidden":
            path, cause = "prompt", "must be a string or a list of token ids; completions also take a list of either"
        raise ApiError(400, f"{path} {cause}.", str(problem["loc"][0])[:100]) from None
