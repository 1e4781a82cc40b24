"""Converts stored turns to OpenAI's chat messages.

Besides those, it reads ShareGPT's and ms-swift's roles, Anthropic's content blocks, LangChain's messages, and the items
of OpenAI's Responses API. A content part is read by its type, and one of an unknown type makes its row unusable.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .call_forms import function_of
from .chat import reasoning_of, with_openai_keys
from .rows import (
    ArrowStruct,
    Fields,
    Unusable,
    column_key,
    from_json_text,
    lowercase_keys,
    none_if_nan,
    without_padding,
)

Message = dict[str, Any]
_CALL_ROLES = ("function_call", "tool_call")  # The content of such a turn is a call, as JSON.
ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALL_ROLES), "assistant"),
}  # fmt: skip

_TEXT_TYPES = ("text", "input_text", "output_text", "text-plain", "refusal")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_content", "reasoning_text", "summary_text", "redacted_thinking")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_RESULT_TYPES = ("tool_result", "function_call_output")
_REASONING_KEYS = ("thinking", "reasoning", "reasoning_content", "text", "content", "summary")
_READ_SEPARATELY = {"role", "from", "content", "value", "tool_calls", "function_call"}


@dataclass
class _Content:
    """A message's content parts, sorted by their type."""

    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Mapping[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def role_of(turn: Any) -> str | None:
    """Return the standard role of a stored turn, or None if it has none that is known."""
    return ROLES.get(_stored_role(_turn_fields(turn))) if isinstance(turn, Mapping) else None


def is_content_part(item: Any) -> bool:
    kinds = (*_TEXT_TYPES, *_REASONING_TYPES, *_CALL_TYPES)
    return isinstance(item, Mapping) and item.get("role") is None and item.get("type") in kinds


def is_tool_definition(turn: Any) -> bool:
    """Return whether a turn is one of the `tool` messages in which Langfuse logs the tools that LangChain offers."""
    content = turn.get("content") if isinstance(turn, Mapping) else None
    return "name" in function_of(content) and role_of(turn) == "tool" and not turn.get("tool_call_id")


def add_turn(messages: list[Message | None], turn: Mapping[Any, Any], tools: list[Any] | None) -> None:
    """Append a stored turn's messages. Formats that store each call, or the reasoning, as a turn get one message."""
    fields = _turn_fields(turn)
    for message in _turn_messages(fields, tools):
        last = messages[-1] if messages else None
        if last is None or not last["role"] == message["role"] == "assistant":
            messages.append(message)
        elif _stored_role(fields) in _CALL_ROLES and "tool_calls" in message:
            last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]
        elif not last["content"] and last.keys() <= {"role", "content", "reasoning_content"}:
            messages[-1] = last | message
        else:
            messages.append(message)


def text_of(content: Any) -> str:
    """Return the text of a string, a number or a list of text parts."""
    if isinstance(content, list):
        parts = _sorted_parts(content)
        if not (parts.reasoning or parts.calls or parts.results):
            return "\n".join(parts.texts)
    if isinstance(content, list | Mapping):
        raise Unusable("with content that is not text")
    text = "" if content is None else str(content)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unusable("with invalid Unicode") from None
    return text


def _filled_fields(stored: Mapping[Any, Any]) -> Fields:
    return {name: value for name, value in lowercase_keys(stored).items() if none_if_nan(value) is not None}


def _turn_fields(turn: Mapping[Any, Any]) -> Fields:
    """Return a turn's fields, with a role, from whichever wrapping its format has."""
    fields = _filled_fields(turn)
    if "role" not in fields and "from" not in fields:
        fields = _with_role_from_type(fields)
    if isinstance(extras := fields.get("additional_kwargs"), Mapping):  # LangChain keeps a provider's own fields there.
        for name in ("reasoning_content", "tool_calls", "function_call", "refusal"):
            if extras.get(name) and not fields.get(name):
                fields[name] = extras[name]
    return fields


def _with_role_from_type(fields: Fields) -> Fields:
    kind = column_key(fields.get("type"))
    if kind in (*_CALL_TYPES, *_RESULT_TYPES, "reasoning"):  # This is an item of the Responses API.
        role = "tool" if kind in _RESULT_TYPES else "assistant" if kind == "reasoning" else "tool_call"
        return {"role": role, "content": [fields]}
    # The rest are LangChain's. `dumpd` names the message's class, and `messages_to_dict` puts its fields under "data".
    if kind == "constructor" and isinstance(path := fields.get("id"), list) and path:
        kind = column_key(path[-1])
    inner = fields.get("kwargs", fields.get("data"))
    role = kind.removesuffix("chunk").removesuffix("message")
    return {"role": role} | (_filled_fields(inner) if isinstance(inner, Mapping) else fields)


def _stored_role(turn: Fields) -> str:
    return column_key(turn.get("role", turn.get("from")))


def _turn_messages(turn: Fields, tools: list[Any] | None) -> Iterator[Message]:
    """Yield the tools' results that a turn holds, and then its own message, unless it holds nothing else."""
    role, stored = _stored_role(turn), turn.get("content", turn.get("value"))
    if role not in ROLES:
        raise Unusable(f"with the unknown role {role[:30]!r}")
    if role in _CALL_ROLES and (functions := _named_functions(stored)):
        content = _Content(calls=[{"type": "function", "function": function} for function in functions])
    else:
        content = _sorted_parts(stored) if isinstance(stored, list) else _Content([text_of(stored)])
    yield from content.results
    if content.results and not content.texts:
        return

    message: Message = {"role": ROLES[role], "content": "\n".join(content.texts) or text_of(turn.get("refusal"))}
    for name in sorted(turn.keys() - _READ_SEPARATELY):  # The chat template may read any other field.
        if turn[name] not in ("", []):
            message[name] = without_padding(turn[name])
    if (reasoning := "\n".join(content.reasoning)) and not reasoning_of(message):
        message["reasoning_content"] = reasoning
    # LangChain lists the calls among the parts again in `tool_calls`.
    if calls := turn.get("tool_calls") or content.calls:
        is_list = isinstance(calls, list)
        message["tool_calls"] = [_tool_call(call, tools) for call in calls] if is_list else from_json_text(calls)
    elif legacy_call := _tool_call(turn.get("function_call"), tools):
        message["tool_calls"] = [{"type": "function", "function": legacy_call}]
    yield message


def _named_functions(content: Any) -> list[Any]:
    """Parse a turn that is a call: {"name": ..., "arguments": ...}, or a list of those."""
    parsed = from_json_text(content)
    functions = parsed if isinstance(parsed, list) else [parsed]
    are_functions = all(isinstance(each, Mapping) and "name" in each for each in functions)
    return functions if are_functions and not any(map(is_content_part, functions)) else []


def _sorted_parts(parts: list[Any]) -> _Content:
    content = _Content()
    for stored in parts:
        part = {"text": stored} if isinstance(stored, str) else stored
        part = _filled_fields(part) if isinstance(part, Mapping) else {}
        kind = column_key(part.get("type", "text"))
        if kind in _REASONING_TYPES or part.get("thought") is True:  # Gemini marks a text part as a thought.
            content.reasoning += _reasoning_texts(part)
        elif kind in _TEXT_TYPES and isinstance(text := part.get("text", part.get("refusal")), str):
            content.texts.append(text_of(text))
        elif kind in _CALL_TYPES:
            function = with_openai_keys(function_of(part), "arguments")
            function = {"name": function.get("name"), "arguments": function.get("arguments", {})}
            content.calls.append({"id": part.get("call_id", part.get("id")), "type": "function", "function": function})
        elif kind in _RESULT_TYPES:
            call_id, result = part.get("tool_use_id", part.get("call_id")), part.get("content", part.get("output"))
            content.results.append({"role": "tool", "content": text_of(result), "tool_call_id": call_id})
        else:
            raise Unusable("with content that is not text", f"a part has the type {kind!r}" if "type" in part else "")
    return content


def _reasoning_texts(value: Any) -> list[str]:
    """Collect the text of a reasoning part, which some APIs nest in further parts. An encrypted one has none."""
    if isinstance(value, Mapping):
        return next(filter(None, (_reasoning_texts(value.get(key)) for key in _REASONING_KEYS)), [])
    if isinstance(value, list):
        return [text for item in value for text in _reasoning_texts(item)]
    return [text_of(value)] if value else []


def _tool_call(stored: Any, tools: list[Any] | None) -> Any:
    """Return a call with its `arguments`. Of Arrow's null arguments, only those that the tool requires are real."""
    if not isinstance(stored, Mapping):
        return from_json_text(stored)
    function = with_openai_keys(function_of(stored), "arguments")
    arguments = function.get("arguments")
    function = {key: without_padding(value) for key, value in function.items() if value is not None}
    if isinstance(arguments, ArrowStruct):
        required = _required_parameters(function.get("name"), tools or [])
        function["arguments"] = {
            name: without_padding(value) for name, value in arguments.items() if value is not None or name in required
        }
    if function_of(stored) is stored:
        return function
    return {key: without_padding(value) for key, value in stored.items() if value is not None} | {"function": function}


def _required_parameters(name: Any, tools: list[Any]) -> list[Any]:
    for function in map(function_of, tools):
        parameters = function.get("parameters")
        if function.get("name") == name and isinstance(parameters, Mapping):
            required = parameters.get("required")
            return required if isinstance(required, list) else []
    return []
