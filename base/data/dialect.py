"""Applies a model's chat template, and finds out how it handles tools and reasoning by rendering samples with it."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import UserError, first_line
from . import call_forms as forms
from .call_forms import CallForm, ReasoningForm, read_calls

logger = logging.getLogger(__name__)
Json = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # Each client and template uses one of these.

_TOOL, _SYSTEM, _QUESTION = "sample_tool", "sample-system", "sample-question"
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}, "required": ["text"]}
_TOOLS = [{"type": "function", "function": {"name": _TOOL, "description": "A sample.", "parameters": _SCHEMA}}]
# The order matters: a form that could be mistaken for a part of another form is tried after that one.
_CALL_FORMS = (forms.HARMONY, forms.MISTRAL, forms.GEMMA, forms.HERMES, forms.GLM, forms.GRANITE, forms.LLAMA)
_REASONING_FORMS = (
    forms.HARMONY_ANALYSIS,
    forms.GEMMA_THOUGHT,
    forms.THINK,
    forms.MISTRAL_THINK,
    forms.GRANITE_PHRASES,
)


class TemplateShows(NamedTuple):
    """Which parts of a conversation the chat template puts into the prompt. It drops or refuses the others."""

    system: bool
    tools: bool
    calls: bool
    call_names: bool
    parallel_calls: bool
    results: bool


class Dialect:
    """How one model expects tools in its prompt, and how it formats calls and reasoning in its replies.

    The arguments mean the same as vLLM's flags of those names. If no parser is named, the forms are inferred from the
    tokenizer's response template or its chat template.
    """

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
        # If this is false, a request with tool_choice "auto" is answered as if it had no tools.
        self.offers_tools = self.shows.tools or enable_auto_tool_choice or tool_call_parser is not None

        found = forms.TOOL_CALL_PARSERS[tool_call_parser] if tool_call_parser else self._find_call_form()
        self._guesses_calls = found is None and self.shows.tools
        self.calls = found or forms.HERMES
        if self.calls is forms.MISTRAL and "[ARGS]" in self.added_tokens:
            self.calls = forms.MISTRAL_WITH_ARGS
        self.reasoning = forms.REASONING_PARSERS[reasoning_parser] if reasoning_parser else self._find_reasoning_form()
        if self.reasoning in (forms.THINK, forms.GRANITE_PHRASES) and "<response>" in str(tokenizer.chat_template):
            self.reasoning = forms.GRANITE_THINK
        self.knows_call_form = found in _CALL_FORMS

    def accepts_tools(self, tool_choice: Any) -> bool:
        """Return whether a request with this `tool_choice` has its tools shown to the model.

        Some clients offer tools in every chat. A model that knows no tools should simply answer them, unless the
        request demands a call.
        """
        if isinstance(tool_choice, Mapping) and isinstance(allowed := tool_choice.get("allowed_tools"), Mapping):
            tool_choice = allowed.get("mode")
        return self.offers_tools if tool_choice in ("auto", None) else tool_choice != "none"

    def log_limits(self) -> None:
        if self.tokenizer.chat_template and not self.offers_tools:
            logger.info(
                "The chat template does not support tools, so they are left out unless tool_choice demands a call. "
                "Add --enable-auto-tool-choice to offer them in every request."
            )
        elif self._guesses_calls and self.response_template is None:
            logger.warning(
                "warning: this model's format for tool calls is unknown, so its calls may come back as text. "
                "Choose a format with --tool-call-parser. Requests with tool_choice 'required' work either way."
            )

    def _probe(self) -> TemplateShows:
        question = {"role": "user", "content": _QUESTION}
        one_call, two_calls = self._render(_sample_history(1), _TOOLS), self._render(_sample_history(2), _TOOLS)
        shows_tools = _TOOL in self._render([question], _TOOLS)
        return TemplateShows(
            system=_SYSTEM in self._render([{"role": "system", "content": _SYSTEM}, question]),
            tools=shows_tools,
            calls="argument-0" in one_call,
            call_names=_TOOL in one_call.partition(_QUESTION)[2].partition("result-0")[0],
            parallel_calls="argument-1" in two_calls,
            # A template that prints any role also prints "tool", even if its model was never trained on that role.
            results="result-0" in one_call and (shows_tools or "argument-0" in one_call),
        )

    def _render(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        try:
            return apply_template(self.tokenizer, messages, tools, True, {})
        except UserError:
            return ""

    def _own_response_template(self) -> Json | None:
        if (template := getattr(self.tokenizer, "response_template", None)) is None:
            return None
        try:
            self.tokenizer.get_response_parser(prefix="")
        except ValueError as error:  # It may need a later version of transformers.
            logger.warning("warning: the tokenizer's response template is not used: %s", error)
            return None
        return template

    def _find_call_form(self) -> CallForm | None:
        """Return the form that parses the template's own sample call, or else one whose trigger the prompt mentions."""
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
            has_tokens = form is forms.GEMMA_THOUGHT and set(form.markers) <= self.added_tokens.keys()
            if has_tokens or form.opening in source or form.opening in self.added_tokens:
                return form
            if self.calls.markers == form.markers:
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
        """Return the first added token in the opening delimiter of a response template's field."""
        opening = unescaped(field.get("open") or field.get("open_pattern"))
        return min((token for token in self.added_tokens if token in opening), key=opening.index, default=None)


def default_dialect(tokenizer: Any) -> Dialect:
    """Return the dialect that a server uses if it is started without any flags for tools."""
    return _cached_dialect(tokenizer, str(tokenizer.chat_template))


@functools.lru_cache(4)
def _cached_dialect(tokenizer: Any, _chat_template: str) -> Dialect:
    """Probe the tokenizer's template once. The template is part of the cache's key, because it can be replaced."""
    return Dialect(tokenizer)


def apply_template(
    tokenizer: Any, messages: list[Json], tools: list[Json] | None, generation_prompt: bool, options: Mapping[str, Any]
) -> str:
    """Run the chat template on messages that `render_prompt` has prepared."""

    def render(converted: list[Json]) -> str:
        return tokenizer.apply_chat_template(
            converted, tools=tools, tokenize=False, add_generation_prompt=generation_prompt, **options
        )

    with_parsed_arguments = [_for_template(message, arguments_as_text=False) for message in messages]
    try:
        return render(with_parsed_arguments)
    except Exception as error:  # A template can raise anything.
        if isinstance(error, TypeError) and any("tool_calls" in message for message in messages):
            with contextlib.suppress(Exception):  # DeepSeek's templates concatenate the arguments with a string.
                return render([_for_template(message, arguments_as_text=True) for message in messages])
        raise UserError(f"the chat template refused the conversation: {first_line(error)}") from error


def _for_template(message: Json, arguments_as_text: bool) -> Json:
    """Copy the reasoning to every field that a template may read, and convert the arguments of any calls."""
    converted = {name: value for name, value in message.items() if name != "tool_calls"}
    if reasoning := message.get("reasoning_content"):
        converted |= dict.fromkeys(REASONING_FIELDS, reasoning)
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        arguments = forms.arguments_text(arguments) if arguments_as_text else _parsed_arguments(arguments)
        converted.setdefault("tool_calls", []).append(call | {"function": call["function"] | {"arguments": arguments}})
    return converted


def _parsed_arguments(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = json.loads(arguments.strip() or "{}", strict=False)
    except (ValueError, RecursionError):
        raise UserError(f"the arguments of a tool call are not valid JSON: {arguments!r:.80}") from None
    return {} if parsed is None else parsed


def unescaped(part_of_template: Any) -> str:
    """Return a response template's literals and patterns as text without escapes, in which tokens can be searched."""
    return re.sub(r"\\+", "", str(part_of_template))


def _sample_history(count: int) -> list[Json]:
    ids = [f"sampleid{index}" for index in range(count)]  # Mistral's templates require nine letters or digits.
    calls = [
        {"id": call_id, "type": "function", "function": {"name": _TOOL, "arguments": {"text": f"argument-{index}"}}}
        for index, call_id in enumerate(ids)
    ]
    results = [
        {"role": "tool", "tool_call_id": call_id, "name": _TOOL, "content": f"result-{index}"}
        for index, call_id in enumerate(ids)
    ]
    return [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
