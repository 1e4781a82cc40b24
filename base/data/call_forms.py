"""The forms in which model families generate tool calls and reasoning, and a parser for the calls.

Users choose a form by the name that vLLM gives its parser.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from .call_arguments import GEMMA_QUOTE, ArgumentsReader, Schema, read_gemma_object, read_glm_tags, read_qwen_tags

Schemas = Mapping[str, Schema]  # maps the name of each tool that may be called to its parameters
# This allows more than OpenAI does, so that MCP's names pass. None of these characters needs escaping in any form.
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"
# Every repetition in a pattern is bounded, because a stream holds text back for as long as a pattern might match it.
GAP = r"\s{0,16}"


class Call(NamedTuple):
    name: str
    arguments: str  # the text of a JSON object


@dataclass(frozen=True)
class CallForm:
    """How one model family formats its tool calls.

    We format and enforce calls as `trigger lead call (between call)* end`. Parsing is more lenient, and uses the
    patterns `opening`, `bare_opening` and `closing`. An opening pattern ends where the JSON of the calls begins. If it
    matches the group `name`, only the arguments follow, either in JSON or in the syntax of `read_own_syntax`.
    """

    triggers: tuple[str, ...]  # We format calls with the first one.
    lead: str
    call: str  # has the placeholders NAME and ARGUMENTS
    between: str | None  # is None if a message can hold only one call
    end: str
    opening: str  # may match anywhere in the answer
    bare_opening: str | None = None  # counts only at the start of the answer, since it could be ordinary text
    closing: str = ""  # is skipped if it follows the JSON
    markers: tuple[str, ...] = ()  # the parts of this form that a tokenizer may have as single tokens
    follows_text: bool = True  # whether the trigger may come after some text
    # Such a syntax cannot express every schema, so a grammar always enforces JSON.
    read_own_syntax: ArgumentsReader | None = None

    def around_arguments(self, name: str) -> tuple[str, str]:
        before, _, after = self.call.partition("ARGUMENTS")
        return before.replace("NAME", name), after

    def format(self, calls: Iterable[Call]) -> str:
        texts = [call.arguments.join(self.around_arguments(call.name)) for call in calls]
        return self.triggers[0] + self.lead + (self.between or "").join(texts) + self.end

    @property
    def any_opening(self) -> re.Pattern[str]:
        return re.compile("|".join(filter(None, (self.opening, self.bare_opening))))


@dataclass(frozen=True)
class ReasoningForm:
    """How a model marks its reasoning. A reply is `(opening reasoning closing next_header)? answer_header answer`."""

    opening: str
    closing: str
    markers: tuple[str, ...]
    # These two are used only by gpt-oss, whose reply is a series of messages.
    next_header: str = ""
    answer_header: str = ""
    # This matches markup between the answer's parts, which is dropped. A model that has it may reason more than once.
    framing: str | None = None
    answer_tags: tuple[str, str] | None = None  # The model may put these around an answer that follows reasoning.


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_BEFORE_JSON = r"(?=[{\[])"

# Qwen3.5 and Qwen3-Coder use tags instead of JSON, and sometimes leave <tool_call> out.
HERMES = CallForm(
    triggers=("<tool_call>",),
    lead="\n",
    call=_JSON_CALL,
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    opening=rf"<tool_call>{GAP}{_BEFORE_JSON}|(?:<tool_call>{GAP})?<function=(?P<name>{TOOL_NAME})>{GAP}(?=[<{{])",
    closing=rf"(?:{GAP}</function>)?(?:{GAP}</tool_call>)?",
    markers=("<tool_call>", "</tool_call>"),
    read_own_syntax=read_qwen_tags,
)
GLM = replace(
    HERMES,
    lead="",
    call="NAME\nARGUMENTS",
    between="\n</tool_call>\n<tool_call>",
    opening=rf"<tool_call>{GAP}(?P<name>{TOOL_NAME}){GAP}(?=<arg_key>|</tool_call>|\{{)",
    markers=(*HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    read_own_syntax=read_glm_tags,
)
GEMMA = CallForm(
    triggers=("<|tool_call>",),
    lead="call:",
    call="NAMEARGUMENTS",
    between="<tool_call|><|tool_call>call:",
    end="<tool_call|>",
    opening=rf"<\|tool_call>{GAP}call:{GAP}(?P<name>{TOOL_NAME}){GAP}(?=[{{(])",
    closing=rf"{GAP}<tool_call\|>",
    markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    read_own_syntax=read_gemma_object,
)
GRANITE = CallForm(
    triggers=("<|tool_call|>", "<tool_call>"),
    lead="[",
    call=_JSON_CALL,
    between=", ",
    end="]",
    opening=rf"(?:<\|tool_call\|>|<tool_call>){GAP}{_BEFORE_JSON}",
    bare_opening=rf'(?=\[{GAP}\{{{GAP}"(?:name|arguments)")',
    closing=rf"{GAP}</tool_call>",
    markers=("<|tool_call|>", "<tool_call>"),
)
LLAMA = CallForm(
    triggers=('{"name":', '<|python_tag|>{"name":'),
    lead=" ",
    call='"NAME", "parameters": ARGUMENTS}',
    between=None,
    end="",
    opening=rf"<\|python_tag\|>{GAP}{_BEFORE_JSON}",
    bare_opening=rf'(?=\{{{GAP}"(?:name|type)")',
    closing=rf"{GAP};",
    markers=("<|python_tag|>",),
    follows_text=False,
)
MISTRAL = CallForm(
    triggers=("[TOOL_CALLS]",),
    lead="[",
    call=_JSON_CALL,
    between=", ",
    end="]",
    opening=rf"\[TOOL_CALLS\]{GAP}(?:(?P<name>{TOOL_NAME})(?:\[CALL_ID\]\w{{1,64}})?(?:\[ARGS\])?{GAP})?{_BEFORE_JSON}",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
MISTRAL_WITH_ARGS = replace(MISTRAL, lead="", call="NAME[ARGS]ARGUMENTS", between="[TOOL_CALLS]", end="")

_CHANNEL, _JSON_HINT = r"(?:<\|channel\|>\w{1,16})?", r" ?(?:<\|constrain\|>)?\w{0,16}"
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
HARMONY = CallForm(
    triggers=("<|channel|>commentary to=functions.",),
    lead="",
    call="NAME <|constrain|>json<|message|>ARGUMENTS",
    between=None,
    end="",  # The call ends with <|call|>, which is an EOS token.
    opening=rf"{_CHANNEL} to=functions\.(?P<name>{TOOL_NAME}){_CHANNEL}{_JSON_HINT}<\|message\|>{GAP}",
    closing=r"(?:<\|end\|>)?<\|start\|>assistant|<\|end\|>",
    markers=_HARMONY_MARKERS,
    follows_text=False,
)

THINK = ReasoningForm("<think>", "</think>", ("<think>", "</think>"))
MISTRAL_THINK = ReasoningForm("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
GEMMA_THOUGHT = ReasoningForm("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), framing=r"<channel\|>")
GRANITE_PHRASES = ReasoningForm("Here is my thought process:", "Here is my response:", ())  # Granite 3.2
GRANITE_THINK = replace(THINK, answer_tags=("<response>", "</response>"))  # Granite 3.3
HARMONY_ANALYSIS = ReasoningForm(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    markers=_HARMONY_MARKERS,
    next_header="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
    framing=rf"<\|start\|>assistant|<\|channel\|>(?:final|commentary){_JSON_HINT}<\|message\|>|<\|end\|>",
)

TOOL_CALL_PARSERS = {
    "hermes": HERMES, "qwen3_coder": HERMES, "qwen3_xml": HERMES, "granite4": HERMES, "granite": GRANITE,
    "llama3_json": LLAMA, "llama4_json": LLAMA, "mistral": MISTRAL, "openai": HARMONY, "gemma4": GEMMA, "glm45": GLM,
    "glm47": GLM,
}  # fmt: skip
REASONING_PARSERS = {
    "deepseek_r1": THINK, "deepseek_v3": THINK, "qwen3": THINK, "glm45": THINK, "glm47": THINK,
    "mistral": MISTRAL_THINK, "openai_gptoss": HARMONY_ANALYSIS, "gemma4": GEMMA_THOUGHT, "granite": GRANITE_PHRASES,
    "none": None,
}  # fmt: skip


def json_after(marker: str) -> CallForm:
    """Return a form to enforce when all we know about a model is the token that starts its calls."""
    opening = re.escape(marker)
    return CallForm((marker,), "", _JSON_CALL, marker, "", opening, markers=(marker,))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else as_json(arguments)


def function_of(item: Any) -> Any:
    """Return the object that holds the name of a tool or a call: either its `function` field or the item itself."""
    if not isinstance(item, Mapping):
        return {}
    return item["function"] if isinstance(item.get("function"), Mapping) else item


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)
_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*:\s*')


def read_calls(form: CallForm, text: str, schemas: Schemas) -> tuple[list[Call], str]:
    """Return the tool calls in `text`, and the text around them.

    Everything from the first malformed call onwards counts as text, because what looks like a later call may be
    quoted inside the malformed one.
    """
    calls: list[Call] = []
    around, position = "", 0
    while opened := form.any_opening.search(text, position):
        try:
            found, end = _read_one_opening(form, opened, schemas)
        except (ValueError, RecursionError):
            break
        if not found or any(call.name not in schemas for call in found):
            break
        calls += found
        around += text[position : opened.start()]
        closed = re.compile(form.closing).match(text, end)
        position = closed.end() if closed else end
    return calls, around + text[position:]


def _read_one_opening(form: CallForm, opened: re.Match[str], schemas: Schemas) -> tuple[list[Call], int]:
    """Return the calls that follow one opening, and the position at which they end."""
    text, start, name = opened.string, opened.end(), opened.groupdict().get("name")
    try:
        value, end = _DECODER.raw_decode(text, start)
    except ValueError:
        if not (name and form.read_own_syntax):
            raise
        arguments, end = form.read_own_syntax(text, start, schemas.get(name, {}))
        return [Call(name, as_json(arguments))], end
    if name:
        return [Call(name, object_text(value, text[start:end]))], end
    return list(_named_in_json(value if isinstance(value, list) else [value], text[start:end])), end


def _named_in_json(items: list[Any], text: str) -> Iterator[Call]:
    """Yield the calls in `items`, with arguments copied from their source `text` so that no number is rounded."""
    position = 0
    for item in items:
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            raise ValueError("the call has no name")
        if item.keys() <= {"name", "type", "id"}:
            yield Call(item["name"], "{}")
            continue
        if not (key := _ARGUMENTS_KEY.search(text, position)):
            raise ValueError("the call has other keys but no arguments")
        arguments, position = _DECODER.raw_decode(text, key.end())
        if arguments != item.get("arguments", item.get("parameters")):
            raise ValueError("the arguments key belongs to an inner object")
        yield Call(item["name"], object_text(arguments, text[key.end() : position]))


def object_text(arguments: Any, spelling: str) -> str:
    """Return the text of the arguments' JSON object. Some models wrap it in a string, as OpenAI's API does."""
    if isinstance(arguments, str):
        arguments, spelling = _DECODER.decode(arguments), arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return spelling
