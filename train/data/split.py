"""Decides which examples are held out. A hash of a conversation's first question decides its side.

So a repeated request, every turn of one conversation, and the same row in a later and larger run all fall on one side.
The questions are read from the examples' tokens, because a server's records have no messages. That is slow, so their
hashes are stored with the examples.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...base.data.chat import encode, render_chat
from ...base.data.turns import PROBE
from ...base.errors import UserError
from .examples import PROMPT, REPLY, Encoder
from .replies import shared_length
from .shards import record_batches, with_column

HELD_OUT_SHARE = 1 / 16  # Changing this would move rows to the other side, where a warm start has already learned them.
MIN_BRANCHES = 16  # An opening that most rows share is only a preamble if they go on from it in this many ways.


class Split(NamedTuple):
    """The indices of the examples on each side. They are the same only if the data are a single conversation."""

    held_out: np.ndarray
    training: np.ndarray


def split_by_conversation(examples: np.ndarray, conversations: np.ndarray, holdout: int) -> Split:
    """Split `examples`, which keep their order in training. `conversations` has a hash for each example of the dataset.

    Up to `holdout` examples of the held-out side are returned, from as many conversations as possible. The rest of that
    side is not trained on either, so that a later run can be measured on it.
    """
    hashes = conversations[examples]
    lowest, highest = hashes.min(), hashes.max()
    is_held_out = hashes < HELD_OUT_SHARE * 2**64
    if not is_held_out.any():  # In small data, one side may be empty. It borrows the conversation nearest to it.
        is_held_out = hashes == lowest
    elif is_held_out.all() and lowest != highest:
        is_held_out = hashes != highest
    side = np.sort(examples[is_held_out])
    side = side[np.argsort(conversations[side], kind="stable")]
    earlier_in_conversation = np.arange(len(side)) - np.searchsorted(conversations[side], conversations[side])
    held_out = side[np.argsort(earlier_in_conversation, kind="stable")[:holdout]]
    return Split(held_out, examples if lowest == highest else examples[~is_held_out])


def split_by_position(examples: np.ndarray, holdout: int) -> Split:
    """Hold out the first examples, as earlier releases did. A run that one of them began must keep its batches."""
    count = max(1, min(holdout, len(examples) // 10))
    return Split(examples[:count], examples[count:] if len(examples) > 1 else examples)


def conversation_hashes(dataset: Any, encoder: Encoder) -> np.ndarray:
    """Return a 64-bit hash for each example, which is the same for all the examples of one conversation."""
    reader, parts = QuestionReader(encoder), []
    for batch in record_batches(dataset):
        table = pa.Table.from_batches([batch])
        if table["first_turn_hash"].null_count:  # Earlier releases stored no hashes.
            table = reader.with_hashes(table)
        lists = [table[name] for name in ("question_hashes", "bare_question_hashes")]
        columns = [table["first_turn_hash"], *map(pc.list_flatten, lists), *map(pc.list_value_length, lists)]
        parts.append([column.to_numpy().copy() for column in columns])
    if not parts:
        return np.empty(0, np.uint64)
    first_turns, questions, bare, question_counts, bare_counts = map(np.concatenate, zip(*parts))
    del parts
    starts = np.cumsum(question_counts) - question_counts
    if len(bare):  # If the template moves the system text to the last question, only a first turn has it there.
        is_opening = np.isin(bare, questions[starts[question_counts > 1]])
        examples, first = np.unique(np.repeat(np.arange(len(starts)), bare_counts)[is_opening], return_index=True)
        questions[starts[examples]] = bare[is_opening][first]
    return _hashes_past_preamble(questions, starts, question_counts, first_turns)


def _hashes_past_preamble(
    questions: np.ndarray, starts: np.ndarray, counts: np.ndarray, first_turns: np.ndarray
) -> np.ndarray:
    """Return each example's first question, unless most examples share it and so it does not tell them apart.

    Rows with few-shot turns differ in a later question, and rows with a fixed question differ in their system text.
    Example i has `counts[i]` of the `questions`, from `starts[i]` on.
    """
    hashes, is_sharing, depth = questions[starts], np.ones(len(starts), bool), 0
    while (goes_on := is_sharing & (counts > depth)).any():
        asked = questions[starts[goes_on] + depth]
        is_common = asked == np.partition(asked, len(asked) // 2)[len(asked) // 2]  # A majority includes the median.
        if is_common.sum() <= len(hashes) / 2:
            break
        is_sharing, depth = goes_on.copy(), depth + 1
        is_sharing[goes_on] = is_common
    if not depth:
        return hashes
    by_later_question = questions[starts[is_sharing] + np.minimum(depth, counts[is_sharing] - 1)]
    for finer in (by_later_question, first_turns[is_sharing]):
        if len(np.unique(finer)) >= MIN_BRANCHES:
            hashes[is_sharing] = finer
            break
    return hashes


class _PromptDigests(NamedTuple):
    questions: tuple[bytes, ...]  # one for each of the user's turns, and at least one
    first_turn: bytes  # all the text up to the end of the first question
    without_system: tuple[bytes, ...] = ()  # what a lone question may be, if system text was put in front of it


class QuestionReader:
    """Finds the user's turns in a prompt, by the text that the chat template puts around them."""

    def __init__(self, encoder: Encoder) -> None:
        self._tokenizer, self._options = encoder.tokenizer, encoder.template_kwargs
        self._question: re.Pattern[str] | None = None
        self._moves_system_text = False
        befores, afters = [], []
        turns = ["user", "assistant", "user"]
        for roles in (["user"], turns, ["system", *turns]) if self._tokenizer.chat_template else ():
            with contextlib.suppress(UserError):  # A template may refuse a system message, or a second turn.
                shown, texts = self._render(roles)
                self._moves_system_text |= "system" in shown[1:]
                for index, role in enumerate(shown):
                    if role == "user":
                        afters.append(texts[index + 1])
                        if texts[index].strip():  # Only white space separates system text that shares the turn.
                            befores.append(texts[index])
        opening = _shared_start([text.rstrip()[::-1] for text in befores])[::-1].strip()
        closing = _shared_start([text.lstrip() for text in afters]).strip()
        if opening and closing:
            self._question = re.compile(f"{re.escape(opening)}(.*?)(?={re.escape(closing)}|\\Z)", re.DOTALL)

    def _render(self, roles: list[str]) -> tuple[list[str], list[str]]:
        """Return the roles in the order in which the template shows them, and the texts around their messages."""
        messages = [{"role": role, "content": f"{PROBE}{role}{PROBE}"} for role in roles]
        text = render_chat(self._tokenizer, messages, **self._options)
        parts = self._decode(encode(self._tokenizer, text, add_special_tokens=False)).split(PROBE)
        return parts[1::2], parts[::2]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def with_hashes(self, table: pa.Table) -> pa.Table:
        """Fill in the examples' hashes. The hash of a question also covers the questions before it."""
        prompts = [self._read(*row) for row in zip(table["tokens"].to_pylist(), table["marks"].to_pylist())]
        questions = [[_short(joined) for joined in itertools.accumulate(prompt.questions)] for prompt in prompts]
        table = with_column(table, "question_hashes", questions)
        table = with_column(table, "first_turn_hash", [_short(prompt.first_turn) for prompt in prompts])
        return with_column(table, "bare_question_hashes", [list(map(_short, each.without_system)) for each in prompts])

    def _read(self, tokens: list[int], marks: list[int]) -> _PromptDigests:
        if PROMPT not in marks or REPLY not in marks:  # It is a plain document.
            digest = _digest(self._decode(tokens))
            return _PromptDigests((digest,), digest)
        text = self._decode(tokens[: len(marks) - marks[::-1].index(PROMPT)])
        found = list(self._question.finditer(text)) if self._question else []
        if not found:  # No template rendered it, so only the marks say where its first prompt ends.
            digest = _digest(self._decode(tokens[: marks.index(REPLY)]))
            return _PromptDigests((digest,), digest)
        paragraphs = found[0][1].split("\n\n") if self._moves_system_text and len(found) == 1 else []
        return _PromptDigests(
            questions=tuple(_digest(match[1]) for match in found),
            first_turn=_digest(text[: found[0].end()]),
            without_system=tuple(_digest("\n\n".join(paragraphs[start:])) for start in range(len(paragraphs))),
        )


def _shared_start(texts: list[str]) -> str:
    return texts[0][: min(shared_length(texts[0], text) for text in texts)] if texts else ""


def _short(digests: bytes) -> int:
    return int.from_bytes(hashlib.sha256(digests).digest()[:8], "big")


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.strip().encode()).digest()
