"""Having the target write text: in our engine where it can run there, in transformers otherwise.

The head learns the target's raw distribution, so the text follows that too, whatever generation_config.json says.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ...base.errors import UserError
from ...serve.engine import Engine
from ...serve.loading import Models
from ...serve.options import EngineOptions
from ...serve.params import SamplingParams
from ...serve.request import Delta
from ..recipe import Recipe
from ..teacher.features import EngineFeatures
from ..teacher.transformers_model import Teacher

Keep = Callable[[int, list[int]], Any]  # takes a prompt's index and its continuation
CPU_DRAFTING_BATCH = 2
_UNFILTERED: dict[str, Any] = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class TextGenerator(Protocol):
    def __call__(
        self,
        prompts: list[list[int]],
        seeds: list[int],
        limits: list[int],
        *,
        temperature: float,
        tick: Callable[[], Any],
        keep: Keep | None = None,
    ) -> list[list[int]]:
        """A continuation for each prompt, with its final EOS. Calls `keep` and `tick` as each one ends.

        Raises `UserError` if one fails, so that no part of a reply passes for the whole.
        """


def engine_options(recipe: Recipe, device: torch.device, max_length: int) -> EngineOptions:
    return EngineOptions(
        num_speculative_tokens=0,
        dtype=recipe.dtype,
        quantization=recipe.quantization,
        device=str(device),
        max_model_len=max_length,
        max_num_seqs=recipe.data.max_num_seqs,
        trust_remote_code=recipe.trust_remote_code,
    )


def _start_engine(recipe: Recipe, options: EngineOptions, models: Models, features: EngineFeatures | None) -> Engine:
    """It drafts by lookup where that may pay and cannot change the text. A CPU's arithmetic is full at a few rows."""
    _ = models.target  # loading tells whether it is exact
    data = recipe.data
    batch = min(data.max_num_seqs, data.shard_size, data.num_samples or data.shard_size)
    if models.exact and (models.device.type != "cpu" or batch <= CPU_DRAFTING_BATCH):
        options = replace(options, num_speculative_tokens="auto")
    if features is None or not features.kept.room:
        return Engine.on(models, options)
    return Engine.keeping_features(models, options, features.taps, features.kept.put)


def engine_writer(
    recipe: Recipe,
    device: torch.device,
    max_length: int,
    models: Models | None = None,
    features: EngineFeatures | None = None,
) -> TextGenerator:
    """`features` keeps those of each text as it is written."""
    options = engine_options(recipe, device, max_length)
    engine = _start_engine(recipe, options, models or Models(recipe.target, None, None, options), features)
    previous: set[int] = set()

    def write(
        prompts: list[list[int]],
        seeds: list[int],
        limits: list[int],
        *,
        temperature: float,
        tick: Callable[[], Any],
        keep: Keep | None = None,
    ) -> list[list[int]]:
        # A sample's later turns reuse its pages. Those of finished samples would only fill memory.
        if previous.isdisjoint(seeds):
            engine.reset_caches()
        previous.clear()
        previous.update(seeds)
        requests = [
            engine.intake.new_request(
                prompt, SamplingParams(temperature=temperature, seed=seed, max_tokens=limit, **_UNFILTERED)
            )
            for prompt, seed, limit in zip(prompts, seeds, limits)
        ]
        indices = {request: index for index, request in enumerate(requests)}
        replies: list[list[int]] = [[] for _ in requests]

        def collect(delta: Delta) -> None:
            if delta.error:
                raise _failure(delta.error)
            index = indices[delta.request]
            replies[index] += delta.token_ids
            if delta.finish_reason:
                if keep:
                    keep(index, replies[index])
                tick()

        engine.complete(requests, collect)
        return replies

    return write


def transformers_writer(teacher: Teacher, eos: frozenset[int], batch_size: int = 16) -> TextGenerator:
    def write(
        prompts: list[list[int]],
        seeds: list[int],
        limits: list[int],
        *,
        temperature: float,
        tick: Callable[[], Any],
        keep: Keep | None = None,
    ) -> list[list[int]]:
        replies: dict[int, list[int]] = {}
        waiting = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        while waiting:
            # Rows of a batch share a limit, so that padding never carries one past the model's last position.
            limit = limits[waiting[0]]
            group = [index for index in waiting[:batch_size] if limits[index] == limit]
            waiting = [index for index in waiting if index not in group]
            torch.manual_seed(seeds[group[0]])
            rows = _generate(teacher, [prompts[index] for index in group], limit, temperature, eos)
            for index, row in zip(group, rows):
                length = next((at + 1 for at, token in enumerate(row) if token in eos), len(row))
                replies[index] = row[:length]
                if keep:
                    keep(index, replies[index])
            for _ in group:
                tick()
        return [replies[index] for index in range(len(prompts))]

    return write


def _generate(
    teacher: Teacher, prompts: list[list[int]], limit: int, temperature: float, eos: frozenset[int]
) -> list[list[int]]:
    """One batch's new tokens. A row that ends early is padded."""
    from transformers import GenerationConfig, LogitsProcessorList

    width = max(map(len, prompts))
    padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=teacher.device)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    # generate() takes every setting that it is not given from the model's own config: beams, min_p, banned tokens...
    model, own_config = teacher.model, teacher.model.generation_config
    model.generation_config = GenerationConfig()
    try:
        rows = model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=limit,
            eos_token_id=list(eos) or None,
            pad_token_id=min(eos, default=0),
            logits_processor=LogitsProcessorList([_check_logits]),
            **sampling,
        )
    finally:
        model.generation_config = own_config
    return rows[:, width:].tolist()


def _check_logits(_tokens: Tensor, logits: Tensor) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise _failure("the target's logits hold NaN or infinity; float16 may have overflowed.")
    return logits


def _failure(cause: str) -> UserError:
    return UserError(
        f"the target could not write a reply: {cause} The replies so far are kept. "
        "Mend the cause (for an overflow, set dtype=bfloat16 or float32) and add --resume."
    )


Writer = TextGenerator  # TEMPORARY
