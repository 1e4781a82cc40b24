"""The engine's counters, and the definition of acceptance that serving, training and evaluation share.

A round verifies some draft tokens, and emits those that the target accepts plus one token of the target's own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

STANDARD_DEPTH = 3  # heads are judged by their acceptance length with a chain of this many drafts


@dataclass
class Stats:
    """Running totals over every request that an engine has served."""

    rounds_by_accepted: Counter[int] = field(default_factory=Counter)  # how many rounds accepted 0, 1, 2... drafts
    drafts: int = 0  # rounds that had at least one draft token
    draft_tokens: int = 0
    model_rounds: int = 0  # rounds in which the head or draft model ran, and no n-gram draft had the first token right
    model_hits: int = 0  # how many of those rounds accepted a draft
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
        """Return the tokens per round, which is 1 + accepted drafts / rounds. Rounds without a draft count too."""
        return 1 + self.accepted_tokens / max(self.rounds, 1)

    @property
    def accepted_by_position(self) -> list[int]:
        """Return a list whose entry i is the number of rounds that accepted at least i + 1 drafts."""
        counts = self.rounds_by_accepted.items()
        return [sum(rounds for accepted, rounds in counts if accepted > at) for at in range(self.max_depth)]

    @property
    def acceptance_by_position(self) -> list[float]:
        """Return a list whose entry i is the share of rounds that accepted at least i + 1 drafts."""
        return [count / max(self.rounds, 1) for count in self.accepted_by_position]

    def since(self, earlier: Stats) -> Stats:
        """Return what has been counted since the copy `earlier` was made."""
        changes = {name: value - getattr(earlier, name) for name, value in vars(self).items()}
        return replace(Stats(**changes), max_depth=self.max_depth)

    def copy(self) -> Stats:
        return self.since(Stats())


def teacher_forced_rounds(
    text: Sequence[int], choices: Sequence[int], reply: range, drafts_from: Callable[[int], Sequence[int]]
) -> Counter[int]:
    """Replay the engine's rounds over a known reply, and count them by how many drafts they accept.

    `reply` holds the reply's positions in `text`, and `choices` has the target's greedy choice at each position.
    `drafts_from(position)` returns the chain that the head drafts for that position and the following ones.
    If the text is the target's own greedy reply, the result equals what the engine counts.

        text      a  b | c  d  e  f  g
        round 1          c  d  x          accepts 2 drafts, and the target adds e
        round 2                   f  g    accepts 1, since a reply's last token always counts as the target's
    """
    rounds: Counter[int] = Counter()
    start = reply.start
    while start < reply.stop:
        accepted = 0
        for position, draft in zip(range(start, reply.stop - 1), drafts_from(start)):
            if draft != choices[position]:
                break
            accepted += 1
            if draft != text[position]:  # the deeper drafts continue the text, so they do not follow from this one
                break
        rounds[accepted] += 1
        start += accepted + 1
    return rounds
