"""What an evaluation was asked to do. Every step and every head gets the same job."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from tqdm import tqdm

from ...base.data.conversations import Dialogue
from ...base.errors import UserError, suggest
from ...base.hardware import describe
from ...base.models.opening import open_model
from ...base.models.source import ModelSource
from ..loading import Models, Name
from ..options import EngineOptions
from ..params import SamplingParams
from ..request import Request
from ..scheduling.intake import Intake
from ..targets.precision import Precision
from .gain import check_gain
from .prompts import (
    PromptSource,
    PromptTurn,
    check_requests,
    count_own_fields,
    describe_source,
    load_prompts,
    template_kwargs_of_run,
)
from .results import Performance
from .settings import IN_REPLAY, IN_REPORT, EvalSettings
from .time_limit import TimeLimit

# The largest gap in logprob that rounding can explain, as benchmarks/tolerances.py measures it. transformers computes
# norms and returns scores in float32 even for a float64 model, so float64 gets no tighter limit.
TOLERANCES = {"float64": 1e-3, "float32": 1e-3, "float16": 0.125, "bfloat16": 1.0}
# The reference has the same quantized weights as the engine, so this covers only the rounding of inputs to 8 bits.
INTEGER_TOLERANCE = 1.0


@dataclass(frozen=True)
class EvalJob:
    """The checked settings of one call to `evaluate`, with its prompts loaded."""

    settings: EvalSettings
    options: EngineOptions
    given_options: dict[str, Any]  # only those engine options that the user set
    draft_model: Name | None
    prompts: list[Dialogue]
    prompt_source: str
    reference: ModelSource | None  # None if the reference is the target itself
    limit: TimeLimit
    has_own_prompts: bool  # False for the built-in ones

    @staticmethod
    def prepare(
        heads: list[Any], prompts: PromptSource, draft_model: Name | None, num_targets: int = 1, /, **keywords: Any
    ) -> EvalJob:
        """Check the arguments of `evaluate`, and load the prompts. No weights are loaded yet."""
        own_names, engine_names = ([item.name for item in fields(kind)] for kind in (EvalSettings, EngineOptions))
        for name in keywords.keys() - {*own_names, *engine_names}:
            raise UserError(f"{name} is not an option of the evaluation. {suggest(name, own_names + engine_names)}")
        if not heads:
            raise UserError("the list of heads is empty. Name one, or pass None to evaluate lookup alone.")
        given_options = {name: value for name, value in keywords.items() if name in engine_names}
        given_settings = {name: value for name, value in keywords.items() if name in own_names and value is not None}
        options, settings = EngineOptions(**given_options), EvalSettings(**given_settings).with_environment()
        settings.refuse_conflicts(len(heads), num_targets)
        if settings.min_gain is not None:
            _check_gain_is_measured(options, draft_model is not None or all(head is not None for head in heads))
        limit = TimeLimit(settings.time_limit)

        template_kwargs = settings.chat_template_kwargs
        dialogues = load_prompts(
            prompts,
            settings.column,
            settings.num_prompts,
            split=settings.split,
            subset=settings.subset,
            ignore_fields=settings.ignore_fields,
            chat_template_kwargs=template_kwargs_of_run(heads[0]) if template_kwargs is None else template_kwargs,
        )
        source = settings.prompt_source or describe_source(prompts, len(dialogues))
        reference = None if settings.reference is None else open_model(settings.reference, options.trust_remote_code)
        return EvalJob(
            settings, options, given_options, draft_model, dialogues, source, reference, limit, prompts is not None
        )

    def with_settings(self, **changes: Any) -> EvalJob:
        return replace(self, settings=replace(self.settings, **changes))

    def with_tolerance_for(self, precision: Precision) -> EvalJob:
        """Choose the tolerance that suits the coarsest rounding in `precision`, unless the user has set one."""
        if self.settings.tolerance is not None:
            return self
        tolerance = max(TOLERANCES[dtype_name(dtype)] for dtype in (precision.weights, precision.kv_cache))
        if precision.integer_inputs:
            tolerance = max(tolerance, INTEGER_TOLERANCE)
        return self.with_settings(tolerance=tolerance)

    @property
    def greedy(self) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=self.settings.max_tokens)

    def measured_params(self, prompt_number: int) -> SamplingParams:
        """Return the parameters with which acceptance and speed are measured, wherever a row has none of its own.

        A prompt's seed is its number, so that every decoding mode and every head samples the same reply.
        """
        return replace(self.greedy, temperature=self.settings.temperature, seed=prompt_number)

    def check_requests(self, models: Models) -> list[tuple[str, Request]]:
        """Refuse the rows that this target cannot honour, before any slow step."""
        has_requests = any(dialogue.request for dialogue in self.prompts)
        return check_requests(self.prompts, self.intake(models)) if has_requests else []

    def intake(self, models: Models) -> Intake:
        """Return what makes the engine's requests, for steps that run without an engine."""
        return Intake(models.source, models.max_model_len, self.options.kv_cache_tokens or models.max_model_len)

    def progress_bar(self, title: str, items: Iterable[Any] | None, total: int | None = None) -> Any:
        return tqdm(items, title, total, unit="prompt", disable=not self.settings.progress)

    def check_minimums(
        self, acceptance_length: float | None, performance: Performance | None
    ) -> dict[str, dict[str, Any]]:
        """Return a check for each minimum that the user set. A figure that was not measured fails its check."""
        performance = performance or Performance()
        checks = {}
        for name, value in (("min_acceptance", acceptance_length), ("min_speedup", performance.speedup)):
            if (minimum := getattr(self.settings, name)) is not None:
                found = "not measured" if value is None else f"{value:.3f}"
                is_met = value is not None and bool(value >= minimum)
                checks[name] = {"passed": is_met, "summary": f"{found}, and the minimum is {minimum:g}"}
        if self.settings.min_gain is not None:
            checks["min_gain"] = check_gain(performance, float(self.settings.min_gain))
        return checks

    def settings_for_report(self, models: Models) -> dict[str, Any]:
        """List what the results depend on. All sampling settings except the temperature are the target's own."""
        precision, quantization = models.precision, self.options.quantization
        listed: dict[str, Any] = {"device": describe(models.device), "dtype": dtype_name(models.dtype)}
        if quantization:
            listed["quantization"] = quantization
        if precision.integer_inputs:
            listed["matmul_inputs"] = "int8"
        if precision.kv_cache != precision.weights:
            listed["kv_cache_dtype"] = dtype_name(precision.kv_cache)
        listed |= self.settings.shown(IN_REPORT)
        if counts := count_own_fields(self.prompts):
            listed["rows_with_own"] = ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()))
        request = self.intake(models).new_request([0], replace(self.greedy, max_tokens=1))
        if self.settings.temperature:
            listed |= {name: getattr(request.params, name) for name in ("top_p", "top_k", "min_p")}
        listed["repetition_penalty"] = request.params.repetition_penalty
        return listed | {"eos_token_ids": sorted(request.stop_ids)}

    def replay_command(self, models: Models, head: str | None, turn: PromptTurn) -> str:
        """Return the eval-head command that repeats the comparison for this one prompt."""
        values = {
            "target": models.source.name,
            "draft_model": self.draft_model,
            **self.settings.shown(IN_REPLAY),
            **self.given_options,
            "dtype": dtype_name(models.dtype),
            "prompt_ids": turn.tokens,
            "prompt_request": turn.own and turn.own.to_json(),
        }
        if head is None:  # these describe a head, and are refused without one
            values |= {"taps": None, "rope_theta": None}
        words = ["eval-head"] if head is None else ["eval-head", head]
        for name, value in values.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif isinstance(value, Mapping):
                words += [f"--{flag}", json.dumps(value)]
            elif value is not None:
                words += [f"--{flag}", ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)]
        return shlex.join(words)


def _check_gain_is_measured(options: EngineOptions, has_drafter: bool) -> None:
    if not has_drafter:
        raise UserError("min_gain compares a head with lookup alone. Name a head, or gate lookup with min_speedup.")
    if not options.lookup or options.num_speculative_tokens == 0:
        setting = "num_speculative_tokens is 0" if options.lookup else "lookup is off"
        raise UserError(
            f"min_gain compares a head with lookup alone, but {setting}. Leave that out, or gate with min_speedup."
        )


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
