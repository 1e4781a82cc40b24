"""What an evaluation was asked for. Every head and every arm gets the same."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from ...base.data.conversations import Dialogue
from ...base.hardware import describe, release_memory
from ...base.models.source import ModelSource
from ..loading import Models
from ..options import EngineOptions
from ..params import SamplingParams
from ..scheduling.intake import Intake
from ..targets.precision import Precision
from .reference import AnsweredDialogue, Reference
from .time_limit import Deadline

# The largest gap in logprob that rounding can explain (benchmarks/tolerances.py). transformers computes norms and
# returns scores in float32 even for a float64 model, so float64 earns no tighter limit.
TOLERANCES = {"float64": 1e-3, "float32": 1e-3, "float16": 0.125, "bfloat16": 1.0}
# The reference has the same quantized weights, so what a scheme adds is the rounding of inputs to 8 bits.
INTEGER_TOLERANCE = 1.0


@dataclass(frozen=True)
class Trial:
    dialogues: list[Dialogue]
    max_turns: int | None
    max_tokens: int
    temperature: float  # of the replies that are measured; those compared with the reference are always greedy
    reference: ModelSource | None  # if not the target
    tolerance: float | None  # None goes by the precision
    injection: bool
    options: EngineOptions
    flags: dict[str, Any]  # the draft model and the engine options, as far as they were given
    limit: Deadline
    progress: bool

    @property
    def greedy(self) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=self.max_tokens)

    def measured(self, prompt_number: int) -> SamplingParams:
        """A prompt's seed is its number, so every arm and every head samples the same reply."""
        if not self.temperature:
            return self.greedy
        return replace(self.greedy, temperature=self.temperature, seed=prompt_number)

    def tolerance_for(self, precision: Precision) -> float:
        """That of the coarsest rounding which the engine does, unless the user chose one."""
        if self.tolerance is not None:
            return self.tolerance
        of_dtypes = max(TOLERANCES[dtype_name(dtype)] for dtype in (precision.weights, precision.kv_cache))
        return max(of_dtypes, INTEGER_TOLERANCE) if precision.integer_inputs else of_dtypes

    def bar(self, items: Any, title: str, **settings: Any) -> Any:
        return tqdm(items, title, unit="prompt", disable=not self.progress, **settings)

    def intake(self, models: Models) -> Intake:
        return Intake(models.source, models.max_model_len, self.options.kv_cache_tokens or models.max_model_len)

    def ask_reference(self, models: Models) -> list[AnsweredDialogue]:
        """transformers' model is freed before this returns."""
        reference = Reference(self.reference or models.source, models.dtype, models.device)
        with self.bar(self.dialogues, "Asking transformers") as asked:
            answered = reference.answer(asked, self.max_turns, self.intake(models), self.greedy, self.limit)
        del reference
        release_memory()
        return answered

    def settings(self, models: Models) -> dict[str, Any]:
        """For a report. Sampling follows the target's generation_config.json in all but the temperature."""
        request = self.intake(models).new_request([0], replace(self.greedy, max_tokens=1))
        cutoffs = {name: getattr(request.params, name) for name in ("top_p", "top_k", "min_p")}
        return {
            "device": describe(models.device),
            "dtype": dtype_name(models.dtype),
            **({"quantization": self.options.quantization} if self.options.quantization else {}),
            **_narrow_settings(models.precision),
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            **(cutoffs if self.temperature else {}),
            "repetition_penalty": request.params.repetition_penalty,
            "eos_token_ids": sorted(request.stop_ids),
        }

    def replay_command(self, models: Models, head: str | None, prompt: list[int], **more: Any) -> str:
        flags = {
            "target": models.source.name,
            "reference": self.reference and self.reference.name,
            "max_tokens": self.max_tokens,
            "injection": self.injection,
            **self.flags,
            "dtype": dtype_name(models.dtype),
            **more,
            "prompt_ids": prompt,
        }
        words = ["eval-head", *([] if head is None else [head])]
        for name, value in flags.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words += [f"--{flag}"] if value else [f"--no-{flag}"] if getattr(EngineOptions, name, True) else []
            elif value is not None:
                words += [f"--{flag}", ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)]
        return shlex.join(words)


def _narrow_settings(precision: Precision) -> dict[str, str]:
    """What is rounded to another format than the dtype."""
    settings = {"matmul_inputs": "int8"} if precision.integer_inputs else {}
    if precision.kv_cache != precision.weights:
        settings["kv_cache_dtype"] = dtype_name(precision.kv_cache)
    return settings


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
