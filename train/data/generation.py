"""Having the target write text: in our engine where it can run there, in transformers otherwise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from ...serve.engine import Engine
from ...serve.loading import Models
from ...serve.options import EngineOptions
from ...serve.params import SamplingParams
from ..recipe import Recipe
from ..teacher import Teacher


class Writer(Protocol):
    def __call__(
        self,
        prompts: list[list[int]],
        seeds: list[int],
        limits: list[int],
        *,
        temperature: float,
        tick: Callable[[], Any],
    ) -> list[list[int]]:
        """A continuation for each prompt, with its final EOS. Calls `tick` as each one ends."""


def engine_writer(recipe: Recipe, device: torch.device, max_length: int) -> Writer:
    options = EngineOptions(
        num_speculative_tokens=0,
        dtype=recipe.dtype,
        device=str(device),
        max_model_len=max_length,
        max_num_seqs=recipe.data.max_num_seqs,
        trust_remote_code=recipe.trust_remote_code,
    )
    engine = Engine.on(Models(recipe.target, None, None, options), options)
    previous: set[int] = set()

    def write(
        prompts: list[list[int]], seeds: list[int], limits: list[int], *, temperature: float, tick: Callable[[], Any]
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
        return [output.token_ids for output in engine.complete(requests, lambda delta: delta.finish_reason and tick())]

    return write


def transformers_writer(teacher: Teacher, eos: frozenset[int], batch_size: int = 16) -> Writer:
    def write(
        prompts: list[list[int]], seeds: list[int], limits: list[int], *, temperature: float, tick: Callable[[], Any]
    ) -> list[list[int]]:
        replies: dict[int, list[int]] = {}
        waiting = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        while waiting:
            # Rows of a batch share a limit, so that padding never carries one past the model's last position.
            group = [index for index in waiting[:batch_size] if limits[index] == limits[waiting[0]]]
            waiting = [index for index in waiting if index not in group]
            width = max(len(prompts[index]) for index in group)
            ids = torch.tensor(
                [[-1] * (width - len(prompts[index])) + prompts[index] for index in group], device=teacher.device
            )
            torch.manual_seed(seeds[group[0]])
            sampling = (
                {"do_sample": True, "temperature": temperature, "top_p": 1.0, "top_k": 0}
                if temperature
                else {"do_sample": False}
            )
            rows = teacher.model.generate(
                ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=limits[group[0]],
                eos_token_id=list(eos) or None, pad_token_id=min(eos, default=0), repetition_penalty=1.0, **sampling,
            )  # fmt: skip
            for index, row in zip(group, rows[:, width:].tolist()):
                replies[index] = row[: next((at + 1 for at, token in enumerate(row) if token in eos), len(row))]
                tick()
        return [replies[index] for index in range(len(prompts))]

    return write


# The head learns the target's raw distribution, so the text follows that too, whatever generation_config.json says.
_UNFILTERED: dict[str, Any] = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
