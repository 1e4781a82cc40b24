"""Turning dialogues into token ids, each marked as ignored, prompt or reply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...base.chat import encode, render_chat
from ...base.conversations import Dialogue, Unusable
from ...base.errors import UserError
from ...base.source import ModelSource
from ...base.turns import Turns

IGNORED, PROMPT, REPLY = 0, 1, 2
# Prompts, and a seed and a token limit for each -> replies. The temperature is bound in.
Generate = Callable[[list[list[int]], list[int], list[int]], list[list[int]]]


@dataclass
class Example:
    tokens: list[int] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)


class Encoder:
    """Reply spans come from rendering the tokenizer's own template up to each turn, never from text patterns."""

    def __init__(self, source: ModelSource, max_length: int) -> None:
        self.tokenizer, self.eos, self.max_length = source.tokenizer, source.eos_token_ids, max_length
        self.user_prefix = self._user_prefix()  # what every conversation starts with, up to the user's first word

    def _user_prefix(self) -> list[int]:
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:
            return [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if token is not None][:1]
        text = render_chat(tokenizer, [{"role": "user", "content": "\N{SNOWMAN}"}]).partition("\N{SNOWMAN}")[0]
        return encode(tokenizer, text.rstrip(" "), add_special_tokens=False)

    def check(self, dialogue: Dialogue) -> None:
        """Raise `Unusable` unless a first reply can be generated."""
        self._prompt(Turns(self.tokenizer, dialogue))

    def with_given_replies(self, dialogue: Dialogue) -> list[Example]:
        if dialogue.is_text:
            text = "".join(message["content"] for message in dialogue.messages if message)
            tokens = encode(self.tokenizer, text)[: self.max_length]
            if len(tokens) < 3:
                raise Unusable("with too little text")
            return [Example(tokens, [IGNORED] * 2 + [REPLY] * (len(tokens) - 2))]
        turns, examples = Turns(self.tokenizer, dialogue), list[Example]()
        try:
            while turns and (given := turns.given):
                prompt = self._prompt(turns)
                if given["content"].strip() or given.get("tool_calls"):
                    self._append(examples, prompt, self._given_reply(turns))
                turns.answer()
        except UserError:
            raise Unusable("that the chat template refuses") from None
        except Unusable:
            if not examples:
                raise
        if not examples:
            raise Unusable("with no reply")
        return examples

    def with_new_replies(
        self, dialogues: list[Dialogue], seeds: list[int], max_new_tokens: int, generate: Generate
    ) -> list[Example]:
        """Generate every dialogue's first reply in one batch, then every second one, and so on."""
        walks = [(Turns(self.tokenizer, dialogue), seed, list[Example]()) for dialogue, seed in zip(dialogues, seeds)]
        going = walks
        while going := [walk for walk in going if self._can_answer(walk[0])]:
            prompts = [turns.prompt() for turns, _, _ in going]
            limits = [min(max_new_tokens, self.max_length - len(prompt)) for prompt in prompts]
            replies = generate(prompts, [seed for _, seed, _ in going], limits)
            for (turns, _, examples), prompt, reply in zip(going, prompts, replies):
                self._append(examples, prompt, reply)
                turns.answer(self.tokenizer.decode(reply, skip_special_tokens=True))
        return [example for _, _, examples in walks for example in examples]

    def _can_answer(self, turns: Turns) -> bool:
        try:
            return bool(turns and self._prompt(turns))
        except Unusable:
            return False

    def _prompt(self, turns: Turns) -> list[int]:
        try:
            prompt = turns.prompt()
        except UserError:
            raise Unusable("that the chat template refuses") from None
        if not prompt:
            raise Unusable("with no prompt")
        if turns.token_ids and not 0 <= min(prompt) <= max(prompt) < len(self.tokenizer):
            raise Unusable("with token ids outside the vocabulary")
        if len(prompt) > self.max_length - 2:
            raise Unusable(f"with a prompt that fills data.max_length ({self.max_length})")
        return prompt

    def _given_reply(self, turns: Turns) -> list[int]:
        """The turn's tokens up to and including its end-of-turn token."""
        assert turns.given is not None
        before, after = turns.render(), turns.render(turns.given)
        # A thinking template may open the turn one way for generation and another in a finished conversation.
        start = _shared_length(before, after)
        if start < len(before) and turns.given["content"].strip() in after[start:]:
            start = after.index(turns.given["content"].strip(), start)
        tokens = encode(self.tokenizer, after[start:], add_special_tokens=False)
        ends = [index for index, token in enumerate(tokens) if token in self.eos]
        return tokens[: ends[0] + 1] if ends else tokens

    def _append(self, examples: list[Example], prompt: list[int], reply: list[int]) -> None:
        """Extend the last example if the template kept it as it was; some rewrite earlier turns."""
        if not examples or prompt[: len(examples[-1].tokens)] != examples[-1].tokens:
            shared = _shared_length(self.user_prefix, prompt)
            examples.append(Example(prompt[:shared], [IGNORED] * shared))
        example, reply = examples[-1], reply[: self.max_length - len(prompt)]
        example.marks += [PROMPT] * (len(prompt) - len(example.tokens)) + [REPLY] * len(reply)
        example.tokens = prompt + reply


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    return next((at for at, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))
