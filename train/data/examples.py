"""Turns dialogues into training examples: token ids, each marked as ignored, prompt or reply."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...base.data.chat import encode, encode_continuation, encode_document, render_chat
from ...base.data.control_tokens import BREAK
from ...base.data.conversations import Dialogue
from ...base.data.rows import Unusable
from ...base.data.turns import PROBE, Turns
from ...base.errors import UnservableError, UserError
from ...base.models.opening import open_model
from ...base.models.overrides import Overrides
from ...base.models.source import ModelSource
from ...serve.openai.rows import RowChecker, row_request
from ...serve.params import SamplingParams
from ...serve.scheduling.intake import Intake
from .generation import OwnRequest, ReplyOrder, Sample, replay
from .replies import Note, note_lost_tool_calls, note_lost_tools, reply_text, shared_length

IGNORED, PROMPT, REPLY = 0, 1, 2
FILLS_MAX_LENGTH = "with a prompt that fills data.max_length"


@dataclass
class Example:
    tokens: list[int] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)
    request: str | None = None  # its row's RowRequest as JSON, with which a held-out example is evaluated


def _ignore(reason: Unusable) -> None:
    """Do nothing, for callers that do not count what is left out."""


class Encoder:
    """Makes examples. Each is the prompt that the server would build, followed by what the model would generate."""

    def __init__(
        self, source: ModelSource, max_length: int, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer, self.eos, self.max_length = source.tokenizer, source.eos_token_ids, max_length
        self._source = source
        self.longest = 0  # the most tokens that a prompt has had so far, together with its reply if that is given
        self.template_kwargs = dict(chat_template_kwargs or {})
        self.user_prefix = self._user_prefix()  # what every conversation starts with, up to the user's first word

    def _user_prefix(self) -> list[int]:
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:
            return [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if token is not None][:1]
        text = render_chat(tokenizer, [{"role": "user", "content": PROBE}], **self.template_kwargs)
        return encode(tokenizer, text.partition(PROBE)[0].rstrip(" "), add_special_tokens=False)

    @cached_property
    def _intake(self) -> Intake:
        """Return what completes a row's own settings with the model's defaults, as the server does."""
        source = self._source
        with contextlib.suppress(UnservableError):  # No server of ours can have defaults that the engine refuses.
            return Intake(source, self.max_length, self.max_length)
        raw = open_model(source.name, source.trust_remote_code, overrides=Overrides(generation_source="vllm"))
        return Intake(raw, self.max_length, self.max_length)

    @cached_property
    def _row_checker(self) -> RowChecker:
        return RowChecker(self._intake)

    def check_request(self, dialogue: Dialogue) -> None:
        """Raise `UserError` if the row has a field that cannot be honoured."""
        if dialogue.request is not None:
            self._row_checker.check(dialogue)

    def turns(self, dialogue: Dialogue) -> Turns:
        self.longest = max(self.longest, len(dialogue.token_ids or ()) + len(dialogue.reply_ids or ()))
        return Turns(self.tokenizer, dialogue.with_template_defaults(self.template_kwargs))

    def check(self, dialogue: Dialogue, note: Note = _ignore) -> None:
        """Raise `Unusable` unless a first reply can be generated. Report any context that would be lost to `note`."""
        turns = self.turns(dialogue)
        self._prompt(turns)
        _skip_to_end(turns)
        note_lost_tools(turns, note)
        note_lost_tool_calls(turns, note)
        whole = "".join(message["content"] for message in dialogue.messages if message)
        if len(whole) > self.max_length > self.longest:  # A later turn's prompt may be much longer than the first.
            self.longest = max(self.longest, len(encode(self.tokenizer, whole, add_special_tokens=False)))

    def with_given_replies(self, dialogue: Dialogue, note: Note = _ignore) -> list[Example]:
        """Make examples from the replies in the data, and report each part that is left out to `note`.

        Raises `Unusable` if no turn can be used.
        """
        if dialogue.token_ids and dialogue.reply_ids:
            recorded = list[Example]()
            self._append(recorded, dialogue, dialogue.token_ids, dialogue.reply_ids)
            return recorded
        if dialogue.is_text:
            return [self._document("".join(message["content"] for message in dialogue.messages if message))]
        turns, examples = self.turns(dialogue), list[Example]()
        lost_turns, lost_parts = list[Unusable](), list[Unusable]()
        while turns:
            try:
                if turns.given is None:  # All later turns are lost too, since their prompts would lack this reply.
                    raise Unusable("with no reply")
                prompt = self._prompt(turns)
            except Unusable as reason:
                lost_turns += [reason] * _skip_to_end(turns)
                break
            try:
                self._append(examples, dialogue, prompt, self._given_reply(turns, lost_parts.append))
            except Unusable as reason:
                lost_turns.append(reason)
            turns.answer()
        if not examples:
            raise lost_turns[0]
        note_lost_tools(turns, note)
        for part in (*map(_as_turn, lost_turns), *lost_parts):
            note(part)
        return examples

    def with_new_replies(
        self, dialogue: Dialogue, seed: int, max_new_tokens: int, temperature: float, note: Note = _ignore
    ) -> Sample[list[Example]]:
        """Order a reply for each turn, and return the examples. The row's own settings take precedence over these."""
        turns, examples = self.turns(dialogue), list[Example]()
        while turns:
            try:
                prompt = self._prompt(turns)
            except Unusable as reason:
                for _ in range(_skip_to_end(turns)):
                    note(_as_turn(reason))
                break
            room = self.max_length - len(prompt)
            limit = min(max_new_tokens, room)
            reply = yield ReplyOrder(prompt, seed, limit, temperature, dialogue.request, room, dialogue.where)
            self._append(examples, dialogue, prompt, reply)
            turns.answer_with(reply)
        return examples

    def with_fixed_reply(self, dialogue: Dialogue, reply: list[int], note: Note = _ignore) -> list[Example]:
        """Return the examples that the dialogue would give if the target generated this reply in every turn."""
        return replay(self.with_new_replies(dialogue, 0, len(reply), 0.0, note), lambda _: reply) or []

    def own_request(self, order: ReplyOrder) -> OwnRequest | None:
        if order.request is None:
            return None
        defaults = SamplingParams(temperature=order.temperature, seed=order.seed, max_tokens=order.limit)
        request = row_request(self._intake, order.prompt, order.request, defaults, order.room)
        return OwnRequest(request, order.where, order.request.to_json())

    def _document(self, text: str) -> Example:
        tokens = encode_document(self.tokenizer, text)[: self.max_length]
        if len(tokens) < 3:
            raise Unusable("with too little text")
        return Example(tokens, [IGNORED] * 2 + [REPLY] * (len(tokens) - 2))

    def _prompt(self, turns: Turns) -> list[int]:
        with _refusal_as_unusable():
            prompt = turns.prompt()
        if not prompt:
            raise Unusable("with no prompt")
        if turns.token_ids and not 0 <= min(prompt) <= max(prompt) < len(self.tokenizer):
            raise Unusable("with token ids outside the vocabulary")
        self.longest = max(self.longest, len(prompt))
        if len(prompt) > self.max_length - 2:
            raise Unusable(f"{FILLS_MAX_LENGTH} ({self.max_length})")
        return prompt

    def _given_reply(self, turns: Turns, note: Note) -> list[int]:
        """Return the tokens of the data's reply, up to and including its end-of-turn token."""
        given = turns.given
        if given is None or not (given["content"].strip() or given.get("tool_calls")):
            raise Unusable("with no reply")
        with _refusal_as_unusable():
            text = self._with_intended_tokens(turns, given["content"], reply_text(turns, note))
            tokens = encode_continuation(self.tokenizer, turns.prompt_text(), text)
        return up_to_eos(tokens, self.eos)

    def _with_intended_tokens(self, turns: Turns, content: str, text: str) -> str:
        """Restore the control tokens in a reply to a rendered prompt, and an end-of-turn token that ends any reply."""
        if BREAK not in text or turns.is_rendered():
            return text.replace(BREAK, "")
        for ending in self.tokenizer.convert_ids_to_tokens(list(self.eos)):
            if ending and content.rstrip().endswith(ending):
                return ending.join(text.rsplit(ending[0] + BREAK + ending[1:], 1))
        return text

    def _append(self, examples: list[Example], dialogue: Dialogue, prompt: list[int], reply: list[int]) -> None:
        """Extend the last example, or start a new one if the template has changed the earlier turns."""
        if not examples or prompt[: len(examples[-1].tokens)] != examples[-1].tokens:
            shared = shared_length(self.user_prefix, prompt)
            examples.append(
                Example(prompt[:shared], [IGNORED] * shared, dialogue.request.to_json() if dialogue.request else None)
            )
        example, reply = examples[-1], reply[: self.max_length - len(prompt)]
        example.marks += [PROMPT] * (len(prompt) - len(example.tokens)) + [REPLY] * len(reply)
        example.tokens = prompt + reply
        self.longest = max(self.longest, len(example.tokens))


def up_to_eos(tokens: list[int], eos: Collection[int]) -> list[int]:
    """Cut the tokens off after the first end-of-turn token."""
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in eos), len(tokens))]


def _skip_to_end(turns: Turns) -> int:
    """Skip the remaining assistant turns, and return how many there were."""
    count = 0
    while turns:
        turns.answer()
        count += 1
    return count


@contextlib.contextmanager
def _refusal_as_unusable() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        detail = str(error).removeprefix("the chat template refused the conversation: ")
        raise Unusable("that the chat template refuses", detail) from None


def _as_turn(reason: Unusable) -> Unusable:
    """Reword the reason for a single turn, in a row whose other turns are used."""
    return Unusable(f"turns {reason}", reason.detail)
