"""Judging greedy replies against the reference's, whoever wrote them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from .reference import AnsweredDialogue, AnsweredTurn
from .report import Report
from .results import Divergence

STATUSES = ("identical", "near-tie", "mismatch")
NOT_COMPARED = "not compared"


class Judge(ABC):
    def __init__(
        self, report: Report, tokenizer: Any, tolerance: float, injection: bool, replay: Callable[[list[int]], str]
    ) -> None:
        self.report, self.tokenizer = report, tokenizer
        self.tolerance, self.injection, self.replay = tolerance, injection, replay
        self._reference_tokens, self._reference_seconds = 0, 0.0
        report.settings |= {"tolerance": tolerance, "injection": injection}

    def add(self, dialogue: AnsweredDialogue) -> None:
        """A prompt's status is that of its worst turn."""
        report = self.report
        report.num_prompts += 1
        statuses = [self._turn(dialogue, turn, number) for number, turn in enumerate(dialogue.turns, 1)]
        if dialogue.failure:
            report.problems.append(f"{self._where(len(statuses) + 1)} could not run: {dialogue.failure}")
            statuses.append("mismatch")
        worst = max(statuses, key=STATUSES.index, default="mismatch")
        report.identical += worst == "identical"
        report.near_ties += worst == "near-tie"
        report.mismatches += worst == "mismatch"
        self._reference_tokens += sum(len(turn.reply.tokens) for turn in dialogue.turns)
        self._reference_seconds += sum(turn.reply.seconds for turn in dialogue.turns)

    def finish(self) -> None:
        report = self.report
        report.largest_gap = max((divergence.gap for divergence in report.divergences), default=0.0)
        if self._reference_tokens:
            report.tokens_per_second["transformers"] = self._reference_tokens / self._reference_seconds
        if not report.compared_tokens:
            report.problems.append("nothing was compared.")

    @abstractmethod
    def _turn(self, dialogue: AnsweredDialogue, turn: AnsweredTurn, number: int) -> str:
        """Have the turn answered, pass the result to `_judge`, and return its status."""

    def _where(self, number: int) -> str:
        return f"prompt {self.report.num_prompts}, turn {number}"

    def _judge(
        self, turn: AnsweredTurn, number: int, differences: dict[int, int], length: int, error: str | None = None
    ) -> str:
        """The status of a reply of `length` tokens. `differences` has its token wherever it is not the reference's."""
        report, expected = self.report, turn.reply.tokens
        found = [self._divergence(turn, number, at, token) for at, token in differences.items()]
        compared_whole = self.injection or not found
        report.divergences += found
        report.injections += len(found) if self.injection else 0
        report.compared_tokens += length if compared_whole else min(differences) + 1
        if error or (compared_whole and length != len(expected)):
            cause = error or f"{length} tokens against the reference's {len(expected)}"
            report.problems.append(f"{self._where(number)} is truncated: {cause}")
            return "mismatch"
        return "mismatch" if not all(item.near_tie for item in found) else "near-tie" if found else "identical"

    def _divergence(self, turn: AnsweredTurn, number: int, at: int, token: int) -> Divergence:
        expected, wanted = turn.reply, turn.reply.tokens[at]
        gap = expected.gap(at, token)
        gap = gap if gap < 1e9 else 1e9  # JSON has no NaN or infinity
        return Divergence(
            prompt=self.report.num_prompts,
            turn=number,
            position=at,
            reference_token=wanted,
            token=token,
            reference_text=self.tokenizer.decode([wanted]),
            text=self.tokenizer.decode([token]),
            reference_probability=math.exp(expected.logprob(at, wanted)),
            probability=math.exp(expected.logprob(at, token)),
            gap=gap,
            near_tie=gap <= self.tolerance,
            replay=self.replay(turn.prompt),
        )


def first_difference(tokens: Sequence[int], expected: Sequence[int]) -> int | None:
    """From there on, two replies have nothing to do with each other."""
    return next((at for at, (token, wanted) in enumerate(zip(tokens, expected)) if token != wanted), None)
