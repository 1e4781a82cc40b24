"""Converts rows into dialogues, from any of the many shapes in which people store prompts and conversations."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import UserError
from .call_forms import function_of
from .chat import REASONING_EFFORTS, check_template_kwargs, effort_options, with_openai_keys
from .folders import DEFAULT_SPLIT
from .logs import LOG_COLUMNS, BatchJoin, FlatRow, find_placeholder, unwrap
from .messages import Message, add_turn, is_tool_definition, role_of, text_of
from .readers import read_rows
from .records import Record, RecordsHeader, check_no_selection, read_records, records_folder
from .row_requests import ALL_FIELDS, MAX_CHOICES, REQUEST_COLUMNS, RowRequest, request_fields, tool_choice_of
from .rows import (
    Dropped,
    Fields,
    Row,
    Unusable,
    column_key,
    from_arrow,
    from_json_text,
    lowercase_keys,
    none_if_nan,
    without_nulls,
    without_padding,
)

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
TEXT_COLUMNS = ("instruction", "prompt", "question", "text")
PROMPT_COLUMNS = (*MESSAGE_COLUMNS, "turns", *TEXT_COLUMNS)
REPLY_COLUMNS = ("completion", "output", "response", "answer")
ID_COLUMNS = ("custom_id", "id", "question_id", "request_id", "prompt_id", "task_id", "conversation_id", "uid", "uuid")
OTHER_COLUMNS = (
    *REPLY_COLUMNS, *ID_COLUMNS, *LOG_COLUMNS, *REQUEST_COLUMNS,
    "input", "context", "instances", "system", "tools", "functions", "category", "chat_template_kwargs",
    "reasoning_effort",
)  # fmt: skip


@dataclass(frozen=True)
class Dialogue:
    """One row of users' data, as OpenAI-style messages. None stands for an assistant turn that has no reply yet."""

    messages: list[Message | None]
    tools: list[Any] | None = None
    category: str | None = None
    is_text: bool = False  # whether the row is plain text, which can also be trained on as a document
    token_ids: list[int] | None = None  # the whole prompt, if the row gives it as tokens
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    bare_prompt: str | None = None  # the prompt, if the row gives it as one string, which may be rendered already
    id: str | None = field(default=None, compare=False)  # names the row in reports, and never affects the text
    reply_ids: list[int] | None = None  # a server's recorded reply to `token_ids`
    recorded_in: RecordsHeader | None = None  # says which tokenizer the recorded tokens belong to
    tool_choice: str = "auto"  # auto, none or required
    reasoning_effort: str | None = None
    request: RowRequest | None = None  # is None if the row says nothing about how its reply is generated
    context: int = 0  # Replies among this many first messages are part of the prompt, and are not generated again.
    where: str = field(default="the prompt", compare=False)  # names the row in errors

    @classmethod
    def of_tokens(cls, prompt: list[int], request: RowRequest | None = None) -> Dialogue:
        return cls([{"role": "user", "content": ""}, None], token_ids=prompt, request=request)

    @classmethod
    def of_record(cls, record: Record, header: RecordsHeader, ignored: Collection[str] = ()) -> Dialogue:
        prompt, reply = list(record.tokens[: record.reply_start]), list(record.tokens[record.reply_start :])
        request = RowRequest.from_json(record.request).without(ignored) if record.request else None
        where = f"record {record.id}"
        return replace(cls.of_tokens(prompt, request), reply_ids=reply, id=record.id, recorded_in=header, where=where)

    @property
    def kind(self) -> str:
        """Return the row's own category, or else a word for its kind of request."""
        request = self.request or RowRequest({})
        if self.category or request.has_schema:
            return self.category or "schema"
        return "tools" if self.tools or "tools" in request.fields else "chat" if request.is_chat else "completion"

    def with_template_defaults(self, defaults: Mapping[str, Any] | None) -> Dialogue:
        """Fill in template options from `defaults`, wherever the row does not set them itself."""
        own = effort_options(self.reasoning_effort) | self.template_kwargs
        return replace(self, template_kwargs={**(defaults or {}), **own})


def _prompt_columns(column: str | None) -> tuple[str, ...]:
    return PROMPT_COLUMNS if column is None else (column_key(column),)


def read_dialogues(
    name: str | Path,
    dropped: Dropped,
    column: str | None = None,
    split: str = DEFAULT_SPLIT,
    subset: str | None = None,
    stream: bool = False,
    ignored: Collection[str] = (),
) -> Iterator[tuple[str, Dialogue]]:
    """Return each dialogue with where it was found. Rows keep their order, and a server's records come newest first.

    The fields that `ignored` names are left out of each row's request.
    """
    if folder := records_folder(name):
        check_no_selection(folder, column, split, subset)
        header = RecordsHeader.read(folder)
        records = sorted(read_records(folder, dropped), key=lambda found: found[1].time, reverse=True)
        return ((where, Dialogue.of_record(record, header, ignored)) for where, record in records)
    path_roots = [] if column is None else [column_key(column).partition(".")[0]]
    columns = list(dict.fromkeys([*_prompt_columns(column), *path_roots]))

    def rows_of(part: str) -> Iterator[Row]:
        return read_rows(name, columns, part, subset, other_columns=OTHER_COLUMNS, stream=stream)

    unsliced = "+".join(dict.fromkeys(re.sub(r"\[.*?\]", "", split).split("+")))
    return to_dialogues(BatchJoin(lambda: rows_of(unsliced), dropped).joined(rows_of(split)), dropped, column, ignored)


def to_dialogues(
    rows: Iterable[Row], dropped: Dropped, column: str | None = None, ignored: Collection[str] = ()
) -> Iterator[tuple[str, Dialogue]]:
    recognised = False
    for where, row in rows:
        stored, columns = _row_fields(row, column)
        fields = {name: none_if_nan(value) for name, value in stored.items()}
        try:
            flat = unwrap(fields, columns, column) if isinstance(row, Mapping) else FlatRow(fields, columns)
            if not flat.columns and not recognised:
                raise UserError(
                    f"{where}: no column is named {' or '.join(_prompt_columns(column))}; the row has "
                    f"{', '.join(fields)[:200] or 'none'}. Give the prompt's column (data.column, or --column)."
                )
            for dialogue in _dialogues(flat, ignored):
                yield where, _without_placeholders(replace(dialogue, where=where), where, dropped)
        except Unusable as reason:
            dropped.note(reason, where)
        except RecursionError:
            dropped.note("that are nested too deeply", where)
        recognised = True


def _row_fields(row: Any, column: str | None) -> tuple[Fields, list[str]]:
    """Return a row's fields, and the names of the fields that may hold its prompt."""
    if not isinstance(row, Mapping):
        name = "text" if isinstance(row, str) else "messages"
        return {name: row}, [name]
    fields = lowercase_keys(row)
    return fields, [name for name in _prompt_columns(column) if name in fields]


def _dialogues(row: FlatRow, ignored: Collection[str]) -> Iterator[Dialogue]:
    """Yield a dialogue for each reply that the row asks for: n replies to each of a completion's prompts."""
    fields = {name: value for name, value in row.fields.items() if name in row.columns or name not in ignored}
    prompts = fields.get("prompt") if row.body and row.columns == ["prompt"] else None
    each_prompt = [fields]
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
        # The logged reply is the first choice, which answers the first prompt.
        each_prompt = [fields | {"prompt": prompts[0]}, *({"prompt": prompt} for prompt in prompts[1:])]
    if ALL_FIELDS in ignored:
        yield _dialogue(each_prompt[0], row.columns)
        return
    for prompt_fields in each_prompt:
        dialogue = _as_asked(_dialogue(prompt_fields, row.columns), row._replace(fields=prompt_fields), ignored)
        yield dialogue
        if dialogue.request and type(n := dialogue.request.fields.get("n")) is int and n <= MAX_CHOICES:
            for choice in range(1, n):
                request = replace(dialogue.request, choice=choice)
                yield replace(dialogue, messages=[*dialogue.messages[:-1], None], request=request)


def _as_asked(dialogue: Dialogue, row: FlatRow, ignored: Collection[str]) -> Dialogue:
    """Add the row's request. A request gets one reply, so the earlier replies in it are only context."""
    fields = request_fields(row.fields, row.body, dialogue.tools, ignored)
    is_completion, messages, continued = bool(row.body and row.body.is_completion), dialogue.messages, None
    if not fields and row.body is None:
        return dialogue
    if fields.get("continue_final_message") is True:
        messages = [*filter(None, messages), None]
        continued = (messages[-2] or {})["content"]
    has_chat = not is_completion and not dialogue.token_ids
    request = RowRequest(fields, has_chat, continued) if fields or is_completion else None
    earlier = messages[:-1]
    has_replies = None not in earlier and any(message and message["role"] == "assistant" for message in earlier)
    return replace(dialogue, messages=messages, request=request, context=len(earlier) if has_replies else 0)


def _dialogue(fields: Fields, columns: list[str]) -> Dialogue:
    for name in columns:
        if name not in TEXT_COLUMNS and isinstance(turns := from_json_text(fields[name]), list):
            fields = fields | {name: turns}
            if definitions := [turn["content"] for turn in turns if is_tool_definition(turn)]:
                fields |= {name: [turn for turn in turns if not is_tool_definition(turn)], "tools": definitions}
    if _has_padded_tools(fields.get("tools") or fields.get("functions")):
        fields = from_arrow(fields)
    tools = _tools(fields)
    dialogue = _arrange(fields, columns, tools)
    return replace(
        dialogue,
        id=_row_id(fields),
        tools=tools,
        tool_choice=_tool_choice(fields) if tools else "auto",
        reasoning_effort=_one_of(REASONING_EFFORTS, fields.get("reasoning_effort")),
        template_kwargs=_template_kwargs(fields),
    )


def _row_id(fields: Fields) -> str | None:
    """Return the row's id. Invalid Unicode becomes a question mark, so that any report can hold the id."""
    values = (without_padding(fields.get(name)) for name in ID_COLUMNS)
    found = next((value for value in values if type(value) in (str, int) and value != ""), None)
    return None if found is None else str(found).encode(errors="replace").decode()


def _arrange(fields: Fields, columns: list[str], tools: list[Any] | None) -> Dialogue:
    """Put the row's system text, prompts and replies in order. The prompt is in the first non-empty column."""
    column = next((name for name in columns if fields[name] not in (None, "", [])), None)
    if column is None:
        raise Unusable("with no prompt")
    value = fields[column]
    if column in MESSAGE_COLUMNS and not isinstance(value, list):
        raise Unusable("that are not a list of messages")
    turns = value if isinstance(value, list) else [value]
    if not turns:
        raise Unusable("with no prompt")
    if isinstance(value, list) and all(type(item) is int for item in value):
        return Dialogue.of_tokens(value)
    if column == "instruction" and isinstance(value, str):
        fields = _first_instance(fields) | fields
        task_input = text_of(fields.get("input") or fields.get("context"))
        turns = ["\n\n".join(filter(None, (value, task_input)))]

    reply = next((fields[name] for name in REPLY_COLUMNS if fields.get(name) not in (None, "")), None)
    messages = _messages(turns if reply is None else _with_reply(turns, reply), tools)
    if fields.get("system") and messages[0] and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(fields["system"])})
    category = fields.get("category")
    return Dialogue(
        messages,
        category=None if category in (None, "") else str(category),
        is_text=column == "text" and reply is None,
        bare_prompt=turns[0] if isinstance(value, str) else None,
    )


def _first_instance(fields: Fields) -> Fields:
    """Return the input and output of a Self-Instruct row, which nests them in `instances`."""
    instances = fields.get("instances")
    if isinstance(instances, list) and instances and isinstance(instances[0], Mapping):
        return lowercase_keys(instances[0])
    return {}


def _with_reply(turns: list[Any], reply: Any) -> list[Any]:
    """Add a reply column's text or messages, unless the conversation already ends with a reply."""
    if role_of(turns[-1]) == "assistant":
        return turns
    replies = reply if isinstance(reply, list) else [reply]
    if all(role_of(item) or (isinstance(item, Mapping) and "role" in item) for item in replies):
        return [*turns, *replies]
    return [*turns, {"role": "assistant", "content": reply}]


def _messages(turns: list[Any], tools: list[Any] | None) -> list[Message | None]:
    """Convert turns to messages. A string is a user turn, so ["a", "b"] becomes [user a, None, user b, None]."""
    messages: list[Message | None] = []
    for turn in turns:
        if isinstance(turn, Mapping):
            add_turn(messages, turn, tools)
            continue
        if messages:
            messages.append(None)
        messages.append({"role": "user", "content": text_of(turn)})
    given = [message for message in messages if message]
    if not any(message["role"] == "user" and message["content"].strip() for message in given):
        raise Unusable("with no prompt")
    return messages if given[-1]["role"] == "assistant" else [*messages, None]


def _without_placeholders(dialogue: Dialogue, where: str, dropped: Dropped) -> Dialogue:
    """Refuse a dialogue whose prompt a gateway has altered. If only the last reply is altered, leave that out."""
    *earlier, reply = dialogue.messages
    if placeholder := find_placeholder([earlier, dialogue.tools, dialogue.template_kwargs]):
        raise Unusable("that a gateway has cut short or redacted", placeholder)
    if placeholder := find_placeholder(reply):
        dropped.note(Unusable("replies that a gateway has cut short or redacted", placeholder), where)
        return replace(dialogue, messages=[*earlier, None])
    return dialogue


def _tools(fields: Fields) -> list[Any] | None:
    column = "tools" if fields.get("tools") else "functions"  # OpenAI's earlier name for tools
    tools = from_json_text(stored := fields.get(column))
    if isinstance(stored, list):
        tools = [from_json_text(tool) if isinstance(tool, str) else without_padding(tool) for tool in stored]
    tools = [tools] if tools and isinstance(tools, Mapping) else tools
    if column == "functions":
        is_schemas = isinstance(tools, list) and all(isinstance(each, Mapping) and "name" in each for each in tools)
        tools = [{"type": "function", "function": each} for each in tools] if is_schemas else None
    if tools and not isinstance(tools, list) and str(tools).strip().lower() not in ("", "null", "none"):
        raise Unusable("with tools that are not a JSON list")
    return list(map(_with_parameters, tools)) if tools and isinstance(tools, list) else None


def _with_parameters(tool: Any) -> Any:
    is_flat = isinstance(tool, Mapping) and function_of(tool) is tool
    return with_openai_keys(tool, "parameters") if is_flat else tool


def _has_padded_tools(tools: Any) -> bool:
    """Return whether a tool has null in place of a parameter's schema, as in JSON that was exported from Arrow."""
    for function in map(function_of, tools if isinstance(tools, list) else [tools]):
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
        if isinstance(properties, Mapping) and None in properties.values():
            return True
    return False


def _tool_choice(fields: Fields) -> str:
    """Return the row's `tool_choice`. Naming one tool gives the same prompt as "required"."""
    choice = tool_choice_of(fields)
    if isinstance(choice, Mapping):
        allowed = choice.get("allowed_tools")
        mode = allowed.get("mode") if isinstance(allowed, Mapping) else choice.get("type")
        choice = "required" if choice.get("function") else mode
    return _one_of(("none", "required"), choice) or "auto"


def _one_of(words: tuple[str, ...], value: Any) -> str | None:
    """Return the word that `value` spells in any letter case, or None if it is not one of `words`."""
    return column_key(value) if isinstance(value, str) and column_key(value) in words else None


def _template_kwargs(fields: Fields) -> dict[str, Any]:
    """Return the row's template options. A null counts as unset, as it does in a request to the server."""
    options = without_nulls(without_padding(from_json_text(fields.get("chat_template_kwargs")))) or {}
    try:
        check_template_kwargs(options)
    except UserError as error:
        raise Unusable("with bad chat_template_kwargs", str(error)) from None
    return options
