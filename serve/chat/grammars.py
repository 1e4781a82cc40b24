"""Builds the grammar of a whole chat reply, in llguidance's Lark: free reasoning, and then an answer or tool calls.

This is the grammar for a named tool on Qwen3. <...> stands for a token, which the real grammar gives by its id.

    start: (<think> (reply_thoughts | REPLY_TEXT? </think>) /\\n{1,4}/?)?
           <tool_call> "\\n" reply_call "\\n" </tool_call>
    REPLY_TEXT: /(?s:.*)/
    reply_thoughts[lazy]: REPLY_TEXT "</think>"
    reply_call: "{\\"name\\": \\"weather\\", \\"arguments\\": " reply_arguments_0 "}"
    reply_arguments_0: %json {...} // weather

As in the parser, a marker counts whether the model generates it as one token or spells it out in several.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ...base.data.call_forms import GAP, TOOL_NAME, Schemas, as_json
from ...base.data.dialect import Dialect
from ..grammar.spec import grammar_text

Spec = Mapping[str, Any]  # a value of SamplingParams.structured_outputs
ReasoningState = Literal["may begin", "has begun", "is over"]  # the state at the end of the prompt
_START_RULE = re.compile(r"^[ \t]*\??start\b", re.MULTILINE)

_ERROR_POSITION = re.compile(r"at (?P<line>\d+)\(\d+\): ")
_ARGUMENTS_RULE = re.compile(rf"reply_arguments_\d+: .* // (?P<tool>{TOOL_NAME})")


class ReplyGrammar:
    """Collects the rules of a grammar. Each method adds the rules that it needs, and returns a Lark expression.

    Our rules' names begin with "reply", so that they do not clash with those in a user's own grammar.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._form = dialect, dialect.calls
        self._rules: list[str] = []  # A user's own grammar comes first, so that it keeps its line numbers.
        markers = {*dialect.calls.markers, *(dialect.reasoning.markers if dialect.reasoning else ())}
        self._tokens = {marker: dialect.added_tokens[marker] for marker in markers if marker in dialect.added_tokens}

    def whole(self, reasoning: ReasoningState, answers: list[str]) -> Spec:
        """Return the finished grammar, for a reply that has any reasoning and then one of `answers`."""
        start = f"start: {self._reasoning(reasoning)} {_one_of(answers)}"
        return {"grammar": "\n".join([*self._rules, "REPLY_TEXT: /(?s:.*)/", start])}

    def answer(self, spec: Spec | None, is_continued: bool) -> str:
        """Match content that follows `spec`, or any content. A continued message already has its header."""
        form = self._dialect.reasoning
        header = self._literal(form.answer_header) if form and not is_continued else ""
        return f"{header} {'REPLY_TEXT' if spec is None else self._embed('reply_answer', spec)}"

    def any_trigger(self) -> str:
        return _one_of(map(self._literal, self._form.triggers))

    def marked_trigger(self) -> str:
        """Match only the triggers that start with a marker, which a JSON answer cannot be mistaken for."""
        return _one_of(self._literal(text) for text in self._form.triggers if text.startswith(self._form.markers))

    def text_up_to_trigger(self) -> str:
        """Match free text up to and including the first trigger."""
        text = "REPLY_TEXT" if self._form.follows_text else f"/{GAP}/"
        triggers = enumerate(self._form.triggers)
        return _one_of(self._up_to(f"reply_opening_{index}", text, trigger) for index, trigger in triggers)

    def calls(self, schemas: Schemas, parallel: bool) -> str:
        """Match the calls that follow a trigger."""
        form, options = self._form, []
        for index, (name, schema) in enumerate(schemas.items()):
            before, after = form.around_arguments(name)
            arguments = self._embed(f"reply_arguments_{index}", {"json": schema})
            self._rules[-1] += f" // {name}"
            options.append(f"{self._literal(before)} {arguments} {self._literal(after)}")
        self._rules.append(f"reply_call: {' | '.join(options)}")
        more = f"({self._literal(form.between)} reply_call)*" if parallel and form.between else ""
        return f"{self._literal(form.lead)} reply_call {more} {self._literal(form.end)}"

    def _reasoning(self, state: ReasoningState) -> str:
        form = self._dialect.reasoning
        if form is None or state == "is over":
            return ""
        gap = self._literal(form.next_header) if form.next_header else r"/\n{1,4}/?"
        rest = f"{self._up_to('reply_thoughts', 'REPLY_TEXT', form.closing)} {gap}"
        return rest if state == "has begun" else f"({self._literal(form.opening)} {rest})?"

    def _up_to(self, rule: str, text: str, marker: str) -> str:
        """Match `text` up to the first `marker`. The rule is lazy, so it ends there even if the text could go on."""
        self._rules.append(f"{rule}[lazy]: {text} {as_json(marker)}")
        has_token = any(token in marker for token in self._tokens)
        return f"({rule} | {text}? {self._literal(marker)})" if has_token else rule

    def _embed(self, rule: str, spec: Spec) -> str:
        self._rules.append(_START_RULE.sub(rule, grammar_text(spec), count=1))
        return rule

    def _literal(self, text: str) -> str:
        """Match exactly `text`, with each marker in it as its single token."""
        parts = re.split(f"({'|'.join(map(re.escape, self._tokens))})", text) if self._tokens else [text]
        return " ".join(
            f"<[{self._tokens[part]}]>" if part in self._tokens else as_json(part) for part in parts if part
        )


def with_tool_named(error: str, spec: Spec) -> str:
    """Replace the line number in llguidance's error with the tool's name, since the client never sees our grammar."""
    if not (position := _ERROR_POSITION.search(error)):
        return error
    lines = dict(enumerate(spec.get("grammar", "").split("\n"), 1))
    rule = _ARGUMENTS_RULE.fullmatch(lines.get(int(position["line"]), ""))
    return error.replace(position[0], f"in the parameters of tool {rule['tool']}: ", 1) if rule else error


def _one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"
