"""evaluate(): transformers against our plain decoding against our speculative decoding."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from ...base.errors import UnservableError, UserError, first_line
from ...base.source import ModelSource
from ...heads.modules import Head
from ..hardware import describe, release_memory
from ..loading import Models, Name
from ..options import EngineOptions
from ..params import SamplingParams, check_number
from ..scheduling.intake import Intake
from .arms import Arms
from .comparison import Comparison
from .prompts import PromptSource, load_prompts, template_kwargs_of_run
from .reference import Reference
from .report import Report
from .teacher_forced import teacher_forced_acceptance

# The largest gap in logprob that rounding can explain (benchmarks/tolerances.py). transformers computes norms and
# returns scores in float32 even for a float64 model, so float64 earns no tighter limit.
TOLERANCES = {"float64": 1e-3, "float32": 1e-3, "float16": 0.125, "bfloat16": 1.0}


def evaluate(
    target: Name | None = None,
    head: Name | Head | None = None,
    prompts: PromptSource = None,
    max_tokens: int = 128,
    reference: Name | None = None,
    *,
    draft_model: Name | None = None,
    num_prompts: int | None = None,
    max_turns: int | None = None,
    column: str | None = None,
    split: str = "train",
    subset: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    injection: bool | None = None,
    batch_sizes: Sequence[int] = (),
    stress: bool = False,
    progress: bool = False,
    **engine_options: Any,
) -> Report:
    """Decode `prompts` greedily in every arm and compare the tokens. docs/evaluation.md explains the arguments."""
    options = EngineOptions.parse(engine_options)
    for name, value in (("max_tokens", max_tokens), ("num_prompts", num_prompts), ("max_turns", max_turns)):
        check_number(name, value, 1, whole=True)
    for size in batch_sizes:
        check_number("a batch size", size, 1, 4096, whole=True)
    tolerance, injection = _from_environment(tolerance, injection)
    if chat_template_kwargs is None:
        chat_template_kwargs = template_kwargs_of_run(head)
    dialogues = load_prompts(
        prompts, column, num_prompts, split=split, subset=subset, chat_template_kwargs=chat_template_kwargs
    )
    other = None if reference is None else ModelSource(reference, options.trust_remote_code)
    models = Models(target, head, draft_model, options, refuse_early=head is None)
    report = Report(models.source.name, None if head is None else models.head_name)
    dtype = str(models.dtype).removeprefix("torch.")
    tolerance = TOLERANCES[dtype] if tolerance is None else tolerance

    greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
    intake = Intake(models.source, models.max_model_len, options.kv_cache_tokens or models.max_model_len)
    asked = tqdm(dialogues, "Asking transformers", unit="prompt", disable=not progress)
    answered = Reference(other or models.source, models.dtype, models.device).answer(asked, max_turns, intake, greedy)
    release_memory()

    turns = [turn for dialogue in answered for turn in dialogue.turns]
    if cause := _why_not_servable(models):
        stats = teacher_forced_acceptance(models, turns)
        return Report.teacher_forced_only(report.target, models.head_name, stats, cause)

    batch = max([4, *batch_sizes])
    longest = max((len(turn.prompt) for turn in turns), default=0) + max_tokens + 1
    room = options.kv_cache_tokens or min(longest, models.max_model_len) * batch
    arms = Arms(models, replace(options, kv_cache_tokens=room, max_num_seqs=max(batch, options.max_num_seqs)), greedy)
    flags: dict[str, Any] = {
        "target": report.target,
        "draft_model": draft_model,
        "reference": reference,
        "max_tokens": max_tokens,
    }
    flags |= {"tolerance": tolerance, "injection": injection, **engine_options, "dtype": dtype}
    head_name = None if isinstance(head, Head) else head
    comparison = Comparison(
        report, arms, tolerance, injection, lambda prompt: _command(head_name, flags | {"prompt_ids": prompt})
    )
    resolved = intake.new_request([0], replace(greedy, max_tokens=1))
    report.settings = {
        "device": describe(models.device),
        "dtype": dtype,
        **({"quantization": options.quantization} if options.quantization else {}),
        "kernels": models.kernels.name,
        "exact": arms.exact,
        "max_tokens": max_tokens,
        "repetition_penalty": resolved.params.repetition_penalty,
        "eos_token_ids": sorted(resolved.stop_ids),
        "tolerance": tolerance,
        "injection": injection,
    }
    arms.warm_up([turn.prompt for turn in turns[:1]])
    for dialogue in tqdm(answered, "Evaluating", unit="prompt", disable=not progress):
        comparison.add(dialogue)
    if comparison.cases:
        report.checks["sampling"] = arms.sampling_check(comparison.cases)
        if stress:
            report.checks["stress"] = arms.stress_check(comparison.cases)
        sizes = tqdm(batch_sizes, "Sweeping batch sizes", disable=not (progress and batch_sizes))
        report.batch_sweep = [arms.sweep(comparison.cases, size) for size in sizes]
    comparison.finish()
    return report


def _why_not_servable(models: Models) -> str | None:
    """Loads the engine's target. Without a head there would be nothing left to measure, so that is an error."""
    try:
        _ = models.target
        return None
    except UnservableError as error:
        if models.head is None:
            raise
        cause = first_line(error)
    release_memory()
    return cause


def _from_environment(tolerance: float | None, injection: bool | None) -> tuple[float | None, bool]:
    if tolerance is None and (text := os.environ.get("DRAFTHEAD_TOLERANCE")):
        try:
            tolerance = float(text)
        except ValueError:
            raise UserError(f"DRAFTHEAD_TOLERANCE must be a number, not {text!r}.") from None
    check_number("tolerance", tolerance, 0, 100)
    if injection is None:
        text = os.environ.get("DRAFTHEAD_INJECTION", "").lower()
        if text not in ("", "1", "true", "on", "0", "false", "off"):
            raise UserError(f"DRAFTHEAD_INJECTION must be 1 or 0, not {text!r}.")
        injection = text not in ("0", "false", "off")
    return tolerance, injection


def _command(head: Name | None, flags: dict[str, Any]) -> str:
    words = ["eval-head", *([] if head is None else [str(head)])]
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words += [f"--{flag}"] if value else [f"--no-{flag}"] if getattr(EngineOptions, name, True) else []
        elif value is not None:
            words += [f"--{flag}", ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)]
    return shlex.join(words)
