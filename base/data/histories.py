"""Rewrites a conversation so that its tools, calls and results reach the model, even if its template omits them."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator

from . import call_forms as forms
from .call_forms import Call, arguments_text, as_json, function_of
from .dialect import Dialect, Json

_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


def fit_to_template(dialect: Dialect, messages: list[Json], tools: list[Json]) -> list[Json]:
    """Adapt the messages to the model's template. A conversation without tools, calls or results is unchanged."""
    shows, form = dialect.shows, dialect.calls
    messages = list(_with_names_on_results(messages))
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
    return message | {"content": "", "reasoning_content": f"{message['reasoning_content']}\n\n{message['content']}"}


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
