"""Turns a row, or the target's own prompt, into a sample that orders its replies and returns its examples."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...base.data.conversations import Dialogue
from ..recipe import Recipe
from .examples import Encoder, Example
from .generation import Sample, SampleRunner, TextGenerator
from .replies import Note
from .self_prompts import self_prompt
from .stored_replies import sample_seed


@dataclass(frozen=True)
class SampleMaker:
    recipe: Recipe
    encoder: Encoder
    # It returns the rendered prompt that the target has already generated for a sample's number, if there is one.
    stored_prompt: Callable[[int], list[int] | None] = lambda _: None

    def samples(
        self, numbers: range, dialogues: list[Dialogue], note: Note = lambda _: None
    ) -> list[Sample[list[Example]]]:
        """`dialogues` are the rows with these numbers. There are none if the target generates the prompts."""
        return [self._sample(number, row, note) for number, row in itertools.zip_longest(numbers, dialogues)]

    def _sample(self, number: int, dialogue: Dialogue | None, note: Note) -> Sample[list[Example]]:
        data, seed = self.recipe.data, sample_seed(self.recipe.seed, number)
        if data.path is None and (prompt := self.stored_prompt(number)):
            dialogue = Dialogue.of_tokens(prompt)
        elif data.path is None:
            dialogue = yield from self_prompt(self.encoder, data, number, seed)
        if dialogue is None:  # An earlier release began this text, and found more usable rows.
            return []
        return (yield from self.encoder.with_new_replies(dialogue, seed, data.max_new_tokens, data.temperature, note))

    def examples(
        self, numbers: range, dialogues: list[Dialogue], generator: TextGenerator | None, tick: Callable[[], Any]
    ) -> list[Example]:
        """Make these samples' examples in one batch. Without a generator, the dialogues keep their given replies."""
        by_sample: dict[int, list[Example]] = {}
        if generator is None:
            for number, dialogue in zip(numbers, dialogues):
                by_sample[number] = self.encoder.with_given_replies(dialogue)
                tick()
        else:
            runner = SampleRunner(lambda: generator, self.encoder.own_request, tick)
            for number, sample in zip(numbers, self.samples(numbers, dialogues)):
                runner.start(sample, partial(by_sample.__setitem__, number))
            runner.wait()
        return [example for number in sorted(by_sample) for example in by_sample[number]]
