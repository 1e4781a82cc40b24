"""Rows in which the prompt lies deeper: a gateway's log of requests and responses, a batch file, or a dotted path.

Each becomes the fields of a plain row. A body may be an object or JSON text, and may be wrapped as {"body": ...}.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from .dropped import Unusable
from .text_files import column_key
from .tool_data import from_json_text

Fields = dict[str, Any]  # of a row or a stored message, by lower-case name
# In order: LiteLLM's spend logs, Helicone, Portkey, a batch's input file, and Langfuse.
_REQUEST_COLUMNS = ("proxy_server_request", "request_body", "request", "body", "input")
_RESPONSE_COLUMNS = ("response_body", "response", "output")
_STATUS_COLUMNS = ("status", "status_code", "response_status", "response_status_code", "level")
_ERROR_COLUMNS = ("error", "error_str")
_TRACE_COLUMNS = ("trace_id", "traceid")
_LITELLM_COLUMNS = {"call_type", "starttime"}
# What is of use beside a prompt's own column.
LOG_COLUMNS = (
    *_RESPONSE_COLUMNS, *_STATUS_COLUMNS, *_ERROR_COLUMNS, *_LITELLM_COLUMNS,
    "is_success", "proxy_server_request", "model_parameters",
)  # fmt: skip
_PROMPT_NAMES = ("messages", "prompt")  # in a request's body
_CONTEXT_NAMES = ("tools", "functions", "tool_choice", "system", "chat_template_kwargs", "reasoning_effort")
_REPLY_NAMES = ("content", "tool_calls", "function_call", "reasoning_content", "reasoning")
_FAILED_STATUSES = ("error", "failure", "failed", "cancelled", "canceled", "timeout")
_NOT_GENERATION = re.compile("embed|rerank|moderation|image|transcription|speech")  # in LiteLLM's call_type


def lowered(row: Mapping[Any, Any]) -> Fields:
    return {column_key(key): value for key, value in row.items()}


def is_log_header(names: Collection[str]) -> bool:
    has_request = any(name in names for name in _REQUEST_COLUMNS)
    return has_request and any(name in names for name in (*_RESPONSE_COLUMNS, "custom_id"))


def unwrap(fields: Fields, columns: list[str], column: str | None) -> tuple[Fields, list[str]]:
    """A row's fields and the names of those that may hold its prompt, as `row_fields` gives them for a plain row.

    {"request": {"messages": M, "tools": T}, "response": {"choices": [{"message": R}]}}
    becomes {"messages": M, "tools": T, "response": [R]}, ["messages"]. A plain row stays as it is.
    """
    if column is not None:
        if not _lies_deeper(fields, columns, column_key(column)):
            return fields, columns
        check_succeeded(fields)
        request, prompt_name = _at_path(fields, column_key(column))
        plain = fields | request  # a reply or a system text may lie beside the prompt, or at the top
    elif _is_log(fields, columns):
        check_succeeded(fields)
        request, prompt_name = _logged_request(fields, columns)
        plain = {name: value for name, value in fields.items() if name not in _RESPONSE_COLUMNS}
        plain |= {name: request[name] for name in (prompt_name, *_CONTEXT_NAMES) if name in request}
    else:
        return fields, columns
    response = _response(fields)
    if column is None or isinstance(response, Mapping):
        plain = {name: value for name, value in plain.items() if name == prompt_name or name not in _RESPONSE_COLUMNS}
        plain.setdefault("response", _reply(response))
    return plain, [prompt_name]


def as_object(value: Any) -> Fields:
    """Empty for anything but an object or its JSON text."""
    parsed = from_json_text(value)
    return lowered(parsed) if isinstance(parsed, Mapping) else {}


def _body(value: Any) -> Fields:
    outer = as_object(value)
    return as_object(outer.get("body")) or outer


def _response(fields: Fields) -> Any:
    stored = next((fields[name] for name in _RESPONSE_COLUMNS if fields.get(name) not in (None, "")), None)
    body = _body(stored)
    is_reply_in_json = isinstance(stored, str) and not body.keys() & {"choices", "role", "error"}
    return body if body and not is_reply_in_json else stored


def _is_log(fields: Fields, columns: list[str]) -> bool:
    """With a prompt's column, it takes more to tell: a dataset may have a status too, or replies in JSON."""
    if columns:
        return fields.keys() >= _LITELLM_COLUMNS or _has_api_response(fields)
    requests = [from_json_text(fields[name]) for name in _REQUEST_COLUMNS if name in fields]
    has_marks_of_a_log = any(name in fields for name in (*_STATUS_COLUMNS, *_TRACE_COLUMNS, "request_id"))
    return any(has_marks_of_a_log or isinstance(request, Mapping | list) for request in requests)


def _has_api_response(fields: Fields) -> bool:
    for name in _RESPONSE_COLUMNS:
        stored = fields.get(name)
        if isinstance(stored, Mapping) and _body(stored).keys() & {"choices", "error"}:
            return True
        is_worth_parsing = isinstance(stored, str) and "completion" in stored
        if is_worth_parsing and _body(stored).get("object") in ("chat.completion", "text_completion"):
            return True
    return False


def check_succeeded(fields: Fields) -> None:
    envelopes = [as_object(fields.get(name)) for name in ("response_body", "response")]
    response = _response(fields)
    for part in (fields, *envelopes, response if isinstance(response, Mapping) else {}):
        marks = [name for name in _STATUS_COLUMNS if _is_failure(part.get(name))]
        marks += [name for name in _ERROR_COLUMNS if part.get(name) and column_key(part[name]) not in ("null", "{}")]
        marks += ["is_success"] * (column_key(part.get("is_success")) in ("false", "0"))
        if marks:
            raise Unusable("whose request failed", f"{marks[0]} is {part[marks[0]]!r}")


def _is_failure(status: Any) -> bool:
    """A word or an HTTP status. Helicone has negative ones too, for requests that never ended."""
    try:
        return float(str(status)) >= 400 or float(str(status)) < 0
    except ValueError:
        return column_key(status) in _FAILED_STATUSES


def _logged_request(fields: Fields, columns: list[str]) -> tuple[Fields, str]:
    """The request's body, and the name of the prompt in it."""
    is_trace = any(name in fields for name in _TRACE_COLUMNS)
    is_span = is_trace and column_key(fields.get("type") or "generation") != "generation"  # it would repeat its calls
    if not is_span and not _NOT_GENERATION.search(str(fields.get("call_type"))):
        for name in _REQUEST_COLUMNS:
            if found := _as_request(fields.get(name)):
                return found
        for name in columns:
            if from_json_text(fields[name]) not in (None, "", [], {}):
                return as_object(fields.get("model_parameters")) | {name: fields[name]}, name
        if is_trace and isinstance(from_json_text(fields.get("input")), str):
            return {"prompt": fields["input"]}, "prompt"
    raise Unusable("with no chat or completion request", "if the prompt is there, give its path in data.column")


def _as_request(value: Any) -> tuple[Fields, str] | None:
    parsed = from_json_text(value)
    if isinstance(parsed, list):
        is_messages = bool(parsed) and all(isinstance(item, Mapping) for item in parsed)
        return ({"messages": parsed}, "messages") if is_messages else None
    body = _body(parsed)
    name = next((name for name in _PROMPT_NAMES if body.get(name)), None)
    if name is None:
        return None
    if name == "prompt" and isinstance(body[name], list) and isinstance(body[name][0], str | list):
        body[name] = body[name][0]  # of several prompts, the one that the first choice answers
    return as_object(body.get("extra_body")) | body, name


def _reply(response: Any) -> Any:
    """The first choice, as a reply's column holds it: text or a list of one message. None if there is none."""
    if not isinstance(response, Mapping):
        return response if isinstance(response, str) and from_json_text(response) != {} else None
    choices = response.get("choices")
    choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
    message = as_object(choice.get("message")) or (response if response.get("role") == "assistant" else {})
    parts = {name: message[name] for name in _REPLY_NAMES if message.get(name)}
    return [{"role": "assistant", **parts}] if parts else choice.get("text")


def _lies_deeper(fields: Fields, columns: list[str], path: str) -> bool:
    """A column whose own name has dots comes before any path."""
    if not columns:
        return path.partition(".")[0] in fields
    holds_request = isinstance(_body(fields[path]).get("messages"), list) and path not in ("text", "prompt")
    return holds_request or _is_log(fields, columns)


def _at_path(fields: Fields, path: str) -> tuple[Fields, str]:
    """The object that holds the prompt, and its name there. A number picks from a list: messages.-1.content."""
    *steps, name = [path] if path in fields else path.split(".")
    holder = fields
    for step in steps:
        holder = _members(holder.get(step))
    if holder.get(name) is None:
        raise Unusable(f"with nothing at {path}", f"there is {', '.join(holder)}" if holder else "")
    if isinstance(from_json_text(holder[name]), Mapping) and (request := _as_request(holder[name])):
        return request
    return holder, name


def _members(value: Any) -> Fields:
    parsed = from_json_text(value)
    if isinstance(parsed, list):
        return {str(index): parsed[index] for index in range(-len(parsed), len(parsed))}
    return as_object(parsed)
