"""`forecast`, and its steps.

It generates replies to some of the prompts, and times their prefill (traffic.py, prefill.py). In between, it times real
rounds in every shape (rounds.py). It then counts the rounds that those replies would take with lookup and with heads
of several qualities (simulation.py), and prices them (prediction.py).
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ....base.errors import UserError
from ....base.models.architecture import first_layer_config
from ....heads.config import HeadConfig, layer_settings
from ....heads.eagle import Eagle3Config
from ....heads.kinds import KINDS
from ....heads.modules import Head, build_head
from ...loading import Models, Name
from ..estimate import counted
from ..job import EvalJob
from ..prompts import PromptSource
from ..run import each_note_once
from .forecaster import Forecaster
from .prefill import TimedPrompt
from .result import Forecast, SampleSize
from .traffic import FIRST_WAVE, TrafficSampler

SECONDS = 40  # with Python's start and the simulation, the command then takes under a minute
MEASURING_SHARE = 0.5  # measuring gets this share of the seconds, however long the target takes to load
SWEEP_SHARE = 0.3  # of the time that is spent on measuring
ENOUGH_SWEEPS = 8
MAX_ROWS_READ = 1000
ROWS_CHECKED_EARLY = 32  # before the weights load; any other row is checked when it is taken
DRAFT_VOCAB_SIZE, CPU_DRAFT_VOCAB_SIZE = 32000, 8192  # train-head's default, and that of its short runs on a CPU
NOT_FOR_A_FORECAST = (
    "draft_model", "acceptance_only", "min_acceptance", "min_speedup", "min_gain", "reference", "tolerance", "stress",
    "server",
)  # fmt: skip


def forecast(
    target: Name | None = None, head: Name | Head | None = None, prompts: PromptSource = None, **options: Any
) -> Forecast:
    """Predict what lookup and a head would gain on these prompts on this machine, without a trained head.

    `options` are those of `evaluate`, and `batch_sizes` gives the concurrency. If `head` is given, rounds are timed
    with it, and otherwise with an untrained EAGLE-3 head.
    """
    if isinstance(target, list | tuple):
        raise UserError("a forecast is for one target. Make one for each.")
    started = time.monotonic()
    job = _prepare(head, prompts, options)
    seconds = SECONDS if job.settings.time_limit is None else job.settings.time_limit
    with each_note_once():
        models = Models(target, head, None, job.options)
        replace(job, prompts=job.prompts[:ROWS_CHECKED_EARLY]).check_requests(models)
        if models.head is None:
            models.suggest_mtp_layer("To measure it, name mtp as the head.")
            models = models.with_head(untrained_head(_default_head_config(models)))
        sizes = [int(size) for size in job.settings.batch_sizes] or [1]
        forecaster = Forecaster(models, job.options, sizes, seconds_per_prompt=seconds / 12)
    sampler = TrafficSampler(job, job.intake(models), forecaster)
    _measure(sampler, forecaster, max(started + seconds - time.monotonic(), MEASURING_SHARE * seconds), job)

    assert models.head is not None
    prompts_run = [turn.prompt for turn in sampler.turns]
    sample = SampleSize(
        requests=len(prompts_run),
        prompt_tokens=sum(len(prompt.tokens) for prompt in prompts_run),
        cached_tokens=sum(prompt.cached for prompt in prompts_run),
        reply_tokens=sum(len(turn.reply) for turn in sampler.turns),
    )
    return Forecast(
        target=models.source.name,
        prompt_source=job.prompt_source,
        head=_describe_head(models.head.config, "an untrained" if head is None else f"{models.head_name}, a trained"),
        sample=sample,
        by_batch_size=forecaster.outlooks(sampler.turns, sampler.scale),
        settings=job.with_settings(tolerance=None, injection=None).settings_for_report(models)
        | {"kernels": models.kernels.name},
        warnings=_warnings(sampler, job),
    )


def untrained_head(config: HeadConfig) -> Head:
    """Build a head whose rounds cost what a trained one's do. The caller's random numbers stay as they were."""
    with torch.random.fork_rng(devices=[]):
        return build_head(config)


def _prepare(head: Any, prompts: PromptSource, options: dict[str, Any]) -> EvalJob:
    for name in NOT_FOR_A_FORECAST:
        if options.get(name) is not None and options[name] is not False:
            raise UserError(f"forecast cannot be combined with {name}. Leave one out, or evaluate twice.")
    if isinstance(head, list | tuple):
        raise UserError("a forecast times one head, or none. Leave the others out.")
    if options.get("num_speculative_tokens") == 0:
        raise UserError("num_speculative_tokens is 0, which leaves nothing to forecast. Leave it out.")
    own = {name: options.get(name) for name in ("batch_sizes", "time_limit")}  # only an evaluation refuses this pair
    others = {name: value for name, value in options.items() if name not in (*own, "draft_model")}
    if others.get("num_prompts") is None:
        others["num_prompts"] = MAX_ROWS_READ
    job = EvalJob.prepare([head], prompts, None, **others)
    return job.with_settings(**{name: value for name, value in own.items() if value is not None})


def _default_head_config(models: Models) -> HeadConfig:
    target = first_layer_config(models.source.text_config)
    draft_vocab_size = CPU_DRAFT_VOCAB_SIZE if models.device.type == "cpu" else DRAFT_VOCAB_SIZE
    return Eagle3Config(
        hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=min(draft_vocab_size, target.vocab_size),
        norm_before_fc=True,
        **layer_settings(target),
    )


def _measure(sampler: TrafficSampler, forecaster: Forecaster, seconds: float, job: EvalJob) -> None:
    """Alternate between generating replies and timing rounds, so that a busy spell affects prefill and rounds alike."""
    started = time.monotonic()
    deadline = started + seconds
    latest: Sequence[TimedPrompt] = []
    with job.progress_bar("Forecasting", None) as bar:
        while wave := sampler.next_wave(deadline if latest else deadline - SWEEP_SHARE * seconds, seconds / 6):
            latest = wave
            bar.update(len(wave))
            while forecaster.sweeps < ENOUGH_SWEEPS and forecaster.has_time_to_sweep(deadline):
                if forecaster.sweep_seconds > SWEEP_SHARE * (time.monotonic() - started):
                    break
                forecaster.sweep(latest, min(deadline, time.monotonic() + SWEEP_SHARE * seconds))
    if not sampler.turns:
        raise UserError(f"nothing could be measured: {next(iter(sampler.problems), 'no prompt asks for a reply.')}")
    while forecaster.sweeps < ENOUGH_SWEEPS and forecaster.has_time_to_sweep(deadline):
        forecaster.sweep(latest, deadline)


def _describe_head(config: HeadConfig, kind: str) -> str:
    vocabulary = f"{config.draft_vocab_size} draft tokens" if config.draft_vocab_size else "the whole vocabulary"
    return f"{kind} {KINDS[config.head_type].title} head with {vocabulary}"


def _warnings(sampler: TrafficSampler, job: EvalJob) -> list[str]:
    turns, warnings = sampler.turns, []
    if len(turns) < FIRST_WAVE and sampler.scale > 1:
        warnings.append(f"only {counted(len(turns), 'request')} fitted in the time, so the figures are rough.")
    if problems := sampler.problems:
        warnings.append(f"left out {counted(len(problems), 'request')}. For example, {problems[0]}")
    if lengths := [len(prompt.request.prompt) for prompt, _ in turns if prompt.seconds is None]:
        warnings.append(
            f"{len(lengths)} of {len(turns)} prompts were shortened to {max(lengths)} tokens to save time. The time "
            "for the whole prompts is extrapolated, and --time-limit SECONDS measures more."
        )
    if sampler.cut_by_time:
        warnings.append(
            f"{sampler.cut_by_time} of {len(turns)} replies had not ended when the time was up, so drafting gains more "
            "than is shown. --time-limit SECONDS measures for longer."
        )
    if sampler.cut_by_default_limit > len(turns) / 2:
        warnings.append(
            f"{sampler.cut_by_default_limit} of {len(turns)} replies were cut off at {job.settings.max_tokens} tokens. "
            "If yours run longer, raise --max-tokens."
        )
    return warnings
