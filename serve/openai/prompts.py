"""Turns a validated request body into requests for the engine. Long prompts are slow, so it runs off the event loop."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ...base.data.chat import encode, render_prompt
from ...base.data.dialect import Dialect
from ...base.data.row_requests import MAX_CHOICES, REPLY_FIELDS, RowRequest
from ...base.errors import UserError
from ..chat.grammars import Spec, with_tool_named
from ..chat.parser import ParserConfig, with_stops_on_content
from ..chat.plan import Toolset, plan_reply
from ..params import SamplingParams
from ..request import Request
from ..scheduling.detokenizer import Detokenizer
from ..scheduling.intake import Intake
from .bodies import MAX_TEXT_TOKENS, ChatBody, CompletionBody, GenerationBody, MessagesBody
from .errors import CONTEXT_OVERFLOW, ApiError
from .validation import check_json_limits

SLICE_CHARS = 2**15  # Tokenizing takes a few hundred bytes of memory per character.
MAX_PROMPT_LOGPROBS = 2**20  # per response, counting the alternatives
_GRAMMAR_SUBJECT = re.compile(r"structured_outputs(\['\w+'\])?")


class Echo(NamedTuple):
    """The text that is put before a reply if the request sets `echo`."""

    text: str
    token_lengths: list[int]  # the number of characters in each of the prompt's tokens


class EncodedBody(NamedTuple):
    """A request whose prompts are tokenized, but whose grammar is not compiled yet."""

    body: GenerationBody
    prompts: list[list[int]]
    params: SamplingParams
    echoes: list[Echo]  # one per prompt, or empty
    parser_config: ParserConfig | None
    looser_grammars: tuple[Spec, ...] = ()  # to try in turn if the one in `params` does not compile


class PromptEncoder:
    def __init__(self, intake: Intake, dialect: Dialect) -> None:
        self.dialect = dialect
        self.intake, self.tokenizer, self.max_model_len = intake, intake.source.tokenizer, intake.max_model_len
        self.max_text_tokens = max(self.max_model_len, MAX_TEXT_TOKENS)
        self._longest_token = _longest_token(self.tokenizer)
        # A client may set only template variables. apply_chat_template's own arguments could replace the template.
        self.reserved_template_names = {
            *inspect.signature(self.tokenizer.apply_chat_template).parameters,
            "messages",
            "tokenizer",
            "self",
        }
        encode(self.tokenizer, "a")  # The first call may change the tokenizer's settings, which is not thread-safe.

    def encode(self, text: str, add_special_tokens: bool, room: int) -> list[int]:
        """Tokenize `text`. A text that has far more than `room` tokens is refused without being tokenized whole."""
        if len(text) > self.max_model_len * self._longest_token or self._surely_exceeds(text, room):
            raise self._too_long(f"the prompt has {len(text)} characters")
        return encode(self.tokenizer, text, add_special_tokens)

    def _surely_exceeds(self, text: str, room: int) -> bool:
        """Count a long text's tokens slice by slice, and stop as soon as they exceed `room`."""
        if len(text) <= SLICE_CHARS or len(text.encode(errors="replace")) <= room:
            return False
        at_least = 0
        for start in range(0, len(text), SLICE_CHARS):
            tokens = encode(self.tokenizer, text[start : start + SLICE_CHARS], add_special_tokens=False)
            at_least += len(tokens) - 2 * self._longest_token  # A cut may split the token at either end.
            if at_least > room:
                return True
        return False

    def render(self, body: MessagesBody, tools: Toolset) -> str:
        for name in body.chat_template_kwargs.keys() & self.reserved_template_names:
            raise ApiError(400, f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        # Arguments given as JSON strings are about to be parsed, so they get the same limits as the body.
        arguments = [call.function.arguments for message in body.messages for call in message.tool_calls]
        if in_strings := "".join(text for text in arguments if isinstance(text, str)):
            check_json_limits(in_strings.encode())
        opens_turn = body.add_generation_prompt
        if opens_turn is None:
            opens_turn = not body.continue_final_message
        return render_prompt(
            self.dialect,
            [message.for_template() for message in body.messages],
            tools=tools.shown,
            tool_choice=tools.choice,
            add_generation_prompt=opens_turn,
            options=body.template_options(),
        )

    def encode_body(self, body: GenerationBody, cache_salt: str | None) -> EncodedBody:
        with _grammar_errors_named(body):
            params = body.sampling_params(cache_salt)
            if isinstance(body, ChatBody):
                encoded = self._encode_chat(body, params)
            else:
                encoded = self._encode_prompts(body, params)
        if params.prompt_logprobs is not None:
            count = sum(map(len, encoded.prompts)) * body.n * (1 + params.prompt_logprobs)
            if count > MAX_PROMPT_LOGPROBS:
                message = f"the prompts would have {count} logprobs, and the limit is {MAX_PROMPT_LOGPROBS}."
                raise ApiError(400, f"{message} Ask for fewer alternatives, or send fewer prompts.", "prompt_logprobs")
        return encoded

    def with_tokens(self, body: ChatBody | CompletionBody, tokens: list[int], params: SamplingParams) -> EncodedBody:
        """Encode a body whose prompt the caller has already rendered and tokenized."""
        if isinstance(body, CompletionBody):
            return EncodedBody(body, [tokens], params, [], None)
        with _grammar_errors_named(body):
            tools = body.toolset().for_model(self.dialect)
            return self._planned(body, params, tools, self.tokenizer.decode(tokens), tokens)

    def _encode_chat(self, body: ChatBody, params: SamplingParams) -> EncodedBody:
        tools = body.toolset().for_model(self.dialect)
        text = self.render(body, tools)
        return self._planned(body, params, tools, text, self._tokens(body, text))

    def _planned(
        self, body: ChatBody, params: SamplingParams, tools: Toolset, text: str, tokens: list[int]
    ) -> EncodedBody:
        last = body.messages[-1]
        continued = last.text if body.continue_final_message else None
        plan = plan_reply(self.dialect, text, continued, tools, params)
        echoes = [Echo(last.text, [])] if body.echo and last.role == "assistant" else []
        return EncodedBody(body, [tokens], plan.params, echoes, plan.parser_config, plan.looser_grammars)

    def _encode_prompts(self, body: GenerationBody, params: SamplingParams) -> EncodedBody:
        assert isinstance(body, CompletionBody)
        given = body.prompts()
        if (choices := len(given) * body.n) > MAX_CHOICES:
            raise ApiError(400, f"prompts times n is {choices}, and the limit is {MAX_CHOICES}.", "n")
        prompts = [self._tokens(body, prompt) for prompt in given]
        echoes = list(map(self._echo, given, prompts)) if body.echo else []
        return EncodedBody(body, prompts, params, echoes, None)

    def _tokens(self, body: ChatBody | CompletionBody, prompt: Any) -> list[int]:
        is_text, asked = isinstance(prompt, str), body.asked_tokens()
        tokens = self.encode(prompt, body.add_special_tokens, self.max_model_len) if is_text else prompt
        reply_tokens = max(body.min_tokens, 1) if asked is None else asked
        if len(tokens) + reply_tokens > self.max_model_len:
            raise self._too_long(f"the prompt has {len(tokens)} tokens and the reply may have {reply_tokens}")
        return tokens

    def _echo(self, given: str | list[int], tokens: list[int]) -> Echo:
        """Return the prompt's text. Special tokens are shown, except those that the tokenizer added to a text."""
        special = self.dialect.special_tokens
        spelled = {token for token in special.keys() & tokens if isinstance(given, list) or special[token] in given}
        detokenizer = Detokenizer(self.tokenizer)
        pieces = [
            special[token] if token in spelled else detokenizer.push(token)
            for token in self.intake.check_tokens("the prompt", tokens)
        ]
        text = given if isinstance(given, str) else "".join(pieces) + detokenizer.flush()
        # The last token gets the remainder, so the reply's offsets are right even if the tokenizer altered the text.
        lengths = list(map(len, pieces[:-1]))
        return Echo(text, [*lengths, len(text) - sum(lengths)])

    def requests(self, encoded: EncodedBody) -> list[Request]:
        """Compile the grammar and return `n` requests per prompt. All prompts are checked before any is copied."""
        params, first_choices = self._first_choices(encoded)
        requests = []
        for tokens, first_choice in zip(encoded.prompts, first_choices):
            requests.append(first_choice)
            for choice in range(1, encoded.body.n):
                seeded = replace(params, seed=choice_seed(params.seed, choice))
                requests.append(self.intake.new_request(tokens, seeded))
        origin = _origin(encoded).to_json()
        return [replace(with_stops_on_content(request, encoded.parser_config), origin=origin) for request in requests]

    def _first_choices(self, encoded: EncodedBody) -> tuple[SamplingParams, list[Request]]:
        """Return the settings with the strictest grammar that compiles, and one request per prompt."""
        params = encoded.params
        for looser in encoded.looser_grammars:
            with contextlib.suppress(UserError):
                return params, [self.intake.new_request(tokens, params) for tokens in encoded.prompts]
            params = replace(params, structured_outputs=looser)
        with _grammar_errors_named(encoded.body, params.structured_outputs):
            return params, [self.intake.new_request(tokens, params) for tokens in encoded.prompts]

    def _too_long(self, cause: str) -> ApiError:
        message = (
            f"This model's {CONTEXT_OVERFLOW} is {self.max_model_len} tokens, but {cause}. "
            "Shorten the prompt or ask for fewer tokens."
        )
        return ApiError(400, message, code="context_length_exceeded")


@functools.lru_cache(1)
def _longest_token(tokenizer: Any) -> int:
    return max(map(len, tokenizer.get_vocab()))


def _origin(encoded: EncodedBody) -> RowRequest:
    """Return the fields that decide the reply. Those that name the client, such as `user`, are never among them."""
    body, limit = encoded.body, encoded.params.max_tokens
    fields = body.model_dump(include={*REPLY_FIELDS, "tools", "parallel_tool_calls"}, by_alias=True, exclude_unset=True)
    fields = {name: value for name, value in (fields | {"max_tokens": limit}).items() if value not in (None, [], {})}
    if not isinstance(body, ChatBody):
        return RowRequest(fields, is_chat=False)
    return RowRequest(fields, continued=body.messages[-1].text if body.continue_final_message else None)


@contextlib.contextmanager
def _grammar_errors_named(body: GenerationBody, compiled: Spec | None = None) -> Iterator[None]:
    """Make a grammar's error name the field that the client sent. The engine always says structured_outputs."""
    try:
        yield
    except UserError as error:
        if not (subject := _GRAMMAR_SUBJECT.match(str(error))):
            raise
        sources = []
        if body.answer_constraint() is not None:
            sources.append("response_format" if body.structured_outputs is None else "structured_outputs")
        if isinstance(body, ChatBody) and body.toolset().is_enforced:
            sources.append("tools")
        message = " or ".join(sources) + with_tool_named(str(error)[subject.end() :], compiled or {})
        raise ApiError(400, message, sources[0]) from None


def choice_seed(seed: int | None, choice: int) -> int | None:
    """Derive the seed of a choice after the first. Hashing keeps it apart from the choices of seed + 1."""
    if seed is None:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest()[:8])
