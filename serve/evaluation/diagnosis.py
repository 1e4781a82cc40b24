"""Counts where a head misses: by position, context length and kind of row, and for want of a draft token.

All counts come from the replies that gave the acceptance length, so the diagnosis runs no model. advice.py draws the
conclusions.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ...base.stats import Ratio
from ...heads.modules import Head
from ..request import Output
from .prompts import PromptTurn
from .results import OTHER_ROUNDING, OTHER_WEIGHTS, SAME_WEIGHTS, Diagnosis, RoundGroup

Key = TypeVar("Key")
SHORTEST_BAND = 64  # contexts are grouped into bands that end at 64, 128, 256... tokens


class CountedRound(NamedTuple):
    prompt: int
    kind: str
    is_sampled: bool
    context: int  # the tokens before the round
    accepted: int
    is_last: bool  # the reply ended in it, so its drafts may have been cut off rather than rejected
    missed: int | None  # the target's token where it rejected a draft


def rounds_of(turn: PromptTurn, output: Output, depth: int) -> Iterator[CountedRound]:
    """Split a reply that was drafted `depth` deep into its rounds. Each ends with a token of the target's own."""
    start = 0
    for at, (token, source) in enumerate(zip(output.token_ids, output.sources)):
        is_last = at == len(output.token_ids) - 1
        if source == "target" or is_last:
            accepted = at - start
            missed = token if accepted < depth and not is_last else None
            context = len(turn.tokens) + start
            yield CountedRound(turn.prompt, turn.kind, turn.is_sampled, context, accepted, is_last, missed)
            start = at + 1


def rate(rounds: Iterable[CountedRound], count: Callable[[CountedRound], int] = lambda each: each.accepted) -> Ratio:
    """Return the mean of `count` per round, by default the accepted drafts. Each prompt is one sample."""
    counts, totals = Counter[int](), Counter[int]()
    for each in rounds:
        counts[each.prompt] += count(each)
        totals[each.prompt] += 1
    return Ratio.of([(counts[prompt], total) for prompt, total in totals.items()])


def grouped(rounds: Iterable[CountedRound], key: Callable[[CountedRound], Key]) -> dict[Key, list[CountedRound]]:
    groups = defaultdict(list)
    for each in rounds:
        groups[key(each)].append(each)
    return groups


def band_start(context: int) -> int:
    """Return the shortest context of the band that holds this one: 0, 64, 128, 256 and so on."""
    return 0 if context < SHORTEST_BAND else 1 << (context.bit_length() - 1)


def survival(rounds: Iterable[CountedRound], position: int) -> Ratio:
    """Return how often the draft at `position`, counted from 0, is accepted once all those before it have been."""
    reached = (each for each in rounds if each.accepted >= position and not each.is_last)
    return rate(reached, lambda each: each.accepted > position)


def outside_vocabulary(rounds: Iterable[CountedRound], head: Head) -> Ratio:
    """Return the share of the misses in which the target's token is not in the head's draft vocabulary."""
    known = None if head.token_ids is None else set(head.token_ids.tolist())
    misses = (each for each in rounds if each.missed is not None)
    return rate(misses, lambda each: known is not None and each.missed not in known)


@dataclass(frozen=True)
class TrainingRecord:
    """What a head's training facts say about its fit. Heads from other tools or earlier releases lack some of it."""

    held_out_examples: int = 0
    training_length: float | None = None
    is_overfitted: bool = False  # beyond chance; False also if the run was too small to tell
    trained_depth: int | None = None
    long_example: int | None = None  # the length in tokens that a tenth of the training examples exceed

    def to_facts(self) -> dict[str, str]:
        facts = {
            "Held-out examples": str(self.held_out_examples or "none"),
            "Acceptance length on training examples": self.training_length and f"{self.training_length:.2f}",
            "Overfitted": "yes" if self.is_overfitted else None,
            "Draft positions trained": self.trained_depth,
            "Tokens per example, 90th percentile": self.long_example,
        }
        return {label: str(value) for label, value in facts.items() if value}

    @staticmethod
    def from_facts(facts: Mapping[str, str]) -> TrainingRecord:
        def number(label: str) -> float:
            text = facts.get(label, "")
            return float(text) if text.replace(".", "", 1).isdecimal() else 0.0

        return TrainingRecord(
            int(number("Held-out examples")),
            number("Acceptance length on training examples") or None,
            facts.get("Overfitted") == "yes",
            int(number("Draft positions trained")) or None,
            int(number("Tokens per example, 90th percentile")) or None,
        )


def compare_weights(trained_on: str | None, evaluated_on: str | None) -> str | None:
    """Compare two fingerprints of targets, such as "1b14fd106e763d88+q8_0". Return None if one is unknown."""
    if trained_on is None or evaluated_on is None:
        return None
    if trained_on == evaluated_on:
        return SAME_WEIGHTS
    return OTHER_ROUNDING if trained_on.partition("+")[0] == evaluated_on.partition("+")[0] else OTHER_WEIGHTS


def diagnose(rounds: Sequence[CountedRound], head: Head | None, target_fingerprint: str | None) -> Diagnosis:
    """Return the figures of the diagnosis. Without a head, it has only the groups."""
    bands = sorted(grouped(rounds, lambda each: band_start(each.context)).items())
    by_context = [_group(f"{start} to {(2 * start or SHORTEST_BAND) - 1}", band) for start, band in bands]
    is_mixed = len({each.is_sampled for each in rounds}) > 1
    kinds = grouped(rounds, lambda each: f"{each.kind}, sampled" if is_mixed and each.is_sampled else each.kind)
    by_kind = [_group(kind, own) for kind, own in kinds.items()]
    if head is None:
        return Diagnosis(by_context, by_kind)
    outside = outside_vocabulary(rounds, head)
    return Diagnosis(
        by_context,
        by_kind,
        draft_vocab_size=head.config.draft_vocab_size,
        misses=int(outside.total),
        vocabulary_miss_share=outside.value if outside.total else None,
        training_length=TrainingRecord.from_facts(head.facts).training_length,
        held_out_length=head.config.acceptance_length,
        target_weights=compare_weights(head.config.target_fingerprint, target_fingerprint),
    )


def _group(name: str, rounds: list[CountedRound]) -> RoundGroup:
    drafts = rate(rounds)
    interval = None if drafts.margin is None else [1 + max(drafts.low, 0.0), 1 + drafts.high]
    return RoundGroup(name, 1 + drafts.value, interval, drafts.samples, len(rounds))
