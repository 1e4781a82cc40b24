"""How long a run will take, from the target's size and one timed matmul. No weights are needed."""

from __future__ import annotations

import bisect
import functools
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...base.hardware import synchronize
from ...base.models.architecture import matrices, text_decoder

USUAL_REPLY = 600  # tokens: replies average limit * 600 / (limit + 600), as SmolLM2's roughly do
TRANSFORMERS_BATCH = 16
TIMING_SECONDS = 0.4
EVALUATION_SHARE = 0.1  # of a time budget
CURVE_SHARE = 0.1  # what the learning curve adds to training


class Speeds(NamedTuple):
    """What one way of running a model makes of the hardware."""

    efficiency: float  # the share of a bare matmul's rate that it reaches
    free_rows: int  # a pass over fewer rows takes as long, since reading the weights sets its pace
    layer_seconds: float  # of Python and launches, a pass
    row_seconds: float  # of the host's work for each row


# A CPU's were fitted to runs of SmolLM2-135M. A GPU's follow from its data sheet, and have not been measured.
_ENGINE = {"cpu": Speeds(0.9, 4, 1e-4, 1e-4), "cuda": Speeds(0.5, 200, 1e-4, 5e-5)}
_TRANSFORMERS = {"cpu": Speeds(0.55, 16, 1e-3, 2e-5), "cuda": Speeds(0.6, 200, 1e-3, 0)}
_TRAINING = {"cpu": Speeds(0.47, 0, 4e-3, 1e-5), "cuda": Speeds(0.35, 0, 4e-3, 0)}
_INTEGER_SPEEDUP = 2.0  # roughly, of the engine's arithmetic on a CPU over float32
_LOADED_PARAMETERS_A_SECOND = 1e8


@functools.cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second: the best of many tries, since a process's first ones run slowly."""
    size = 768 if device.type == "cpu" else 4096
    matrix, seconds = torch.ones(size, size, dtype=dtype, device=device), list[float]()
    while len(seconds) < 3 or sum(seconds) < TIMING_SECONDS:
        started = time.perf_counter()
        matrix @ matrix
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def usual_reply(limit: int) -> float:
    return limit * USUAL_REPLY / (limit + USUAL_REPLY)


def active_parameters(model: Any) -> int:
    """Those of its layers' matrices that one token meets: of stacked experts, only the chosen ones."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    weights = [matrix.weight for matrix in matrices(text_decoder(model))]
    return sum(
        chosen * weight[0].numel() if weight.ndim == 3 and isinstance(chosen, int) else weight.numel()
        for weight in weights
    )


@dataclass(frozen=True)
class Workload:
    """A run's sizes. Parameters are those that one token meets."""

    device: torch.device
    target_dtype: torch.dtype
    head_dtype: torch.dtype  # of its matmuls
    target_parameters: int  # of the layers
    output_parameters: int
    target_layers: int
    head_parameters: int
    depth: int  # of the unroll
    anchors: int | None  # of a block head, which drafts from that many positions of an example at most
    prompt_tokens: float  # of an example, on average
    reply_tokens: float
    written_tokens: float  # of those two, how many the target has to write
    engine_writes: bool
    engine_gives_features: bool
    writing_batch: int
    batch_size: int
    integer_arithmetic: bool = False  # in the engine

    @property
    def tokens(self) -> float:
        return self.prompt_tokens + self.reply_tokens

    def _pass(self, in_engine: bool, rows: float, logits: bool) -> float:
        """Seconds for one pass of the target."""
        speeds = (_ENGINE if in_engine else _TRANSFORMERS)[self.device.type]
        operations = 2 * (self.target_parameters + logits * self.output_parameters) * max(rows, speeds.free_rows)
        arithmetic = operations / (speeds.efficiency * matmul_rate(self.device, self.target_dtype))
        if in_engine and self.integer_arithmetic:
            arithmetic /= _INTEGER_SPEEDUP
        return arithmetic + self.target_layers * speeds.layer_seconds + rows * speeds.row_seconds

    def writing(self, samples: int) -> float:
        if not self.written_tokens:
            return 0.0
        batch = min(samples, self.writing_batch if self.engine_writes else TRANSFORMERS_BATCH)
        decoding = self.written_tokens * self._pass(self.engine_writes, batch, logits=True) / batch
        return samples * (decoding + self._pass(self.engine_writes, self.tokens - self.written_tokens, logits=False))

    def features(self, samples: float) -> float:
        return samples * self._pass(self.engine_gives_features, self.tokens, logits=False)

    def steps(self, count: float) -> float:
        """Of the head alone. Muon's arithmetic is about that of a thousand more rows."""
        speeds, rows = _TRAINING[self.device.type], self.batch_size * min(self.tokens, self.anchors or math.inf)
        operations = 6 * self.head_parameters * (self.depth * rows + 1000)
        arithmetic = operations / (speeds.efficiency * matmul_rate(self.device, self.head_dtype))
        return count * (arithmetic + self.depth * (speeds.layer_seconds + rows * speeds.row_seconds))

    def loading(self) -> float:
        return 1 + (self.target_parameters + self.output_parameters) / _LOADED_PARAMETERS_A_SECOND

    def evaluation(self, prompts: int, max_tokens: int) -> float:
        """transformers answers each prompt once, and the engine four times."""
        a_token = self._pass(False, 1, logits=True) + 4 * self._pass(True, 1, logits=True)
        return 3 * self.loading() + prompts * usual_reply(max_tokens) * a_token


class Timetable(NamedTuple):
    """A run's size, and the seconds that each part should take."""

    samples: int
    steps: int
    writing: float
    features: float
    training: float
    evaluation: float

    @property
    def seconds(self) -> float:
        return self.writing + self.features + self.training + self.evaluation


@dataclass(frozen=True)
class Estimator:
    work: Workload
    ranks: int
    kept_tokens: int  # whose features there is room to keep
    evaluated_prompts: int
    evaluated_tokens: int

    def of(self, samples: int, steps: int) -> Timetable:
        work = self.work
        ranks = 1 if work.device.type == "cpu" else self.ranks  # which share its cores
        kept = min(samples, self.kept_tokens / work.tokens)
        come_with_the_text = work.written_tokens and work.engine_gives_features
        features = 0.0 if come_with_the_text else work.features(kept)
        training = work.steps(steps) + work.features(steps * work.batch_size * (1 - kept / samples))
        evaluation = work.evaluation(self.evaluated_prompts, self.evaluated_tokens)
        writing = work.loading() + work.writing(samples) / ranks
        return Timetable(samples, steps, writing, features, (1 + CURVE_SHARE) * training / ranks, evaluation)

    def samples_for(self, seconds: float, epochs: int) -> int:
        """The most that can be written, and learned from that many times."""

        def work_seconds(samples: int) -> float:
            timetable = self.of(samples, math.ceil(epochs * samples / self.work.batch_size))
            return timetable.seconds - timetable.evaluation

        return max(2, bisect.bisect(range(1, 10**9), seconds - self._evaluation_within(seconds), key=work_seconds))

    def filling(self, seconds: float, samples: int) -> Timetable:
        """The steps take what the text and the evaluation leave."""
        one_step, evaluation = self.of(samples, 1), self._evaluation_within(seconds)
        left = seconds - one_step.writing - one_step.features - evaluation
        return self.of(samples, max(1, int(left / one_step.training)))._replace(evaluation=evaluation)

    def _evaluation_within(self, seconds: float) -> float:
        least, whole = (
            self.work.evaluation(min(count, self.evaluated_prompts), self.evaluated_tokens) for count in (1, 10**9)
        )
        return min(whole, max(least, EVALUATION_SHARE * seconds))
