"""What one model knows of tools and reasoning, found out by rendering sample conversations with its template."""

from __future__ import annotations

import logging
import re
from typing import Any, NamedTuple

from ..errors import UserError
from . import call_forms as forms
from .call_forms import CallForm, ReasoningForm
from .call_parsing import read_calls
from .chat import REASONING_FIELDS, render_chat

logger = logging.getLogger(__name__)
Json = dict[str, Any]

_TOOL, _SYSTEM, _QUESTION = "sample_tool", "sample-system", "sample-question"
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}, "required": ["text"]}
_TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "A sample.", "parameters": _SCHEMA}}]
# Forms that could be mistaken for a part of another come after it.
_CALL_FORMS = (forms.HARMONY, forms.MISTRAL, forms.HERMES, forms.GRANITE, forms.LLAMA)
_REASONING_FORMS = (forms.HARMONY_ANALYSIS, forms.THINK, forms.MISTRAL_THINK)


class TemplateShows(NamedTuple):
    """What a chat template puts into the prompt. The rest it drops or refuses."""

    system: bool
    tools: bool
    calls: bool
    parallel_calls: bool
    results: bool


class Dialect:
    """The flags are vLLM's. Without a parser's name, the tokenizer's response template or its chat template decides."""

    def __init__(
        self,
        tokenizer: Any,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        enable_auto_tool_choice: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.added_tokens: dict[str, int] = tokenizer.get_added_vocab()
        self.special_tokens = {
            token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special
        }
        self.shows = self._probe()
        self.response_template = None if tool_call_parser or reasoning_parser else self._own_response_template()
        # Whether tool_choice "auto" offers tools. If not, such a request is answered as if it had none.
        self.offers_tools = self.shows.tools or enable_auto_tool_choice or tool_call_parser is not None

        found = forms.TOOL_CALL_PARSERS[tool_call_parser] if tool_call_parser else self._find_call_form()
        self._guesses_calls = found is None and self.shows.tools
        self.calls = found or forms.HERMES
        if self.calls is forms.MISTRAL and "[ARGS]" in self.added_tokens:
            self.calls = forms.MISTRAL_WITH_ARGS
        self.reasoning = forms.REASONING_PARSERS[reasoning_parser] if reasoning_parser else self._find_reasoning_form()

    def log_limits(self) -> None:
        if self.tokenizer.chat_template and not self.offers_tools:
            logger.info(
                "The chat template knows no tools, so they are left out unless tool_choice demands a call. "
                "--enable-auto-tool-choice offers them always."
            )
        elif self._guesses_calls and self.response_template is None:
            logger.warning(
                "warning: this model spells tool calls in no known form, so they may come back as text. "
                "tool_choice 'required' works regardless. --tool-call-parser chooses a form."
            )

    def _probe(self) -> TemplateShows:
        question = {"role": "user", "content": _QUESTION}
        one_call, two_calls = self._render(_sample_history(1), _TOOLS), self._render(_sample_history(2), _TOOLS)
        shows_tools = _TOOL in self._render([question], _TOOLS)
        return TemplateShows(
            system=_SYSTEM in self._render([{"role": "system", "content": _SYSTEM}, question]),
            tools=shows_tools,
            calls="argument-0" in one_call,
            parallel_calls="argument-1" in two_calls,
            # A template that prints any role would print "tool" too, for a model that has never seen it.
            results="result-0" in one_call and (shows_tools or "argument-0" in one_call),
        )

    def _render(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        try:
            return render_chat(self.tokenizer, messages, tools=tools)
        except UserError:
            return ""

    def _own_response_template(self) -> Json | None:
        if (template := getattr(self.tokenizer, "response_template", None)) is None:
            return None
        try:
            self.tokenizer.get_response_parser(prefix="")
        except ValueError as error:  # it may be written for a later transformers
            logger.warning("warning: the tokenizer's response template is not used: %s", error)
            return None
        return template

    def _find_call_form(self) -> CallForm | None:
        """The one that reads the template's own call back; else one whose trigger the template tells the model of."""
        prompt = self._render(_sample_history(1), _TOOLS)
        after_question = prompt.partition(_QUESTION)[2]
        for form in _CALL_FORMS:
            starts = [opened.start() for opened in form.any_opening.finditer(after_question)]
            if any(read_calls(form, after_question[start:], {_TOOL: _SCHEMA})[0] for start in starts):
                return form
        if marker := self._first_token_of(self._own_field("tool_calls")):
            return forms.json_after(marker)
        if self.shows.calls:
            return None
        return next((form for form in _CALL_FORMS if form.triggers[0] in prompt), None)

    def _find_reasoning_form(self) -> ReasoningForm | None:
        source = str(self.tokenizer.chat_template)
        for form in _REASONING_FORMS:
            if form.opening in source or form.opening in self.added_tokens or self.calls.markers == form.markers:
                return form
        own = self._own_field(*REASONING_FIELDS)
        opening, closing = own.get("open"), own.get("close")
        if not (isinstance(opening, str) and isinstance(closing, str)):
            return None
        markers = tuple(token for token in self.added_tokens if token in opening + closing)
        return ReasoningForm(opening, closing, markers)

    def _own_field(self, *names: str) -> Json:
        fields = self.response_template["fields"] if self.response_template else {}
        return next((fields[name] for name in names if name in fields), {})

    def _first_token_of(self, field: Json) -> str | None:
        """The first added token in what opens a field of the response template."""
        opening = spelled_out(field.get("open") or field.get("open_pattern"))
        return min((token for token in self.added_tokens if token in opening), key=opening.index, default=None)


def spelled_out(part_of_template: Any) -> str:
    """A response template's literals and patterns without their escapes, as a text in which to look for tokens."""
    return re.sub(r"\\+", "", str(part_of_template))


def _sample_history(count: int) -> list[Json]:
    ids = [f"sampleid{index}" for index in range(count)]  # Mistral's templates want nine letters and digits
    calls = [
        {"id": call_id, "type": "function", "function": {"name": _TOOL, "arguments": {"text": f"argument-{index}"}}}
        for index, call_id in enumerate(ids)
    ]
    results = [
        {"role": "tool", "tool_call_id": call_id, "name": _TOOL, "content": f"result-{index}"}
        for index, call_id in enumerate(ids)
    ]
    return [{"role": "user", "content": _QUESTION}, {"role": "assistant", "tool_calls": calls}, *results]
