"""Rewrites a conversation so that every message, tool and call reaches the model, even if its template omits them."""

from __future__ import annotations

import hashlib
import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Iterator

from ..errors import UserError
from . import call_forms as forms
from .call_forms import Call, arguments_text, as_json, function_of
from .dialect import Dialect, Json

Render = Callable[[list[Json]], str]
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
# A label is this number and six more digits. No filter of a template changes digits, and no client can guess them.
_LABEL_START = str(10**24 + secrets.randbelow(10**24))
_LABEL = re.compile(rf"{_LABEL_START}\d{{6}}")
_PREAMBLE_LABEL = f"{_LABEL_START}999999"  # marks where a message's text begins, once it is part of the reasoning


def fit_to_template(dialect: Dialect, messages: list[Json], tools: list[Json], render: Render) -> list[Json]:
    """Adapt the messages to the model's template, which `render` applies. Refuse them if one would still be dropped.

    What a template drops can depend on a message's role, position and neighbours. So each text and each call gets a
    label, and the labels that are missing from a trial prompt show what has to be rewritten.
    """
    labels_calls = dialect.shows.call_names or not dialect.shows.calls
    labelled, subjects = _with_labels(list(_with_names_on_results(messages)), labels_calls)
    fitted = _fit_tools(dialect, labelled, tools)

    def missing_from(trial: list[Json]) -> set[str] | None:
        try:
            return subjects.keys() - _LABEL.findall(render(trial))
        except UserError:
            return None

    missing = missing_from(fitted) or set()  # If the template refuses, the caller's own rendering reports that.
    for rewrite in _REWRITES:
        if not missing:
            break
        trial = list(rewrite(fitted, missing, dialect.calls))
        if (still_missing := missing_from(trial)) is not None and still_missing < missing:
            fitted, missing = trial, still_missing
    if missing:
        raise UserError(
            f"the chat template has no place for {subjects[min(missing)]}, so the model would never see it. "
            "Move it into another message, or give another template with --chat-template."
        )
    return list(map(_without_labels, fitted))


def _fit_tools(dialect: Dialect, messages: list[Json], tools: list[Json]) -> list[Json]:
    """Rewrite the tools, calls and results that the template can never show."""
    shows, form = dialect.shows, dialect.calls
    if form.triggers == forms.MISTRAL.triggers:
        messages = [_with_mistral_ids(message) for message in messages]
    if form is forms.HARMONY:
        messages = [_with_preamble_as_reasoning(message) for message in messages]
    if not (shows.parallel_calls if shows.calls else form.between):
        messages = list(_one_call_per_message(messages))
    if not shows.calls:
        messages = [_with_calls_as_text(message, form) for message in messages]
    if not shows.results:
        messages = list(_with_results_from_the_user(messages))
    if tools and not shows.tools:
        messages = _with_instruction(messages, _describe_tools(tools, form), as_system=shows.system)
    return messages


def _with_labels(messages: list[Json], labels_calls: bool) -> tuple[list[Json], dict[str, str]]:
    """Put a label after each text and each call's name. Also return a description of what each label stands for."""
    subjects: dict[str, str] = {}

    def labelled(text: str, subject: str) -> str:
        label = f"{_LABEL_START}{len(subjects):06}"
        subjects[label] = subject
        return text + label

    copies = [dict(message) for message in messages]
    for index, message in enumerate(copies):
        subject = f"the {message['role']} message at index {index}"
        if isinstance(message["content"], str) and message["content"].strip():
            message["content"] = labelled(message["content"], subject)
        if labels_calls and (calls := message.get("tool_calls")):
            names = [labelled(call["function"]["name"], f"a call in {subject}") for call in calls]
            message["tool_calls"] = list(map(_renamed, calls, names))
    return copies, subjects


def _without_labels(message: Json) -> Json:
    plain = {key: _LABEL.sub("", value) if isinstance(value, str) else value for key, value in message.items()}
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [_renamed(call, _LABEL.sub("", call["function"]["name"])) for call in calls]
    return plain


def _renamed(call: Json, name: str) -> Json:
    return call | {"function": call["function"] | {"name": name}}


def _holds_any(value: object, labels: set[str]) -> bool:
    return not labels.isdisjoint(_LABEL.findall(str(value)))


def _joined(messages: Iterable[Json]) -> str:
    return "\n\n".join(str(message["content"]) for message in messages if message["content"])


def _merge_system_messages(messages: list[Json], missing: set[str], form: forms.CallForm) -> Iterator[Json]:
    """Join the system messages into a leading one."""
    if instructions := [message for message in messages if message["role"] == "system"]:
        yield instructions[0] | {"content": _joined(instructions)}
    yield from (message for message in messages if message["role"] != "system")


def _move_system_to_user(messages: list[Json], missing: set[str], form: forms.CallForm) -> Iterator[Json]:
    """Put the text of the system messages at the start of the first user message."""
    instructions = [message for message in messages if message["role"] == "system"]
    if instructions and all(message["role"] != "user" for message in messages):
        messages = [{"role": "user", "content": ""}, *messages]
    for message in messages:
        if message["role"] == "user" and instructions:
            yield message | {"content": _joined([*instructions, message])}
            instructions = []
        elif message["role"] != "system":
            yield message


def _separate_text_from_calls(messages: list[Json], missing: set[str], form: forms.CallForm) -> Iterator[Json]:
    """Give the text before a call a message of its own, since many templates show only one or the other."""
    for message in messages:
        if "tool_calls" in message and _holds_any(message, missing):
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            if message["content"]:
                yield rest
            elif _holds_any(rest, missing):  # `_with_preamble_as_reasoning` has moved the text.
                yield {"role": "assistant", "content": message["reasoning_content"].partition(_PREAMBLE_LABEL)[2]}
            yield {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        else:
            yield message


def _move_results_to_user(messages: list[Json], missing: set[str], form: forms.CallForm) -> Iterator[Json]:
    """Turn the results that are dropped into user turns, as happens to one that answers no call."""
    for is_dropped, group in itertools.groupby(messages, key=lambda message: _holds_any(message, missing)):
        run = list(group)
        yield from _with_results_from_the_user(run) if is_dropped else run


def _spell_out_tool_use(messages: list[Json], missing: set[str], form: forms.CallForm) -> Iterator[Json]:
    return _with_results_from_the_user([_with_calls_as_text(message, form) for message in messages])


def _merge_neighbours(messages: list[Json], missing: set[str], form: forms.CallForm) -> Iterator[Json]:
    """Join adjacent messages of one speaker, for templates that read a conversation in pairs."""
    for role, group in itertools.groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        if role == "tool" or any("tool_calls" in message for message in run[:-1]):
            yield from run
        else:
            yield run[-1] | {"content": _joined(run)}


# The rewrites that change least come first. Each is kept only if it brings something back and loses nothing.
_REWRITES = (
    _merge_system_messages, _move_system_to_user, _separate_text_from_calls, _move_results_to_user,
    _spell_out_tool_use, _merge_neighbours,
)  # fmt: skip


def _with_names_on_results(messages: list[Json]) -> Iterator[Json]:
    """Add the tool's name to each result. Templates need it, but clients send only the id of the call."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(message.get("tool_call_id", ""))
        yield {"name": name} | message if name and message["role"] == "tool" else message


def _with_mistral_ids(message: Json) -> Json:
    def shortened(call_id: str) -> str:
        hashed = hashlib.sha256(call_id.encode(errors="replace")).hexdigest()
        return call_id if _MISTRAL_ID.fullmatch(call_id) else hashed[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": shortened(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": shortened(message.get("tool_call_id", ""))}
    return message


def _with_preamble_as_reasoning(message: Json) -> Json:
    """Move the content before a call into the reasoning, because gpt-oss's template refuses a call that has both."""
    if not (message.get("tool_calls") and message["content"] and message.get("reasoning_content")):
        return message
    reasoning = f"{message['reasoning_content']}\n\n{_PREAMBLE_LABEL}{message['content']}"
    return message | {"content": "", "reasoning_content": reasoning}


def _one_call_per_message(messages: list[Json]) -> Iterator[Json]:
    """Split parallel calls: [calls a and b, result b, result a] becomes [call a, result a, call b, result b]."""
    turns: list[tuple[Json, list[Json]]] = []  # each message, with the results that follow it
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            yield from (message, *results)
            continue
        place = {call["id"]: index for index, call in enumerate(calls)}
        answers: list[list[Json]] = [[] for _ in calls]
        ids_are_distinct = len(place) == len(calls)  # Otherwise, results are matched to calls by their order.
        for order, result in enumerate(results):
            index = place.get(result.get("tool_call_id"), -1) if ids_are_distinct else order
            answers[min(index, len(calls) - 1)].append(result)
        for index, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}
            yield from answers[index]


def _with_calls_as_text(message: Json, form: forms.CallForm) -> Json:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    text = form.format(Call(function["name"], arguments_text(function["arguments"])) for function in functions)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, (message["content"], text)))}


def _with_results_from_the_user(messages: list[Json]) -> Iterator[Json]:
    """Turn results into user turns. Adjacent ones are merged, since some templates need the speakers to alternate."""
    for _, group in itertools.groupby(messages, key=lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if all(message["role"] != "tool" for message in run):
            yield from run
            continue
        texts = [
            f"<tool_response>\n{message['content']}\n</tool_response>"
            if message["role"] == "tool"
            else message["content"]
            for message in run
        ]
        yield {"role": "user", "content": "\n".join(texts)}


def _describe_tools(tools: list[Json], form: forms.CallForm) -> str:
    listing = "\n".join(as_json(function_of(tool) or tool) for tool in tools)
    example = form.format([Call("tool_name", '{"parameter_name": "value"}')])
    return (
        f"You can call these tools:\n<tools>\n{listing}\n</tools>\n\n"
        f"To call one, reply in this form:\n{example}\n\n"
        "Once you have a tool's result, or if no tool is needed, answer in plain words."
    )


def _with_instruction(messages: list[Json], instruction: str, as_system: bool) -> list[Json]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instruction}"}, *rest]
    if as_system:
        return [{"role": "system", "content": instruction}, *messages]
    return [first | {"content": f"{instruction}\n\n{first['content']}"}, *rest]
