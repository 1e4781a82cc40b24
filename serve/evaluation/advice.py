"""The rules that name the cause of a weak head and say what to do. Each is silent unless the counts support it.

Prompts differ from each other far more than rounds do, so the rules count prompts, and compare 95% intervals.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...base.stats import Ratio
from ...heads.config import LayeredConfig
from ...heads.modules import Head
from ...heads.mtp import MtpConfig
from ..options import EngineOptions
from .diagnosis import (
    CountedRound,
    TrainingRecord,
    band_start,
    compare_weights,
    grouped,
    outside_vocabulary,
    rate,
    survival,
)
from .results import OTHER_ROUNDING, OTHER_WEIGHTS, Advice, Performance

MIN_PROMPTS, MIN_ROUNDS = 5, 100  # no rule rests on fewer
CLEARLY_FEWER = 0.7  # a group is weak if it accepts less than this share of the drafts that another accepts...
LEAST_DIFFERENCE = 0.1  # ...and at least this many fewer per round
HARDLY_ANY = 0.1  # a head has learned almost nothing if it gets less than this share of its drafts right
MANY_MISSES, MOST_MISSES = 0.2, 0.5  # as shares of the misses that the draft vocabulary causes
VOCABULARY_GROWTH = 4
DEFAULT_MAX_LENGTH = 2048  # of a training example


@dataclass(frozen=True)
class Observations:
    """All that the rules may use."""

    rounds: Sequence[CountedRound]
    head: Head
    head_name: str
    target: str
    target_fingerprint: str | None
    options: EngineOptions
    fails_self_check: bool
    is_standard_shape: bool  # whether the drafts were those with which the head's held-out figure was measured
    has_own_prompts: bool  # False for the built-in ones
    performance: Performance

    @cached_property
    def record(self) -> TrainingRecord:
        return TrainingRecord.from_facts(self.head.facts)

    @cached_property
    def alike(self) -> Sequence[CountedRound]:
        """Return the greedy rounds, if there are any. Sampled replies accept fewer drafts, whatever the head."""
        return [each for each in self.rounds if not each.is_sampled] or self.rounds

    @cached_property
    def greedy(self) -> Ratio:
        return rate(each for each in self.rounds if not each.is_sampled)

    @cached_property
    def outside(self) -> Ratio:
        return outside_vocabulary(self.alike, self.head)

    @cached_property
    def hit_rate(self) -> float:
        """Return the share of the drafts that were right, where the head was able to draft the right token."""
        hits = sum(each.accepted for each in self.alike)
        return hits / max(hits + (1 - self.outside.value) * self.outside.total, 1)

    @property
    def held_out_drafts(self) -> float | None:
        """Return the drafts per round that the head accepted in training, if they can be compared with these."""
        length = self.head.config.acceptance_length
        return length - 1 if length is not None and self.is_standard_shape else None

    @property
    def has_other_target(self) -> bool:
        weights = compare_weights(self.head.config.target_fingerprint, self.target_fingerprint)
        return self.fails_self_check and weights in (OTHER_WEIGHTS, OTHER_ROUNDING)

    def warm_start(self, *settings: str) -> str:
        return warm_start_command(self.target, self.head_name, self.options, *settings)


def warm_start_command(target: str, head: str, options: EngineOptions, *settings: str) -> str:
    """Return the command that trains the head further, on the user's own file."""
    words = ["train-head", "--target", target, "--data", "FILE", "--output", "NEW"]
    words += ["--quantization", options.quantization] if options.quantization else []
    words += ["trust_remote_code=true"] if options.trust_remote_code else []
    return shlex.join([*words, f"head.init_from={head}", *settings])


def advise(seen: Observations) -> list[Advice]:
    """Return the advice of every rule that applies, with the most basic cause first."""
    rules = {
        "target": _changed_target,
        "untrained": _hardly_any_hits,
        "vocabulary": _small_vocabulary,
        "overfitting": _overfitted,
        "prompts": _unfamiliar_prompts,
        "context": _long_contexts,
        "kind": _weak_kinds,
        "position": _weak_later_drafts,
        "speed": _slower_than_lookup,
    }
    return [Advice(cause, text) for cause, rule in rules.items() if (text := rule(seen))]


def _is_ample(ratio: Ratio) -> bool:
    return ratio.samples >= MIN_PROMPTS and ratio.total >= MIN_ROUNDS


def _is_far_below(weak: float, other: float) -> bool:
    return weak < min(CLEARLY_FEWER * other, other - LEAST_DIFFERENCE)


def _is_clearly_below(weak: Ratio, other: Ratio) -> bool:
    return _is_ample(weak) and _is_ample(other) and _is_far_below(weak.value, other.value) and weak.high < other.low


def _changed_target(seen: Observations) -> str | None:
    expected = seen.held_out_drafts
    does_as_well = expected is not None and seen.greedy.total and seen.greedy.value >= expected > HARDLY_ANY
    if not seen.has_other_target or does_as_well:
        return None
    return (
        "The target has changed since training, enough to change the head's inputs. If this is the target that you "
        f"serve, refresh the head on your requests: {seen.warm_start()}"
    )


def _hardly_any_hits(seen: Observations) -> str | None:
    config = seen.head.config
    if not _is_ample(seen.greedy) or seen.hit_rate >= HARDLY_ANY or seen.outside.value >= MOST_MISSES:
        return None
    if config.acceptance_length is not None and config.acceptance_length < 1 + HARDLY_ANY:
        return (
            "The head has learned almost nothing: hardly a draft was accepted, here or on its own held-out rows. Train "
            "it for longer, with a larger --time or --max-steps."
        )
    if seen.head.probe is not None:  # it is read correctly, so the target or the prompts are the cause
        return None
    guesses = ["--taps"] * config.has_taps + ["--rope-theta"] * isinstance(config, LayeredConfig)
    check = f"Hardly a draft was accepted, and the head has no self-check. Check that it is one for {seen.target}."
    if not guesses:
        return check
    return f"{check} If it is, its config may be incomplete, so set {' and '.join(guesses)} as in its training."


def _small_vocabulary(seen: Observations) -> str | None:
    """More draft tokens help only a head that can predict those that it has, unless it has hardly any."""
    size, least_share = seen.head.config.draft_vocab_size, MANY_MISSES if seen.hit_rate >= HARDLY_ANY else MOST_MISSES
    if size is None or not _is_ample(seen.outside) or seen.outside.low < least_share:
        return None
    larger, whole = VOCABULARY_GROWTH * size, seen.head.config.vocab_size or math.inf
    return (
        f"In {seen.outside.value:.0%} of the misses, the right token is not among the head's {size} draft tokens. "
        f"Train with head.draft_vocab_size={larger if larger < whole else 'null'}, which makes "
        f"drafting slower, or add the tokens of your own requests by a warm start: {seen.warm_start()}"
    )


def _overfitted(seen: Observations) -> str | None:
    training, held_out = seen.record.training_length, seen.head.config.acceptance_length
    if not seen.record.is_overfitted or training is None or held_out is None:
        return None
    return (
        f"The head does much better on its training rows ({training:.2f}) than on held-out rows ({held_out:.2f}). "
        "Train it on more text, with more rows in --data or a larger --num-samples."
    )


def _unfamiliar_prompts(seen: Observations) -> str | None:
    expected, found, examples = seen.held_out_drafts, seen.greedy, seen.record.held_out_examples
    if expected is None or seen.has_other_target or not seen.has_own_prompts:
        return None
    if found.margin is None or not _is_ample(found) or examples < MIN_PROMPTS:
        return None
    margin = found.margin * math.sqrt(1 + found.samples / examples)  # the held-out figure is an estimate too
    if not _is_far_below(found.value, expected) or found.value + margin >= expected:
        return None
    return (
        f"The acceptance length is {1 + found.value:.2f} here, but was {1 + expected:.2f} on the head's held-out rows, "
        f"so these prompts are unlike its training text. Train it on other requests like them: {seen.warm_start()}"
    )


def _long_contexts(seen: Observations) -> str | None:
    edges = sorted({band_start(each.context) for each in seen.alike})
    longest = 2 * edges[-1]
    for edge in reversed(edges[1:]):
        if (seen.record.long_example or 0) > edge:  # many training rows were that long
            continue
        short = rate(each for each in seen.alike if each.context < edge)
        long = rate(each for each in seen.alike if each.context >= edge)
        if _is_clearly_below(long, short):
            command = seen.warm_start(*[f"data.max_length={longest}"] if longest > DEFAULT_MAX_LENGTH else [])
            return (
                f"The acceptance length falls from {1 + short.value:.2f} to {1 + long.value:.2f} beyond {edge} tokens "
                f"of context. Train the head on rows that long: {command}"
            )
    return None


def _weak_kinds(seen: Observations) -> str | None:
    """A kind that does as well as the held-out rows did is not weak. The others are easy, as schemas often are."""
    weak, expected = [], seen.held_out_drafts
    for kind, rounds in grouped(seen.alike, lambda each: each.kind).items():
        if not _is_ample(own := rate(rounds)) or (expected is not None and own.high >= expected):
            continue
        if _is_clearly_below(own, rest := rate(each for each in seen.alike if each.kind != kind)):
            weak.append(f"{kind!r:.40} ({1 + own.value:.2f}, against {1 + rest.value:.2f} for the rest)")
    if not weak:
        return None
    return (
        f"The head is weak on rows of the kind {' and '.join(weak)}. If its training text had few of them, train it "
        f"on a file with more: {seen.warm_start()}"
    )


def _weak_later_drafts(seen: Observations) -> str | None:
    """Later drafts are always somewhat harder, so this speaks only if a change to the head would address them."""
    if not seen.is_standard_shape:
        return None
    depth = seen.record.trained_depth
    if isinstance(seen.head.config, MtpConfig) and depth is None:
        position = 1
        remedy = f"Fine-tuning trains an MTP layer to draft from its own output too: {seen.warm_start()}"
    elif not isinstance(seen.head.config, LayeredConfig | MtpConfig):
        position = 1
        remedy = "This kind of head does not see its own earlier drafts. Train one that does: --head-type eagle3"
    elif depth is not None and seen.head.config.max_depth is None:
        position = depth
        remedy = f"The head was not trained that deep. Train it further: {seen.warm_start('train.unroll_steps=3')}"
    else:
        return None
    first, later = survival(seen.alike, 0), survival(seen.alike, position)
    was_drafted = any(each.accepted == position and each.missed is not None for each in seen.alike)
    if not was_drafted or not _is_clearly_below(later, first):
        return None
    return (
        f"The first draft is right in {first.value:.0%} of the rounds, but draft {position + 1} in only "
        f"{later.value:.0%} of those that reach it. {remedy}"
    )


def _slower_than_lookup(seen: Observations) -> str | None:
    interval = seen.performance.gain_interval
    if interval is None or interval[1] >= 1 or len({reply.prompt for reply in seen.performance.replies}) < MIN_PROMPTS:
        return None
    forecast = shlex.join(["eval-head", "--target", seen.target, "--prompts", "FILE", "--forecast"])
    return (
        "With these settings, lookup alone is faster on this machine, so serve without this head. To see what "
        f"acceptance length a head would need: {forecast}"
    )
