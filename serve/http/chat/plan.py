"""Decides from a chat request's tools and format which grammar constrains its replies, and how they are parsed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ....base.data.call_forms import Schemas
from ....base.data.dialect import Dialect, Json
from ....base.errors import UserError
from .grammars import ReasoningState, ReplyGrammar, Spec
from .parser import ParserConfig, config_from_forms, config_from_response_template


@dataclass(frozen=True)
class Toolset:
    """A request's tools, and what it demands of them. The defaults describe a request without tools."""

    shown: list[Json] = field(default_factory=list)  # the tools for the prompt, in OpenAI's form
    schemas: Schemas = field(default_factory=dict)  # the parameters of the tools that may be called
    strict: frozenset[str] = frozenset()  # the names of the tools whose arguments must follow their schemas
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
    parser_config: ParserConfig | None  # is None if the whole reply is content


def plan_reply(dialect: Dialect, prompt: str, continued: str | None, tools: Toolset, answer: Spec | None) -> ReplyPlan:
    """Plan a reply. `continued` is the final message if the reply continues it, and `answer` constrains the content."""
    reasoning = _reasoning_after(dialect, prompt, continued)
    constraint = _constraint(dialect, reasoning, continued is not None, tools, answer)
    if dialect.response_template and constraint is None:
        return ReplyPlan(None, config_from_response_template(dialect, tools.schemas, tools.parallel, prompt))
    parser_config = config_from_forms(
        dialect, tools.schemas, tools.parallel, reasoning, is_enforced=constraint is not None
    )
    return ReplyPlan(constraint, parser_config)


def _reasoning_after(dialect: Dialect, prompt: str, continued: str | None) -> ReasoningState:
    """Find out where the prompt leaves the reasoning. A template may open it, or turn it off by also closing it."""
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
    dialect: Dialect, reasoning: ReasoningState, is_continued: bool, tools: Toolset, answer: Spec | None
) -> Spec | None:
    if answer is None and not tools.is_enforced:
        return None
    if answer is not None and answer.get("after") is not None:  # The client says where its grammar begins.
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
