"""The grammar of a whole chat reply: free reasoning, then an answer or tool calls. It is in llguidance's Lark.

For a named tool on Qwen3, with <...> for the tokens that are written as their ids:

    start: (<think> (reply_thoughts | REPLY_TEXT? </think>) /\\n{1,4}/?)?
           <tool_call> "\\n" reply_call "\\n" </tool_call>
    REPLY_TEXT: /(?s:.*)/
    reply_thoughts[lazy]: REPLY_TEXT "</think>"
    reply_call: "{\\"name\\": \\"weather\\", \\"arguments\\": " reply_arguments_0 "}"
    reply_arguments_0: %json {...} // weather

A marker counts whether it is one token or spelled out in several, as it does for the parser.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ....base.data.call_forms import GAP, TOOL_NAME, Schemas, as_json
from ....base.data.dialect import Dialect
from ...grammar.spec import grammar_text

Spec = Mapping[str, Any]  # a value of SamplingParams.structured_outputs
Reasoning = Literal["may begin", "has begun", "is over"]  # at the end of the prompt
_START_RULE = re.compile(r"^[ \t]*\??start\b", re.MULTILINE)

_ERROR_POSITION = re.compile(r"at (?P<line>\d+)\(\d+\): ")
_ARGUMENTS_RULE = re.compile(rf"reply_arguments_\d+: .* // (?P<tool>{TOOL_NAME})")


class ReplyGrammar:
    """Collects rules. Its methods return expressions. Our names begin with "reply", to stay clear of a user's own."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._form = dialect, dialect.calls
        self._rules: list[str] = []  # a user's own grammar comes first, and so keeps its line numbers
        markers = {*dialect.calls.markers, *(dialect.reasoning.markers if dialect.reasoning else ())}
        self._tokens = {marker: dialect.added_tokens[marker] for marker in markers if marker in dialect.added_tokens}

    def whole(self, reasoning: Reasoning, answers: list[str]) -> Spec:
        """A reply that, after any reasoning, is one of `answers`."""
        start = f"start: {self._reasoning(reasoning)} {_one_of(answers)}"
        return {"grammar": "\n".join([*self._rules, "REPLY_TEXT: /(?s:.*)/", start])}

    def answer(self, spec: Spec | None, is_continued: bool) -> str:
        """Content that follows `spec`, or any. A continued message already has its header."""
        form = self._dialect.reasoning
        header = self._literal(form.answer_header) if form and not is_continued else ""
        return f"{header} {'REPLY_TEXT' if spec is None else self._embed('reply_answer', spec)}"

    def any_trigger(self) -> str:
        return _one_of(map(self._literal, self._form.triggers))

    def marked_trigger(self) -> str:
        """One that a JSON answer cannot be mistaken for."""
        return _one_of(self._literal(text) for text in self._form.triggers if text.startswith(self._form.markers))

    def text_up_to_trigger(self) -> str:
        """Text, which turns into a call as soon as it spells a trigger."""
        text = "REPLY_TEXT" if self._form.follows_text else f"/{GAP}/"
        triggers = enumerate(self._form.triggers)
        return _one_of(self._up_to(f"reply_opening_{index}", text, trigger) for index, trigger in triggers)

    def calls(self, schemas: Schemas, parallel: bool) -> str:
        """What follows the trigger."""
        form, options = self._form, []
        for index, (name, schema) in enumerate(schemas.items()):
            before, after = form.around_arguments(name)
            arguments = self._embed(f"reply_arguments_{index}", {"json": schema})
            self._rules[-1] += f" // {name}"
            options.append(f"{self._literal(before)} {arguments} {self._literal(after)}")
        self._rules.append(f"reply_call: {' | '.join(options)}")
        more = f"({self._literal(form.between)} reply_call)*" if parallel and form.between else ""
        return f"{self._literal(form.lead)} reply_call {more} {self._literal(form.end)}"

    def _reasoning(self, state: Reasoning) -> str:
        form = self._dialect.reasoning
        if form is None or state == "is over":
            return ""
        gap = self._literal(form.next_header) if form.next_header else r"/\n{1,4}/?"
        rest = f"{self._up_to('reply_thoughts', 'REPLY_TEXT', form.closing)} {gap}"
        return rest if state == "has begun" else f"({self._literal(form.opening)} {rest})?"

    def _up_to(self, rule: str, text: str, marker: str) -> str:
        """`text` and its first `marker`. A lazy rule ends at its first match, and wins over text that could go on."""
        self._rules.append(f"{rule}[lazy]: {text} {as_json(marker)}")
        has_token = any(token in marker for token in self._tokens)
        return f"({rule} | {text}? {self._literal(marker)})" if has_token else rule

    def _embed(self, rule: str, spec: Spec) -> str:
        self._rules.append(_START_RULE.sub(rule, grammar_text(spec), count=1))
        return rule

    def _literal(self, text: str) -> str:
        """Exactly `text`, with the tokens of the markers in it."""
        parts = re.split(f"({'|'.join(map(re.escape, self._tokens))})", text) if self._tokens else [text]
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else as_json(part) for part in parts if part
        )


def with_tool_named(error: str, spec: Spec) -> str:
    """llguidance places an error by its line, which tells a client nothing about a grammar that we wrote."""
    if not (position := _ERROR_POSITION.search(error)):
        return error
    lines = dict(enumerate(spec.get("grammar", "").split("\n"), 1))
    rule = _ARGUMENTS_RULE.fullmatch(lines.get(int(position["line"]), ""))
    return error.replace(position[0], f"in the parameters of tool {rule['tool']}: ", 1) if rule else error


def _one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"
