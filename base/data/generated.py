"""Turns a reply that a model has generated into the message that a client of the server would get and send back."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Sequence

from .call_forms import ReasoningForm, Schemas, read_calls
from .chat import reasoning_of
from .dialect import Dialect, Json, unescaped


def can_have_parts(dialect: Dialect, schemas: Schemas) -> bool:
    """Return whether a reply may hold anything besides its content."""
    return bool(dialect.reasoning or dialect.response_template or schemas)


def generated_message(dialect: Dialect, prompt: str, tokens: Sequence[int], schemas: Schemas) -> Json:
    """Split the reply to `prompt` into its reasoning, its content and its calls of the tools in `schemas`."""
    if dialect.response_template:
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):  # The reply may be malformed.
            return _by_response_template(dialect, prompt, tokens, schemas)
    form = dialect.reasoning
    markers = (*(form.markers if form else ()), *(dialect.calls.markers if schemas else ()))
    text = _decode(dialect, tokens, markers)
    reasoning, content = _split_off_reasoning(form, prompt, text) if form else ("", text)
    calls, content = read_calls(dialect.calls, content, schemas) if schemas else ([], content)
    if form:
        content = _without_markup(form, content, has_reasoned=bool(reasoning), prompt=prompt)
    if schemas and not calls and not content.strip():  # A model may call a tool without ending its reasoning.
        calls, around = read_calls(dialect.calls, reasoning, schemas)
        reasoning = around.rstrip()
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    return _assistant_message(reasoning, content, functions)


def _decode(dialect: Dialect, tokens: Sequence[int], markers: Collection[str]) -> str:
    """Decode the tokens, leaving out every special token that is not one of `markers`."""
    special = dialect.special_tokens
    return dialect.tokenizer.decode([token for token in tokens if token not in special or special[token] in markers])


def _split_off_reasoning(form: ReasoningForm, prompt: str, text: str) -> tuple[str, str]:
    """Return the reasoning and the rest. If the reply is cut off while it reasons, there is no rest."""
    opening, closing = re.escape(form.opening), re.escape(form.closing)
    if prompt.rstrip().endswith(form.opening.rstrip()):
        text = form.opening + text
    elif prompt.rstrip().endswith(form.closing) and not form.framing:
        return "", text
    # After the start, <think> is ordinary text. Only gpt-oss may reason in any of its messages.
    anchor = "" if form.framing else r"\A\s*"
    pieces = re.split(rf"{anchor}{opening}\n*(.*?)(?:{closing}\n*|\Z)", text, flags=re.DOTALL)
    return "".join(thoughts.rstrip() for thoughts in pieces[1::2]), "".join(pieces[::2])


def _without_markup(form: ReasoningForm, content: str, has_reasoned: bool, prompt: str) -> str:
    """Remove the markup between the answer's parts, and any tags that the model is expected to put around it."""
    if form.answer_tags and (has_reasoned or "".join(form.answer_tags) in prompt):
        opening, closing = map(re.escape, form.answer_tags)
        if tagged := re.fullmatch(rf"\s*{opening}\n*(.*?)(?:{closing}\s*)?", content, re.DOTALL):
            return tagged[1].rstrip()
    return re.sub(form.framing, "", content) if form.framing else content


def _by_response_template(dialect: Dialect, prompt: str, tokens: Sequence[int], schemas: Schemas) -> Json:
    template_text = unescaped(dialect.response_template)
    markers = {token for token in dialect.added_tokens if token in template_text}
    tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    parser = dialect.tokenizer.get_response_parser(prefix=prompt, tools=tools)
    parser.feed(_decode(dialect, tokens, markers))
    parsed = parser.finalize()[0]
    functions = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
    if not all(function["name"] in schemas for function in functions):
        raise ValueError("the call does not name one of the tools")
    return _assistant_message(str(reasoning_of(parsed) or ""), str(parsed.get("content") or ""), functions)


def _assistant_message(reasoning: str, content: str, functions: list[Json]) -> Json:
    message: Json = {"role": "assistant", "content": content.rstrip() if functions else content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if functions:
        message["tool_calls"] = [
            {"id": f"call_{index}", "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
    return message
