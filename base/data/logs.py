"""Reads rows whose prompt is nested: gateways' logs, OpenAI's batch files, and rows read by a dotted path.

Each such row is converted to the fields of a plain row. The body of a request or a response may be an object or JSON
text, and may be wrapped as {"body": ...}.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import UserError
from .messages import is_content_part, role_of
from .row_requests import REPLY_FIELDS, LoggedBody
from .rows import Dropped, Fields, Row, Unusable, column_key, from_json_text, lowercase_keys

# These names are used by, in order, LiteLLM's spend logs, Helicone, Portkey, a batch's input file, and Langfuse.
_REQUEST_COLUMNS = ("proxy_server_request", "request_body", "request", "body", "input")
_RESPONSE_COLUMNS = ("response_body", "response", "output")
_STATUS_COLUMNS = ("status", "status_code", "response_status", "response_status_code", "level")
_ERROR_COLUMNS = ("error", "error_str")
_TRACE_COLUMNS = ("trace_id", "traceid")
_LITELLM_COLUMNS = {"call_type", "starttime"}
_PARAMETER_COLUMNS = ("model_parameters", "modelparameters")  # LiteLLM and Langfuse log the settings there.
# A log is read with these columns, besides the one that holds the prompt.
LOG_COLUMNS = (
    *_RESPONSE_COLUMNS, *_STATUS_COLUMNS, *_ERROR_COLUMNS, *_LITELLM_COLUMNS,
    "is_success", "proxy_server_request", *_PARAMETER_COLUMNS,
)  # fmt: skip
_PROMPT_NAMES = ("messages", "prompt")  # in a request's body
_CONTEXT_NAMES = (
    "tools", "functions", "tool_choice", "function_call", "system", "chat_template_kwargs", "reasoning_effort",
)  # fmt: skip
_REPLY_NAMES = (
    "content", "refusal", "tool_calls", "function_call", "reasoning_content", "reasoning", "thinking",
    "additional_kwargs",
)  # fmt: skip
_FAILED_STATUSES = ("error", "failure", "failed", "cancelled", "canceled", "timeout")
_NOT_GENERATION = re.compile("embed|rerank|moderation|image|transcription|speech")  # in LiteLLM's call_type
# LiteLLM and Langfuse write these into a text that they shorten, or in place of one that they do not keep.
_CUT_MARKS = ("... (litellm_truncated", "...truncated by litellm, this logger does not support large content")
_REPLACEMENTS = (
    "redacted-by-litellm", "<truncated due to size exceeding limit>", "<fully masked due to failed mask function>",
)  # fmt: skip


def find_placeholder(value: Any) -> str | None:
    """Return the first mark, anywhere in a JSON value, that shows that a gateway did not log the real text."""
    if isinstance(value, str):
        return value if value in _REPLACEMENTS else next((mark for mark in _CUT_MARKS if mark in value), None)
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return next(filter(None, map(find_placeholder, items)), None)


def is_log_header(names: Collection[str]) -> bool:
    has_request = any(name in names for name in _REQUEST_COLUMNS)
    return has_request and any(name in names for name in (*_RESPONSE_COLUMNS, "custom_id"))


class FlatRow(NamedTuple):
    fields: Fields
    columns: list[str]  # the names of the fields that may hold the prompt
    body: LoggedBody | None = None  # is None unless the row is a logged request


def unwrap(fields: Fields, columns: list[str], column: str | None) -> FlatRow:
    """Flatten a nested row. A plain row is returned unchanged.

    {"request": {"messages": M, "tools": T}, "response": {"choices": [{"message": R}]}}
    gets the fields {"messages": M, "tools": T, "response": [R]}, and the columns ["messages"].
    """
    if column is not None:
        if not _is_nested(fields, columns, column_key(column)):
            return FlatRow(fields, columns)
        _check_succeeded(fields)
        request, prompt_name, is_body = _at_path(fields, column_key(column))
        plain = fields | request  # The reply and the system text may be next to the prompt, or at the top level.
    elif _is_log(fields, columns):
        _check_succeeded(fields)
        request, prompt_name = _logged_request(fields, columns)
        request, is_body = _parameters(fields) | request, True
        plain = {name: value for name, value in fields.items() if name not in _RESPONSE_COLUMNS}
        plain |= {name: request[name] for name in (prompt_name, *_CONTEXT_NAMES) if name in request}
    else:
        return FlatRow(fields, columns)
    response = _response(fields)
    if column is None or isinstance(response, Mapping):
        plain = {name: value for name, value in plain.items() if name == prompt_name or name not in _RESPONSE_COLUMNS}
        plain.setdefault("response", _reply(response))
    return FlatRow(plain, [prompt_name], _logged_body(fields, request, prompt_name) if is_body else None)


def _parameters(fields: Fields) -> Fields:
    parameters = _as_object(next(filter(None, map(fields.get, _PARAMETER_COLUMNS)), None))
    return _as_object(parameters.get("extra_body")) | parameters


def _logged_body(fields: Fields, request: Fields, prompt_name: str) -> LoggedBody:
    """Tell a text completion from an application's own object, which may also have a `prompt`."""
    has_api_fields = any(request.get(name) is not None for name in ("model", *REPLY_FIELDS))
    was_sent = has_api_fields or "completions" in str(fields.get("url")) or _has_api_response(fields)
    # A log's own `prompt` or `input` column may hold a user's message that an application went on to wrap in a chat.
    is_column = request.get("prompt") in (fields.get("prompt"), fields.get("input"))
    is_completion = prompt_name == "prompt" and was_sent and not is_column
    return LoggedBody(request, is_completion, has_only_api_fields=is_completion or prompt_name == "messages")


def _as_object(value: Any) -> Fields:
    """Return the fields of an object or of its JSON text. Any other value has no fields."""
    parsed = from_json_text(value)
    return lowercase_keys(parsed) if isinstance(parsed, Mapping) else {}


def _body(value: Any) -> Fields:
    outer = _as_object(value)
    return _as_object(outer.get("body")) or outer


def _response(fields: Fields) -> Any:
    stored = next((fields[name] for name in _RESPONSE_COLUMNS if fields.get(name) not in (None, "")), None)
    body = _body(stored)
    is_reply_in_json = isinstance(stored, str) and not body.keys() & {"choices", "role", "error"}
    return body if body and not is_reply_in_json else stored


def _is_log(fields: Fields, columns: list[str]) -> bool:
    """Return whether the row comes from a log.

    A row that has a prompt column needs stronger evidence, since a dataset may also have a status or replies in JSON.
    """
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


def _check_succeeded(fields: Fields) -> None:
    envelopes = [_as_object(fields.get(name)) for name in ("response_body", "response")]
    response = _response(fields)
    for part in (fields, *envelopes, response if isinstance(response, Mapping) else {}):
        marks = [name for name in _STATUS_COLUMNS if _is_failure(part.get(name))]
        marks += [name for name in _ERROR_COLUMNS if part.get(name) and column_key(part[name]) not in ("null", "{}")]
        marks += ["is_success"] * (column_key(part.get("is_success")) in ("false", "0"))
        if marks:
            raise Unusable("whose request failed", f"{marks[0]} is {part[marks[0]]!r}")


def _is_failure(status: Any) -> bool:
    """Judge a word or an HTTP status. Helicone also uses negative statuses, for requests that never finished."""
    try:
        return float(str(status)) >= 400 or float(str(status)) < 0
    except ValueError:
        return column_key(status) in _FAILED_STATUSES


def _logged_request(fields: Fields, columns: list[str]) -> tuple[Fields, str]:
    """Return the request's body, and the name of the field in it that holds the prompt."""
    is_trace = any(name in fields for name in _TRACE_COLUMNS)
    # A span is skipped, because the generations inside it are logged as rows of their own.
    is_span = is_trace and column_key(fields.get("type") or "generation") != "generation"
    if not is_span and not _NOT_GENERATION.search(str(fields.get("call_type"))):
        for name in _REQUEST_COLUMNS:
            if found := _as_request(fields.get(name)):
                return found
        for name in columns:
            if from_json_text(fields[name]) not in (None, "", [], {}):
                return {name: fields[name]}, name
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
    return _as_object(body.get("extra_body")) | body, name


def _reply(response: Any) -> Any:
    """Return the response's first choice as text, as messages or as content parts, or None if it has no reply."""
    parsed = from_json_text(response)
    items = parsed if isinstance(parsed, list) else []
    if items and all(role_of(item) == "assistant" or is_content_part(item) for item in items):
        return items
    if role_of(response) == "assistant" and "role" not in response:  # LangChain has serialized the message.
        return [response]
    if not isinstance(response, Mapping):
        return response if isinstance(response, str) and parsed != {} else None
    choices = response.get("choices")
    choice = _as_object(choices[0]) if isinstance(choices, list) and choices else {}
    message = _as_object(choice.get("message")) or (response if response.get("role") == "assistant" else {})
    parts = {name: message[name] for name in _REPLY_NAMES if message.get(name)}
    return [{"role": "assistant", **parts}] if parts else choice.get("text")


def _is_nested(fields: Fields, columns: list[str], path: str) -> bool:
    """Return whether `path` leads into a nested value. A column whose own name has dots takes precedence."""
    if not columns:
        return path.partition(".")[0] in fields
    holds_request = isinstance(_body(fields[path]).get("messages"), list) and path not in ("text", "prompt")
    return holds_request or _is_log(fields, columns)


def _at_path(fields: Fields, path: str) -> tuple[Fields, str, bool]:
    """Return the object that holds the prompt, the prompt's key, and whether the object is a request's body.

    A number indexes a list, as in messages.-1.content.
    """
    *steps, name = [path] if path in fields else path.split(".")
    holder = fields
    for step in steps:
        holder = _members(holder.get(step))
    if holder.get(name) is None:
        raise Unusable(f"with nothing at {path}", f"there is {', '.join(holder)}" if holder else "")
    if isinstance(from_json_text(holder[name]), Mapping) and (request := _as_request(holder[name])):
        return *request, True
    return holder, name, holder is not fields and name in _PROMPT_NAMES and "model" in holder


def _members(value: Any) -> Fields:
    parsed = from_json_text(value)
    if isinstance(parsed, list):
        return {str(index): parsed[index] for index in range(-len(parsed), len(parsed))}
    return _as_object(parsed)


class _BatchIndex(NamedTuple):
    request_counts: Counter[str]  # by custom_id
    results: dict[str, Fields]  # by custom_id


class BatchJoin:
    """Joins each request in OpenAI's batch input files with its result from the output and error files."""

    def __init__(self, all_rows: Callable[[], Iterable[Row]], dropped: Dropped) -> None:
        """`all_rows` reads the source a second time. It is called only if the source holds a batch."""
        self._all_rows, self._dropped = all_rows, dropped

    def joined(self, rows: Iterable[Row]) -> Iterator[Row]:
        for where, row in rows:
            fields = lowercase_keys(row) if isinstance(row, Mapping) else {}
            if _is_batch_request(fields):
                yield where, fields | self._result_for(str(fields["custom_id"]), where)
            elif not _is_batch_result(fields):
                yield where, row
            elif not self._index.request_counts:
                raise UserError(
                    f"{where}: this is a batch's output file, which holds no prompts. "
                    "Put the batch's input file in one folder with it, and give that folder."
                )
            elif str(fields["custom_id"]) not in self._index.request_counts:
                self._dropped.note("batch results whose request is missing", where)

    def _result_for(self, custom_id: str, where: str) -> Fields:
        requests, results = self._index
        if requests[custom_id] > 1 and custom_id in results:
            self._dropped.note(Unusable("replies to a custom_id that several requests have", custom_id), where)
            return {}
        return results.get(custom_id, {})

    @cached_property
    def _index(self) -> _BatchIndex:
        """Index the whole source. If a request has several results, a success is preferred to a failure."""
        requests, results = Counter[str](), dict[str, Fields]()
        for _, row in self._all_rows():
            fields = lowercase_keys(row) if isinstance(row, Mapping) else {}
            if _is_batch_request(fields):
                requests[str(fields["custom_id"])] += 1
            elif _is_batch_result(fields):
                result = {name: fields.get(name) for name in ("response", "error")}
                try:
                    _check_succeeded(result)
                    results[str(fields["custom_id"])] = result
                except Unusable:
                    results.setdefault(str(fields["custom_id"]), result)
        return _BatchIndex(requests, results)


def _is_batch_request(fields: Fields) -> bool:
    return "custom_id" in fields and "response" not in fields and bool(_as_object(fields.get("body")))


def _is_batch_result(fields: Fields) -> bool:
    has_only_a_result = "custom_id" in fields and fields.keys() <= {"id", "custom_id", "response", "error"}
    return has_only_a_result and bool("body" in _as_object(fields.get("response")) or fields.get("error"))
