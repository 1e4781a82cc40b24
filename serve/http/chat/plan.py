"""From a chat request's tools and format to its prompt, its grammar and the way to parse its replies."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....base.data.call_forms import Schemas
from ....base.data.dialect import Dialect
from ....base.errors import UserError
from .grammars import Reasoning, ReplyGrammar, Spec
from .parser import Outline
from .response_templates import outline_of_forms, outline_of_response_template

Json = dict[str, Any]


@dataclass(frozen=True)
class Toolset:
    """The default is a request without tools."""

    shown: list[Json] = field(default_factory=list)  # in the prompt, in OpenAI's shape
    schemas: Schemas = field(default_factory=dict)  # of those that may be called
    strict: frozenset[str] = frozenset()  # their names, if their arguments must follow their schemas
    required: bool = False  # whether the reply must be a call
    parallel: bool = True

    @property
    def is_enforced(self) -> bool:
        return self.required or bool(self.strict)

    @property
    def choice(self) -> str:
        return "required" if self.required else "auto"

    def for_model(self, dialect: Dialect) -> Toolset:
        """Return this toolset, or an empty one if the model is not shown the tools."""
        return self if dialect.accepts_tools(self.choice) else Toolset()


class ReplyPlan(NamedTuple):
    constraint: Spec | None
    outline: Outline | None  # None: the whole reply is content


def plan_reply(dialect: Dialect, prompt: str, continued: str | None, tools: Toolset, answer: Spec | None) -> ReplyPlan:
    """`continued` is the final message, if the reply goes on with it. `answer` constrains the content."""
    reasoning = _reasoning_after(dialect, prompt, continued)
    constraint = _constraint(dialect, reasoning, continued is not None, tools, answer)
    if dialect.response_template and constraint is None:
        return ReplyPlan(None, outline_of_response_template(dialect, tools.schemas, tools.parallel, prompt))
    outline = outline_of_forms(dialect, tools.schemas, tools.parallel, reasoning, is_enforced=constraint is not None)
    return ReplyPlan(constraint, outline)


def _reasoning_after(dialect: Dialect, prompt: str, continued: str | None) -> Reasoning:
    """A template may open the reasoning itself, or switch it off by opening and closing it."""
    form = dialect.reasoning
    if form is None:
        return "is over"
    if continued:
        is_open = continued.lstrip().startswith(form.opening) and form.closing not in continued
        return "has begun" if is_open else "is over"
    ending = prompt.rstrip()
    if ending.endswith(form.opening.rstrip()):
        return "has begun"
    return "is over" if ending.endswith((form.closing, form.answer_header or form.closing)) else "may begin"


def _constraint(
    dialect: Dialect, reasoning: Reasoning, is_continued: bool, tools: Toolset, answer: Spec | None
) -> Spec | None:
    if answer is None and not tools.is_enforced:
        return None
    if answer is not None and answer.get("after") is not None:  # the client says itself where its grammar begins
        if tools.schemas:
            raise UserError("structured_outputs cannot have a marker together with tools. Leave one of them out.")
        return answer
    if dialect.reasoning is None and not tools.schemas:
        return answer
    grammar, answers = ReplyGrammar(dialect), []
    if not tools.required:
        answers.append(grammar.answer(answer, is_continued))
    if tools.schemas:
        enforced = {
            name: schema if tools.required or name in tools.strict else {"type": "object"}
            for name, schema in tools.schemas.items()
        }
        if tools.required:
            opening = grammar.any_trigger()
        else:
            opening = grammar.text_up_to_trigger() if answer is None else grammar.marked_trigger()
        answers.append(f"{opening} {grammar.calls(enforced, tools.parallel)}")
    return grammar.whole(reasoning, answers)
