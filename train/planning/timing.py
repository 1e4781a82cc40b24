"""Measures how long each kind of a run's work takes on this machine, by doing a little of it.

The target generates the first few samples, and a throwaway head takes a few real steps on them. Every rank does the
same work, because the target may be split over them.
"""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...base.data.rows import Dropped
from ...base.hardware import release_memory, synchronize
from ...base.models.architecture import FINAL
from ...heads.modules import build_head
from ..data.batches import Batches
from ..data.examples import REPLY, Example
from ..data.generation import TextGenerator
from ..data.shards import as_dataset
from ..data.stored_replies import TimingJournal
from ..data.stored_text import StoredText
from ..fitting.loop import Trainer, explaining_out_of_memory
from ..objectives import build_objective
from ..progress import spending, stage
from ..ranks import on_main, set_micro_batches
from ..teacher.engine_model import EngineGenerator
from ..teacher.teacher import Teacher
from .plan import Plan

REPEAT_SECONDS = 2  # A measurement is repeated, up to three times, until it has taken this long.
TIMED_PREFILL_TOKENS = 256
TIMED_ROUNDS, WIDEST_TIMED_ROUND = 4, 64  # In wider rounds, a token hardly gets any cheaper.
# In an evaluation transformers generates each reply once, and the engine does so in each mode and for the acceptance.
ENGINE_PASSES = 3.5
EVALUATION_PREFILLS = 8  # Each pass and each check prefills the prompt.
WARM_UP_TOKENS, WARM_UP_PREFILLS = 250, 3  # Starting and checking its engines costs about this much.
ENGINE_SPEEDUP = 3  # over transformers, where the engine is not loaded and so cannot be timed
SHORTEST_REPLY = 20  # Under a time limit, it generates at least this many tokens.


class FirstSamples(NamedTuple):
    """The samples that were made for the timing."""

    examples: list[Example]
    size: int
    seconds_each: float  # the time to make one more
    are_kept: bool  # whether the run uses their replies, and so need not generate them again

    @property
    def mean_length(self) -> float:
        return statistics.fmean(len(example.tokens) for example in self.examples)

    @property
    def typical(self) -> Example:
        return min(self.examples, key=lambda example: abs(len(example.tokens) - self.mean_length))

    @property
    def examples_per_sample(self) -> float:
        return len(self.examples) / self.size


class TargetTimes(NamedTuple):
    """The seconds for the target's work other than generation."""

    features: float  # computing those of an average example
    loading: float  # loading it in the engine and in transformers
    token: float  # one token in transformers
    engine_token: float
    prefill: float  # prefilling an average prompt
    reply_tokens: float  # the length of an evaluated reply

    def evaluation(self, prompts: int) -> float:
        return self._evaluation(prompts, self.reply_tokens)

    @property
    def shortest_evaluation(self) -> float:
        return self._evaluation(1, min(self.reply_tokens, SHORTEST_REPLY))

    def _evaluation(self, prompts: int, reply_tokens: float) -> float:
        start = self.loading + WARM_UP_TOKENS * self.engine_token + WARM_UP_PREFILLS * self.prefill
        per_token = self.token + ENGINE_PASSES * self.engine_token
        per_prompt = reply_tokens * per_token + EVALUATION_PREFILLS * self.prefill
        return start + prompts * per_prompt if prompts else 0.0


class HeadTimes(NamedTuple):
    """The seconds for the head's work, on examples of average length."""

    step: float
    measured_example: float  # measuring the acceptance on one example


def time_first_samples(
    plan: Plan, teacher: Teacher, accelerator: Any, first_size: int, allowed_seconds: Callable[[], float]
) -> FirstSamples:
    """Make the first samples. `allowed_seconds` is asked once the target has loaded.

    Larger batches generate faster, so the batch grows for as long as the time allows, and the last one counts.
    """
    corpus, data = plan.corpus, plan.recipe.data
    # Ranks that share one target must skip the same replies, so all read the journal before they wait for the target.
    journal = TimingJournal(corpus.timing_journal if corpus.generates else None)
    recorder = _LengthRecorder(teacher.generator()) if corpus.generates else None
    # Without a time budget a recipe always gives the same text, so replies from smaller batches may have to be dropped.
    are_kept = corpus.generates and (plan.time_chooses_samples or not teacher.replies_depend_on_batch)
    journal.writable = are_kept and accelerator.is_main_process
    journaled = recorder and _LengthRecorder(journal.around(recorder))
    available = min(corpus.size, data.shard_size)
    dialogues, examples = corpus.dialogues(Dropped()), list[Example]()
    made, size, end = 0, min(first_size, available), time.monotonic() + allowed_seconds()
    with stage("Timing the target", unit="text") as progress, spending("text"):
        while True:
            started, rows = time.monotonic(), list(itertools.islice(dialogues, size))
            examples += corpus.examples(range(made, made + size), rows, journaled, progress.update)
            calls, new_share = [], 1.0
            if recorder and journaled:  # An interrupted run has left some replies in the journal, which take no time.
                calls = recorder.take_calls()
                new_share = sum(map(len, calls)) / max(1, sum(map(len, journaled.take_calls())))
            made, seconds_each = made + size, (time.monotonic() - started) / (size * new_share or 1)
            affordable = int((end - time.monotonic()) / max(seconds_each, 1e-9)) if new_share else size
            next_size = on_main(accelerator, functools.partial(min, affordable, available - made, data.max_num_seqs))
            if next_size < (2 * size if new_share else 1):
                break
            size = next_size
    full_size = min(WIDEST_TIMED_ROUND, data.max_num_seqs, available, corpus.size - made)
    is_engine = recorder is not None and isinstance(recorder.generator, EngineGenerator)
    if recorder and is_engine and plan.recipe.time is None and new_share == 1 and full_size >= 2 * size:
        seconds_each = _seconds_in_full_batches(recorder.generator, calls, seconds_each, size, full_size)
    return FirstSamples(examples, made, 0.0 if isinstance(corpus, StoredText) else seconds_each, are_kept)


class _LengthRecorder:
    """Wraps a generator, and records the lengths of the replies to each call."""

    def __init__(self, generator: TextGenerator) -> None:
        self.generator = generator
        self._calls: list[list[int]] = []

    def __call__(self, *arguments: Any, **options: Any) -> list[list[int]]:
        replies = self.generator(*arguments, **options)
        self._calls.append([len(reply) for reply in replies])
        return replies

    def take_calls(self) -> list[list[int]]:
        calls, self._calls = self._calls, []
        return calls


def _seconds_in_full_batches(
    generator: TextGenerator, calls: list[list[int]], seconds_each: float, size: int, full_size: int
) -> float:
    """Convert the seconds per sample in a batch of `size` to those in a batch of `full_size`, by timing a few rounds.

    Only decoding gets cheaper. The rest of the measured time, such as prefill, stays the same per sample.
    """

    def time_round(width: int) -> float:
        prompts, started = [[token] for token in range(width)], time.monotonic()
        generator(prompts, list(range(width)), [TIMED_ROUNDS] * width, temperature=0, tick=lambda: None)
        return (time.monotonic() - started) / TIMED_ROUNDS

    widths = sorted({1, max(1, size // 4), size, full_size})
    round_seconds = [time_round(width) for width in widths]
    running = np.array([sum(length > at for length in lengths) for lengths in calls for at in range(max(lengths))])
    decoding = np.interp(running, widths, round_seconds).sum() / size
    full_decoding = np.interp(running * full_size / size, widths, round_seconds).sum() / full_size
    return float(max(0.0, seconds_each - decoding) + full_decoding)


def time_target(plan: Plan, teacher: Teacher, accelerator: Any, samples: FirstSamples) -> TargetTimes:
    cache, model, tokens = teacher.cache, teacher.model, samples.typical.tokens
    token = _seconds(lambda: model.compute_features([[0]], [FINAL]), accelerator)
    engine_token = token / ENGINE_SPEEDUP
    if cache.backend is not model:  # The engine leaves out a text's last token.
        engine_token = _seconds(lambda: cache.backend.compute_features([[0, 0]], [FINAL]), accelerator)
    if cache.store.room and tokens not in cache:  # The timed steps need these features anyway.
        needed = plan.excerpts.positions(samples.typical.marks)
        per_token = _seconds(lambda: cache.features_of([tokens], [needed]), accelerator, repeats=1) / len(tokens)
    else:
        start = tokens[:TIMED_PREFILL_TOKENS]
        per_token = _seconds(lambda: cache.backend.compute_features([start], cache.taps), accelerator, 1) / len(start)

    recipe = plan.recipe
    mean_reply = statistics.fmean(example.marks.count(REPLY) for example in samples.examples)
    evaluates_such_rows = recipe.data.path is not None and recipe.eval.prompts is None
    reply_tokens = min(recipe.eval.max_tokens, mean_reply) if evaluates_such_rows else recipe.eval.max_tokens
    prefill = per_token * (samples.mean_length - mean_reply)
    loading = 2 * statistics.fmean(teacher.loading_seconds.values())
    return TargetTimes(per_token * samples.mean_length, loading, token, engine_token, prefill, reply_tokens)


def time_head(plan: Plan, teacher: Teacher, accelerator: Any, samples: FirstSamples) -> HeadTimes:
    """Time a throwaway head on a whole batch of copies of one example."""
    recipe, example = plan.recipe, samples.typical
    batches = Batches(as_dataset([example]), teacher, 1, recipe.train.batch_size, recipe.seed, excerpts=plan.excerpts)
    layout = plan.step_layout(accelerator.num_processes, int(batches.lengths[0]), teacher.free_bytes)
    set_micro_batches(accelerator, layout.micro_batches)
    head = build_head(plan.head_config).to(teacher.device)
    objective = build_objective(head, teacher.model, recipe.train, layout.low_memory)
    trainer = Trainer(accelerator, recipe, objective, batches)
    with explaining_out_of_memory(accelerator, recipe):
        step = _seconds(functools.partial(trainer.update, [0] * recipe.train.batch_size, 0.0), accelerator)
        measured_example = _seconds(trainer.acceptance, accelerator, repeats=2)
    del trainer, objective, head
    accelerator.free_memory()
    release_memory()
    length_ratio = samples.mean_length / len(example.tokens)
    return HeadTimes(step * length_ratio, measured_example * length_ratio)


def _seconds(work: Callable[[], Any], accelerator: Any, repeats: int = 3) -> float:
    """Return the shortest time of a few calls, since the first includes one-off costs. Slow work runs only once."""
    times: list[float] = []
    while len(times) < repeats and (not times or on_main(accelerator, lambda: sum(times) < REPEAT_SECONDS)):
        started = time.monotonic()
        work()
        synchronize(accelerator.device)
        times.append(time.monotonic() - started)
    return min(times)
