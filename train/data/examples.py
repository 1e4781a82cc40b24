"""Turning dialogues into token ids, each marked as ignored, prompt or reply."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...base.data.chat import encode, encode_continuation, encode_document, render_chat
from ...base.data.conversations import Dialogue
from ...base.data.dropped import Unusable
from ...base.data.turns import PROBE, Turns
from ...base.errors import UserError
from ...base.models.source import ModelSource
from .replies import Note, note_unseen_context, note_unseen_tool_calls, shared_length, written_reply

IGNORED, PROMPT, REPLY = 0, 1, 2
# Prompts, and a seed and a token limit for each -> replies. The temperature is bound in.
Generate = Callable[[list[list[int]], list[int], list[int]], list[list[int]]]


@dataclass
class Example:
    tokens: list[int] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)


@dataclass
class _Rewrite:
    """A dialogue whose replies the target is writing."""

    turns: Turns
    seed: int
    prompt: list[int] = field(default_factory=list)  # of the next reply
    examples: list[Example] = field(default_factory=list)


def _ignore(reason: Unusable) -> None:
    """For callers that keep no count."""


class Encoder:
    """An example is the prompt that the server would build, followed by the tokens that the model would write."""

    def __init__(
        self, source: ModelSource, max_length: int, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer, self.eos, self.max_length = source.tokenizer, source.eos_token_ids, max_length
        self.template_kwargs = dict(chat_template_kwargs or {})
        self.user_prefix = self._user_prefix()  # what every conversation starts with, up to the user's first word

    def _user_prefix(self) -> list[int]:
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:
            return [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if token is not None][:1]
        text = render_chat(tokenizer, [{"role": "user", "content": PROBE}], **self.template_kwargs)
        return encode(tokenizer, text.partition(PROBE)[0].rstrip(" "), add_special_tokens=False)

    def turns(self, dialogue: Dialogue) -> Turns:
        return Turns(self.tokenizer, dialogue.with_template_defaults(self.template_kwargs))

    def check(self, dialogue: Dialogue, note: Note = _ignore) -> None:
        """Raise `Unusable` unless a first reply can be generated. `note` hears of context that would be lost."""
        turns = self.turns(dialogue)
        self._prompt(turns)
        _skip_to_end(turns)
        note_unseen_context(turns, note)
        note_unseen_tool_calls(turns, note)

    def with_given_replies(self, dialogue: Dialogue, note: Note = _ignore) -> list[Example]:
        """Raises `Unusable` if no turn is of use. Otherwise `note` hears of each part that is left out."""
        if dialogue.token_ids and dialogue.reply_ids:
            recorded = list[Example]()
            self._append(recorded, dialogue.token_ids, dialogue.reply_ids)
            return recorded
        if dialogue.is_text:
            return [self._document("".join(message["content"] for message in dialogue.messages if message))]
        turns, examples = self.turns(dialogue), list[Example]()
        lost_turns, lost_parts = list[Unusable](), list[Unusable]()
        while turns:
            try:
                if turns.given is None:  # and later turns would follow a reply that nobody gave
                    raise Unusable("with no reply")
                prompt = self._prompt(turns)
            except Unusable as reason:
                lost_turns += [reason] * _skip_to_end(turns)
                break
            try:
                self._append(examples, prompt, self._given_reply(turns, lost_parts.append))
            except Unusable as reason:
                lost_turns.append(reason)
            turns.answer()
        if not examples:
            raise lost_turns[0]
        note_unseen_context(turns, note)
        for part in (*map(_as_turn, lost_turns), *lost_parts):
            note(part)
        return examples

    def with_new_replies(
        self, dialogues: list[Dialogue], seeds: list[int], max_new_tokens: int, generate: Generate, note: Note = _ignore
    ) -> list[Example]:
        """Generate every dialogue's first reply in one batch, then every second one, and so on."""
        rewrites = [_Rewrite(self.turns(dialogue), seed) for dialogue, seed in zip(dialogues, seeds)]
        going = rewrites
        while going := [rewrite for rewrite in going if self._find_next_prompt(rewrite, note)]:
            prompts = [rewrite.prompt for rewrite in going]
            limits = [min(max_new_tokens, self.max_length - len(prompt)) for prompt in prompts]
            replies = generate(prompts, [rewrite.seed for rewrite in going], limits)
            for rewrite, reply in zip(going, replies, strict=True):
                self._append(rewrite.examples, rewrite.prompt, reply)
                rewrite.turns.answer(self.tokenizer.decode(reply, skip_special_tokens=True))
        return [example for rewrite in rewrites for example in rewrite.examples]

    def _find_next_prompt(self, rewrite: _Rewrite, note: Note) -> bool:
        """False if the dialogue is over, or cannot go on."""
        if not rewrite.turns:
            return False
        try:
            rewrite.prompt = self._prompt(rewrite.turns)
        except Unusable as reason:
            for _ in range(_skip_to_end(rewrite.turns)):
                note(_as_turn(reason))
            return False
        return True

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
        if len(prompt) > self.max_length - 2:
            raise Unusable(f"with a prompt that fills data.max_length ({self.max_length})")
        return prompt

    def _given_reply(self, turns: Turns, note: Note) -> list[int]:
        """The turn's tokens up to and including its end-of-turn token."""
        given = turns.given
        if given is None or not (given["content"].strip() or given.get("tool_calls")):
            raise Unusable("with no reply")
        with _refusal_as_unusable():
            tokens = encode_continuation(self.tokenizer, turns.prompt_text(), written_reply(turns, note))
        length = next((index + 1 for index, token in enumerate(tokens) if token in self.eos), len(tokens))
        return tokens[:length]

    def _append(self, examples: list[Example], prompt: list[int], reply: list[int]) -> None:
        """Extend the last example if the template kept it as it was; some rewrite earlier turns."""
        if not examples or prompt[: len(examples[-1].tokens)] != examples[-1].tokens:
            shared = shared_length(self.user_prefix, prompt)
            examples.append(Example(prompt[:shared], [IGNORED] * shared))
        example, reply = examples[-1], reply[: self.max_length - len(prompt)]
        example.marks += [PROMPT] * (len(prompt) - len(example.tokens)) + [REPLY] * len(reply)
        example.tokens = prompt + reply


def _skip_to_end(turns: Turns) -> int:
    """Returns how many of the assistant's turns were left."""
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
    """The same reason, for one turn of a row whose other turns are used."""
    return Unusable(f"turns {reason}", reason.detail)
