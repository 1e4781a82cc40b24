"""Decides from a chat request's tools and format which grammar constrains its replies, and how they are parsed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...base.data.call_arguments import Schema
from ...base.data.call_forms import Schemas
from ...base.data.dialect import Dialect, Json
from ...base.errors import UserError
from ..params import SamplingParams
from .grammars import ReplyGrammar, Spec
from .loose_schemas import LOOSENINGS, any_object
from .parser import AnswerTags, ParserConfig, ReplyStart, config_from_forms, config_from_response_template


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
        return self.required or bool(self.strict) or 0 < len(self.schemas) < len(self.shown)

    @property
    def choice(self) -> str:
        return "required" if self.required else "auto"

    def for_model(self, dialect: Dialect) -> Toolset:
        """Return this toolset, or an empty one if the model is not shown the tools."""
        return self if dialect.accepts_tools(self.choice) else Toolset()


class ReplyPlan(NamedTuple):
    params: SamplingParams  # with the grammar of the whole reply
    parser_config: ParserConfig | None  # is None if the whole reply is content
    looser_grammars: tuple[Spec, ...] = ()  # to try in turn if the first one does not compile


def plan_reply(
    dialect: Dialect, prompt: str, continued: str | None, tools: Toolset, params: SamplingParams
) -> ReplyPlan:
    """Plan a reply. `continued` is the final message if the reply continues it."""
    answer = params.structured_outputs
    start = _reply_start(dialect, prompt, continued)
    if answer is not None:  # A constrained answer is exactly what the client asked for, so no tags are taken off it.
        start = start._replace(answer_tags="are text")
    grammars = _grammars(dialect, start, continued, tools, answer)
    config: ParserConfig | None
    if dialect.response_template and not grammars:
        config = config_from_response_template(dialect, tools.schemas, tools.parallel, prompt)
    else:
        config = config_from_forms(dialect, tools.schemas, tools.parallel, start, is_enforced=bool(grammars))
    if grammars:
        params = replace(params, structured_outputs=grammars[0])
    if config:
        reasoning_end = (dialect.reasoning.closing,) if dialect.reasoning else ()
        config = replace(config, markup=(*dialect.calls.markers, *reasoning_end))
    return ReplyPlan(params, config, tuple(grammars[1:]))


def _reply_start(dialect: Dialect, prompt: str, continued: str | None) -> ReplyStart:
    """Find out where the prompt leaves the reasoning. A template may open it, or turn it off by also closing it."""
    form = dialect.reasoning
    if form is None:
        return ReplyStart("is over", continued or "")
    tags: AnswerTags = "are text"
    if form.answer_tags:  # With thinking on, Granite's template tells the model to use them.
        tags = "are expected" if "".join(form.answer_tags) in prompt else "may follow reasoning"
    if not continued:
        ending = prompt.rstrip()
        if ending.endswith(form.opening.rstrip()):
            return ReplyStart("has begun", "", tags)
        is_over = ending.endswith((form.closing, form.answer_header or form.closing))
        return ReplyStart("is over" if is_over else "may begin", "", tags)
    if not continued.lstrip().startswith(form.opening):
        return ReplyStart("is over", continued)
    _, is_closed, answer = continued.partition(form.closing)
    if not is_closed:
        return ReplyStart("has begun", "", tags)
    if form.answer_tags and answer.lstrip().startswith(form.answer_tags[0]):
        return ReplyStart("is over", answer.partition(form.answer_tags[0])[2].lstrip("\n"), "are open")
    expects_tags = form.answer_tags and not answer.strip()
    return ReplyStart("is over", answer.lstrip("\n"), "are expected" if expects_tags else "are text")


def _grammars(
    dialect: Dialect, start: ReplyStart, continued: str | None, tools: Toolset, answer: Spec | None
) -> list[Spec]:
    """Return the reply's grammar followed by ever looser ones, or nothing if the reply is unconstrained."""
    if answer is None and not tools.is_enforced:
        return []
    if answer is not None and answer.get("prefix"):
        raise UserError("structured_outputs cannot have a prefix in a chat. Use continue_final_message instead.")
    if answer is not None and answer.get("after") is not None:  # The client says where its grammar begins.
        if tools.schemas:
            raise UserError("structured_outputs cannot have a marker together with tools. Leave one of them out.")
        return [_going_on_from(continued, answer)]
    if answer is not None and dialect.reasoning is None and not tools.schemas:
        return [_going_on_from(continued, answer)]

    def grammar_with(loosened: Callable[[Schema], Schema]) -> Spec:
        schemas = {name: schema if name in tools.strict else loosened(schema) for name, schema in tools.schemas.items()}
        whole = _grammar(dialect, start, continued is not None, replace(tools, schemas=schemas), answer)
        return _going_on_from(start.answer, whole)

    grammars: list[Spec] = []
    for loosened in LOOSENINGS if tools.required and tools.schemas.keys() - tools.strict else ():
        with contextlib.suppress(UserError):  # If the fault is not in a loosened schema, it is raised again below.
            if (grammar := grammar_with(loosened)) not in grammars:
                grammars.append(grammar)
    return grammars or [grammar_with(any_object)]


def _going_on_from(text: str | None, spec: Spec) -> Spec:
    return {**spec, "prefix": text} if text else spec


def _grammar(dialect: Dialect, start: ReplyStart, is_continued: bool, tools: Toolset, answer: Spec | None) -> Spec:
    grammar, answers = ReplyGrammar(dialect), []
    if not tools.required:
        answers.append(grammar.answer(answer, is_continued))
    if tools.schemas:
        if tools.required:
            opening = grammar.any_trigger()
        else:
            opening = grammar.text_up_to_trigger() if answer is None else grammar.marked_trigger()
        answers.append(f"{opening} {grammar.calls(tools.schemas, tools.parallel)}")
    return grammar.whole(start.reasoning, answers)
