"""From a checked body to the engine's requests. Runs off the event loop, since long prompts take a while."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ....base.data.chat import encode, render_prompt
from ....base.data.dialect import Dialect
from ....base.errors import UserError
from ...params import SamplingParams
from ...request import Request
from ...scheduling.detokenizer import Detokenizer
from ...scheduling.intake import Intake
from ..chat.grammars import Spec, with_tool_named
from ..chat.parser import Outline
from ..chat.plan import Toolset, plan_reply
from .bodies import MAX_CHOICES, MAX_TEXT_TOKENS, ChatBody, CompletionBody, GenerationBody, MessagesBody
from .errors import CONTEXT_OVERFLOW, ApiError
from .validation import check_json_limits

SLICE_CHARS = 2**15  # tokenizing takes a few hundred bytes a character
MAX_PROMPT_LOGPROBS = 2**20  # in one answer, alternatives included
_GRAMMAR_SUBJECT = re.compile(r"structured_outputs(\['\w+'\])?")


class Echo(NamedTuple):
    """What comes before a reply with `echo`."""

    text: str
    token_lengths: list[int]  # in characters, of each of the prompt's tokens


class EncodedBody(NamedTuple):
    """All of a request but its compiled grammar."""

    body: GenerationBody
    prompts: list[list[int]]
    params: SamplingParams
    echoes: list[Echo]  # one a prompt, or none
    outline: Outline | None


class PromptEncoder:
    def __init__(self, intake: Intake, dialect: Dialect) -> None:
        self.dialect = dialect
        self.intake, self.tokenizer, self.max_model_len = intake, intake.source.tokenizer, intake.max_model_len
        self.max_text_tokens = max(self.max_model_len, MAX_TEXT_TOKENS)
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        # Template variables only: apply_chat_template's own arguments would let a client supply the template itself.
        self._reserved = {
            *inspect.signature(self.tokenizer.apply_chat_template).parameters,
            "messages",
            "tokenizer",
            "self",
        }
        encode(self.tokenizer, "a")  # the first call may change the tokenizer's settings, which is not thread-safe

    def encode(self, text: str, add_special_tokens: bool, room: int) -> list[int]:
        """The tokens of `text`. One that is far past `room` tokens is refused without being tokenized whole."""
        if len(text) > self.max_model_len * self._longest_token or self._surely_exceeds(text, room):
            raise self._too_long(f"the prompt has {len(text)} characters")
        return encode(self.tokenizer, text, add_special_tokens)

    def _surely_exceeds(self, text: str, room: int) -> bool:
        """Counts a long text's tokens slice by slice, and stops once they pass `room`."""
        if len(text) <= SLICE_CHARS or len(text.encode(errors="replace")) <= room:
            return False
        at_least = 0
        for start in range(0, len(text), SLICE_CHARS):
            tokens = encode(self.tokenizer, text[start : start + SLICE_CHARS], add_special_tokens=False)
            at_least += len(tokens) - 2 * self._longest_token  # a cut may shatter the token at either end
            if at_least > room:
                return True
        return False

    def render(self, body: MessagesBody, tools: Toolset) -> str:
        for name in body.chat_template_kwargs.keys() & self._reserved:
            raise ApiError(400, f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        # JSON within strings is about to be parsed, and so is held to the limits of the body's own.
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

    def encode_body(self, body: GenerationBody, api_key: bytes | None) -> EncodedBody:
        with _grammar_errors_named(body):
            params = body.sampling_params(_salt(api_key, body.cache_salt))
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

    def _encode_chat(self, body: ChatBody, params: SamplingParams) -> EncodedBody:
        tools, last = body.toolset().for_model(self.dialect), body.messages[-1]
        text = self.render(body, tools)
        tokens = self._tokens(body, text)
        continued = last.text if body.continue_final_message else None
        plan = plan_reply(self.dialect, text, continued, tools, params.structured_outputs)
        echoes = [Echo(last.text, [])] if body.echo and last.role == "assistant" else []
        if plan.constraint is not None:
            params = replace(params, structured_outputs=plan.constraint)
        return EncodedBody(body, [tokens], params, echoes, plan.outline)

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
        """Special tokens are spelled out, but for those that the tokenizer added to a text."""
        special = self.dialect.special_tokens
        spelled = {token for token in special.keys() & tokens if isinstance(given, list) or special[token] in given}
        detokenizer = Detokenizer(self.tokenizer)
        pieces = [
            special[token] if token in spelled else detokenizer.push(token)
            for token in self.intake.check_tokens("the prompt", tokens)
        ]
        text = given if isinstance(given, str) else "".join(pieces) + detokenizer.flush()
        # The last token takes what is left, so that the reply's offsets hold even if the tokenizer changes a text.
        lengths = list(map(len, pieces[:-1]))
        return Echo(text, [*lengths, len(text) - sum(lengths)])

    def requests(self, encoded: EncodedBody) -> list[Request]:
        """`n` requests a prompt. Every prompt is checked once before any is copied `n` times. Compiles the grammar."""
        params, requests = encoded.params, []
        with _grammar_errors_named(encoded.body, params.structured_outputs):
            first_choices = [self.intake.new_request(tokens, params) for tokens in encoded.prompts]
        for tokens, first_choice in zip(encoded.prompts, first_choices):
            requests.append(first_choice)
            for choice in range(1, encoded.body.n):
                seeded = replace(params, seed=_choice_seed(params.seed, choice))
                requests.append(self.intake.new_request(tokens, seeded))
        return requests

    def _too_long(self, cause: str) -> ApiError:
        message = (
            f"This model's {CONTEXT_OVERFLOW} is {self.max_model_len} tokens, but {cause}. "
            "Shorten the prompt or ask for fewer tokens."
        )
        return ApiError(400, message, code="context_length_exceeded")


@contextlib.contextmanager
def _grammar_errors_named(body: GenerationBody, compiled: Spec | None = None) -> Iterator[None]:
    """The engine calls every grammar structured_outputs. The client should read the field that it sent."""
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


def _salt(api_key: bytes | None, cache_salt: str | None) -> str | None:
    """No choice of `cache_salt` leads to the salt of another key."""
    return cache_salt if api_key is None else json.dumps([hashlib.sha256(api_key).hexdigest(), cache_salt])


def _choice_seed(seed: int | None, choice: int) -> int | None:
    """For the choices after the first, which keeps the seed. Hashing keeps them apart from those of seed + 1."""
    if seed is None:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest()[:8])
