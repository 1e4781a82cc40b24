"""How model families spell tool calls and reasoning, under the names of vLLM's parsers."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"  # wider than OpenAI's rule, for MCP's names; no form needs to escape it
# Every repetition in a pattern is bounded, since a stream holds text back for as long as a pattern might match it.
GAP = r"\s{0,16}"


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class CallForm:
    """Calls are written, and enforced, as `trigger lead call (between call)* end`. They are read more leniently.

    A pattern for reading ends where the calls' JSON begins. If it has the group `name`, that JSON is the arguments
    alone. If it has the group `function`, the arguments are in <parameter> tags instead.
    """

    triggers: tuple[str, ...]  # the first is the one that we write
    lead: str
    call: str  # with NAME and ARGUMENTS
    between: str | None  # None: a message holds one call
    end: str
    opening: str  # a pattern that may come anywhere in the answer
    bare_opening: str | None = None  # one that counts only at the answer's start, since it could be ordinary text
    closing: str = ""  # one that is skipped if it follows the JSON
    markers: tuple[str, ...] = ()  # the parts of all the above that a tokenizer may have as tokens
    follows_text: bool = True  # whether the trigger may come after some text

    def around_arguments(self, name: str) -> tuple[str, str]:
        before, _, after = self.call.partition("ARGUMENTS")
        return before.replace("NAME", name), after

    def write(self, calls: Iterable[Call]) -> str:
        written = [call.arguments.join(self.around_arguments(call.name)) for call in calls]
        return self.triggers[0] + self.lead + (self.between or "").join(written) + self.end

    @property
    def any_opening(self) -> re.Pattern[str]:
        return re.compile("|".join(filter(None, (self.opening, self.bare_opening))))


@dataclass(frozen=True)
class ReasoningForm:
    """A reply is `(opening reasoning closing next_header)? answer_header answer`."""

    opening: str
    closing: str
    markers: tuple[str, ...]
    # Only for gpt-oss, whose reply is a series of messages.
    next_header: str = ""
    answer_header: str = ""
    framing: str | None = None  # a pattern for what stands between the answer's parts, and belongs to none


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_BEFORE_JSON = r"(?=[{\[])"

# Qwen3.5 and Qwen3-Coder put tags in place of the JSON. Tags cannot express every schema, so a grammar enforces JSON.
HERMES = CallForm(
    triggers=("<tool_call>",),
    lead="\n",
    call=_JSON_CALL,
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    opening=rf"<tool_call>{GAP}(?:{_BEFORE_JSON}|<function=(?P<function>{TOOL_NAME})>)",
    closing=rf"{GAP}</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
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
    end="",  # <|call|>, which is an EOS token
    opening=rf"{_CHANNEL} to=functions\.(?P<name>{TOOL_NAME}){_CHANNEL}{_JSON_HINT}<\|message\|>{GAP}",
    closing=r"(?:<\|end\|>)?<\|start\|>assistant|<\|end\|>",
    markers=_HARMONY_MARKERS,
    follows_text=False,
)

THINK = ReasoningForm("<think>", "</think>", ("<think>", "</think>"))
MISTRAL_THINK = ReasoningForm("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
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
    "llama3_json": LLAMA, "llama4_json": LLAMA, "mistral": MISTRAL, "openai": HARMONY,
}  # fmt: skip
REASONING_PARSERS = {
    "deepseek_r1": THINK, "deepseek_v3": THINK, "qwen3": THINK, "glm45": THINK, "mistral": MISTRAL_THINK,
    "openai_gptoss": HARMONY_ANALYSIS, "none": None,
}  # fmt: skip


def json_after(marker: str) -> CallForm:
    """The form to enforce on a model of which we know only the token that begins its calls."""
    opening = re.escape(marker)
    return CallForm((marker,), "", _JSON_CALL, marker, "", opening, markers=(marker,))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
