"""The pydantic models for the objects inside a chat request: messages, tools and the response format."""

from __future__ import annotations

import re
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from ...base.data.call_forms import TOOL_NAME
from .validation import Items, StrictModel

Json = dict[str, Any]


class TextPart(StrictModel):
    ignored_keys = frozenset({"cache_control", "annotations"})

    type: Literal["text"]
    text: str


class FunctionName(StrictModel):
    name: str


class CalledFunction(FunctionName):
    ignored_keys = frozenset({"parsed_arguments"})  # The openai client adds this.

    arguments: str | Json = Field("{}", union_mode="left_to_right")


class MessageToolCall(StrictModel):
    ignored_keys = frozenset({"index", "cache_control", "provider_specific_fields"})

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(StrictModel):
    # Clients and proxies add these keys, or echo them back from earlier replies.
    ignored_keys = frozenset({"type", "id", "index", "status", "annotations", "parsed", "cache_control", "metadata",
                       "provider_specific_fields"})  # fmt: skip
    harmless_values: ClassVar[dict[str, list[Any]]] = {
        "refusal": [""], "images": [[]], "thinking_blocks": [[]], "reasoning_details": [[]], "prefix": [False],
    }  # fmt: skip

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] = Field([])
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for reasoning_content
    tool_calls: Items[MessageToolCall] = Field([])
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _content_as_parts(cls, content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ValueError("must be a string or a list of text parts")
        for part in content:
            if isinstance(part, dict) and part.get("type") not in ("text", None):
                raise ValueError(f"can hold only text, and no images, audio or files: one part is {part['type']!r:.40}")
        return content

    @model_validator(mode="after")
    def _only_the_assistant_calls(self) -> ChatMessage:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("has tool_calls, so its role must be assistant")
        return self

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content)

    def for_template(self) -> Json:
        reasoning = self.reasoning if self.reasoning_content is None else self.reasoning_content
        return self.model_dump() | {"content": self.text, "reasoning_content": reasoning, "reasoning": None}


class FunctionDefinition(StrictModel):
    ignored_keys = frozenset({"type", "cache_control"})  # Some clients repeat the tool's type here.

    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    # transformers and Gemini's clients describe the tool's result under these names. The template may show it.
    return_: Json | None = Field(None, alias="return")
    response: Json | None = None

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(TOOL_NAME, name):
            raise ValueError(
                f"must be 1 to 128 letters, digits, underscores, dashes, dots, colons or slashes: {name!r:.60}"
            )
        return name

    @field_validator("parameters")
    @classmethod
    def _check_parameters(cls, schema: Json) -> Json:
        if schema.get("type", "object") != "object":
            raise ValueError("must be the schema of an object")
        return schema

    @property
    def arguments_schema(self) -> Json:
        if not self.parameters:
            return {"type": "object", "additionalProperties": False}
        return self.parameters | {"type": "object"}


class ToolDefinition(StrictModel):
    ignored_keys = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: FunctionDefinition

    def for_template(self) -> Json:
        return self.model_dump(by_alias=True, exclude_none=True)


class NamedToolChoice(StrictModel):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolDefinition]  # Only their names count, although a client may repeat whole definitions.


class AllowedToolsChoice(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class JsonSchemaFormat(StrictModel):
    ignored_keys = frozenset({"name", "description", "strict"})  # The schema is always enforced.

    schema_: Json = Field(alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> ResponseFormat:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("must have a json_schema if, and only if, its type is json_schema")
        return self

    def as_structured_outputs(self) -> Json | None:
        if self.json_schema is not None:
            return {"json": self.json_schema.schema_}
        return {"json_object": True} if self.type == "json_object" else None
