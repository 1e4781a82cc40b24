"""Counters, and the project's one definition of acceptance."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace


@dataclass
class Stats:
    rounds_by_accepted: Counter[int] = field(default_factory=Counter)  # every round of every request
    drafts: int = 0  # rounds that had a draft
    draft_tokens: int = 0
    model_rounds: int = 0  # rounds in which the head or draft model ran, and lookup had not foretold the first token
    model_hits: int = 0  # those of them that accepted a draft
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    failed_requests: int = 0
    max_depth: int = 0

    @property
    def rounds(self) -> int:
        return self.rounds_by_accepted.total()

    @property
    def accepted_tokens(self) -> int:
        return sum(accepted * rounds for accepted, rounds in self.rounds_by_accepted.items())

    @property
    def mean_acceptance_length(self) -> float:
        """1 + accepted draft tokens / rounds, with or without drafts."""
        return 1 + self.accepted_tokens / max(self.rounds, 1)

    @property
    def accepted_by_position(self) -> list[int]:
        counts = self.rounds_by_accepted.items()
        return [sum(rounds for accepted, rounds in counts if accepted > at) for at in range(self.max_depth)]

    @property
    def acceptance_by_position(self) -> list[float]:
        """Entry i is the share of rounds that accepted at least i + 1 drafts."""
        return [count / max(self.rounds, 1) for count in self.accepted_by_position]

    def since(self, earlier: Stats) -> Stats:
        changes = {name: value - getattr(earlier, name) for name, value in vars(self).items()}
        return replace(Stats(**changes), max_depth=self.max_depth)

    def copy(self) -> Stats:
        return self.since(Stats())
