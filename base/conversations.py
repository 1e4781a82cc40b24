"""Recognising the many shapes in which people store prompts and conversations."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import UserError
from .readers import read_rows
from .table_rows import column_key
from .text_files import Row

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
TEXT_COLUMNS = ("instruction", "prompt", "question", "text")
PROMPT_COLUMNS = (*MESSAGE_COLUMNS, "turns", *TEXT_COLUMNS)
REPLY_COLUMNS = ("completion", "output", "response", "answer")
ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user", "tool": "tool", "function": "tool",
    "observation": "tool", "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant", "function_call": "assistant",
}  # fmt: skip
Message = dict[str, Any]


class Unusable(Exception):
    """A row to drop. The message is the reason under which it is counted."""


@dataclass(frozen=True)
class Dialogue:
    """OpenAI-style messages. None stands for an assistant's turn that the data leaves open."""

    messages: list[Message | None]
    tools: list[Any] | None = None
    category: str | None = None
    is_text: bool = False  # it came as bare text, which can also be trained on as it is
    token_ids: list[int] | None = None  # the whole prompt, if it came as tokens


class Dropped(Counter[str]):
    """Rows dropped, by reason."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[str, str] = {}

    def note(self, reason: object, where: str) -> None:
        self[str(reason)] += 1
        self._first.setdefault(str(reason), where)

    def __str__(self) -> str:
        return "; ".join(f"{count} {reason} (first: {self._first[reason]})" for reason, count in self.most_common())


def read_dialogues(
    name: str | Path, dropped: Dropped, column: str | None = None, **where: Any
) -> Iterator[tuple[str, Dialogue]]:
    columns = PROMPT_COLUMNS if column is None else (column_key(column),)
    return to_dialogues(read_rows(name, columns, **where), dropped, column)


def to_dialogues(rows: Iterable[Row], dropped: Dropped, column: str | None = None) -> Iterator[tuple[str, Dialogue]]:
    columns = PROMPT_COLUMNS if column is None else (column_key(column),)
    recognised = False
    for where, row in rows:
        fields = _lowered(row) if isinstance(row, Mapping) else {"text" if isinstance(row, str) else "messages": row}
        names = [name for name in (columns if isinstance(row, Mapping) else fields) if name in fields]
        if not names and not recognised:
            raise UserError(
                f"{where}: no column is named {' or '.join(columns)}; the row has {', '.join(fields)[:200] or 'none'}. "
                "Give the prompt's column (data.column, or --column)."
            )
        recognised = True
        try:
            yield where, _dialogue(fields, next((name for name in names if fields[name] not in (None, "", [])), None))
        except Unusable as reason:
            dropped.note(reason, where)


def _lowered(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {column_key(key): value for key, value in row.items()}


def _parsed(value: Any) -> Any:
    """A list that a CSV cell or a string column holds as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
    except (ValueError, RecursionError):
        return value


def _dialogue(fields: dict[str, Any], column: str | None) -> Dialogue:
    """`column` is the one that holds the row's prompt."""
    if column is None:
        raise Unusable("with no prompt")
    value = fields[column] if column in TEXT_COLUMNS else _parsed(fields[column])
    if column in MESSAGE_COLUMNS and not isinstance(value, list):
        raise Unusable("that are not a list of messages")
    turns = value if isinstance(value, list) else [value]
    if not turns:
        raise Unusable("with no prompt")
    if isinstance(value, list) and all(type(item) is int for item in value):
        return Dialogue([{"role": "user", "content": ""}, None], token_ids=value)
    if column == "instruction" and isinstance(value, str):
        fields = _first_instance(fields) | fields
        task_input = _text(fields.get("input") or fields.get("context"))
        turns = ["\n\n".join(filter(None, (value, task_input)))]

    reply = next((fields[name] for name in REPLY_COLUMNS if fields.get(name) not in (None, "")), None)
    messages = _messages(turns if reply is None else _with_reply(turns, reply))
    if fields.get("system") and messages[0] and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(fields["system"])})
    tools, category = _parsed(fields.get("tools")), fields.get("category")
    return Dialogue(
        messages,
        tools=tools if tools and isinstance(tools, list) else None,
        category=None if category in (None, "") else str(category),
        is_text=column == "text" and reply is None,
    )


def _first_instance(fields: dict[str, Any]) -> dict[str, Any]:
    """Self-Instruct keeps input and output one level down."""
    instances = fields.get("instances")
    if isinstance(instances, list) and instances and isinstance(instances[0], Mapping):
        return _lowered(instances[0])
    return {}


def _with_reply(turns: list[Any], reply: Any) -> list[Any]:
    """Add a reply column's text or messages, unless the conversation already ends with a reply."""
    if isinstance(turns[-1], Mapping) and _message(turns[-1])["role"] == "assistant":
        return turns
    if isinstance(reply, list) and all(isinstance(item, Mapping) and "role" in item for item in reply):
        return [*turns, *reply]
    return [*turns, {"role": "assistant", "content": reply}]


def _messages(turns: list[Any]) -> list[Message | None]:
    """A bare string is a user's turn, so ["a", "b"] becomes [user a, None, user b, None]."""
    messages: list[Message | None] = []
    for turn in turns:
        if isinstance(turn, Mapping):
            messages.append(_message(turn))
            continue
        if messages:
            messages.append(None)
        messages.append(_message({"role": "user", "content": turn}))
    given = [message for message in messages if message]
    if not any(message["role"] == "user" and message["content"].strip() for message in given):
        raise Unusable("with no prompt")
    return messages if given[-1]["role"] == "assistant" else [*messages, None]


def _message(turn: Mapping[Any, Any]) -> Message:
    fields = {key: value for key, value in _lowered(turn).items() if value is not None}
    role = column_key(fields.get("role", fields.get("from")))
    if role not in ROLES:
        raise Unusable(f"with the unknown role {role[:30]!r}")
    message = {"role": ROLES[role], "content": _text(fields.get("content", fields.get("value")))}
    return message | {
        key: fields[key] for key in ("tool_calls", "tool_call_id", "name", "reasoning_content") if fields.get(key)
    }


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = [_lowered(part).get("text") if isinstance(part, Mapping) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            return "\n".join(map(_text, parts))
    if isinstance(content, list | Mapping):
        raise Unusable("with content that is not text")
    text = "" if content is None else str(content)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unusable("with invalid Unicode") from None
    return text
