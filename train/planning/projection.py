"""Projects how long a run takes on GPUs that are not here, from counts of its arithmetic and its memory traffic.

Nothing is measured. The constants below are assumptions, and `Projection.assumptions` shows them to the user.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from ...base.models.architecture import first_layer_config, matrices, text_decoder
from ..data.split import HELD_OUT_SHARE
from ..fitting.loop import count_steps
from ..fitting.optimizers import is_for_muon
from ..teacher.transformers_model import GENERATION_BATCH
from .hardware import Card
from .operations import head_operations, head_parameters
from .plan import Plan, StepLayout

MATMUL_SHARE, BANDWIDTH_SHARE = 0.35, 0.6  # of the card's peak figures
FLOAT32_SLOWDOWN = 16  # float32 matmuls do not run on tensor cores
LINK_BYTES_PER_SECOND = 50e9  # between GPUs
# However small the model is, the host takes this long to launch the work.
LEAST_ROUND_SECONDS, LEAST_PASS_SECONDS_PER_LAYER = 0.003, 0.001
MUON_OPERATIONS = 30  # per weight, times the matrix's shorter side: five iterations of three matmuls


class MeanSample(NamedTuple):
    """The size of an average sample."""

    examples: float
    example_tokens: float  # per example
    generated_tokens: float


@dataclass(frozen=True)
class Projection:
    plan: Plan
    card: Card
    ranks: int
    layout: StepLayout
    sample: MeanSample
    stored_samples: int

    @cached_property
    def samples(self) -> int:
        """The run's samples. A time budget takes as many as it can generate and learn from train.epochs times."""
        plan, recipe = self.plan, self.plan.recipe
        if recipe.time is None or not plan.time_chooses_samples:
            return plan.corpus.size
        steps_per_sample = recipe.train.epochs * self.sample.examples / recipe.train.batch_size
        per_sample = self._text_seconds_per_sample(plan.most_samples) + steps_per_sample * self.step_seconds
        return max(1, min(plan.most_samples, int(recipe.time / per_sample)))

    @property
    def steps(self) -> int:
        recipe = self.plan.recipe
        if recipe.time is not None:
            return max(0, int((recipe.time - self.text_seconds) / self.step_seconds))
        training_examples = self.samples * self.sample.examples * (1 - HELD_OUT_SHARE)
        return count_steps(recipe, math.ceil(training_examples / recipe.train.batch_size))

    # Generating

    @property
    def generates_here(self) -> bool:
        return self.plan.corpus.generates and not self.plan.recipe.data.endpoint

    @property
    def new_samples(self) -> int:
        return max(0, self.samples - self.stored_samples)

    @property
    def text_seconds(self) -> float:
        return self.new_samples * self._text_seconds_per_sample(max(1, self.new_samples))

    def _text_seconds_per_sample(self, samples: int) -> float:
        if not self.generates_here:
            return 0.0
        plan, sample = self.plan, self.sample
        generators = 1 if plan.sharding == "ranks" else min(self.ranks, samples)  # Such ranks work on the same replies.
        batch = min(self._generation_batch, math.ceil(samples / generators))
        prompt_tokens = max(0.0, sample.examples * sample.example_tokens - sample.generated_tokens)
        prefill = self._matmul_seconds(2 * self._active_parameters * prompt_tokens)
        return (prefill + sample.generated_tokens * self._round_seconds(batch) / batch) / generators

    @property
    def _generation_batch(self) -> int:
        plan = self.plan
        if not plan.engine_generates:
            return GENERATION_BATCH
        room = plan.hardware.free_when_idle - plan.footprint(self.ranks).target
        fitting = int(room / (self._kv_bytes_per_token * self.sample.example_tokens))
        return max(1, min(plan.recipe.data.max_num_seqs, fitting))

    def _round_seconds(self, batch: int) -> float:
        """Return the time to decode one token of each of `batch` replies. Drafts are taken to gain nothing."""
        plan, sample = self.plan, self.sample
        mean_context = sample.example_tokens - sample.generated_tokens / sample.examples / 2
        weight_bytes = self._target_bytes if plan.sharding else plan.footprint().target
        read_bytes = weight_bytes + batch * mean_context * self._kv_bytes_per_token
        reading = read_bytes / (BANDWIDTH_SHARE * self.card.terabytes_per_second * 1e12)
        computing = self._matmul_seconds(2 * (self._active_parameters + self._output_parameters) * batch)
        launching = LEAST_ROUND_SECONDS if plan.engine_generates else self._least_pass_seconds
        return max(reading, computing, launching, self._gathering_seconds)

    # Training

    @cached_property
    def step_seconds(self) -> float:
        recipe, micro_batches = self.plan.recipe, self.layout.micro_batches
        examples = math.ceil(recipe.train.batch_size / self.ranks)
        teacher = 2 * self._active_parameters * self.sample.example_tokens
        head = head_operations(self.plan.head_config, recipe.train, self.sample.example_tokens, self.layout.low_memory)
        passes = self._matmul_seconds(examples * (teacher + head))
        passes = max(passes, micro_batches * self._least_pass_seconds, micro_batches * self._gathering_seconds)
        for_muon = [each for name, each in self._head_parameters.items() if is_for_muon(name, each, recipe)]
        most_rows = recipe.train.muon_rows or math.inf
        muon = sum(MUON_OPERATIONS * each.numel() * min(*each.shape, most_rows) for each in for_muon)
        stepping = self._matmul_seconds(muon)
        gradient_bytes = 4 * sum(each.numel() for each in self._head_parameters.values())
        all_reduce = 2 * gradient_bytes * (1 - 1 / self.ranks) / LINK_BYTES_PER_SECOND
        return passes + stepping + all_reduce

    @cached_property
    def _head_parameters(self) -> dict[str, torch.nn.Parameter]:
        return head_parameters(self.plan.head_config)

    # The target and the card

    @cached_property
    def _active_parameters(self) -> int:
        decoder = text_decoder(self.plan.source.skeleton)
        return sum(self._used_per_token(matrix.parameter) for matrix in matrices(decoder))

    def _used_per_token(self, weights: torch.Tensor) -> int:
        """Count the weights that one token uses, which in a stack of experts are only those of a few."""
        chosen = getattr(first_layer_config(self.plan.source.text_config), "num_experts_per_tok", None)
        return weights[0].numel() * chosen if weights.ndim == 3 and isinstance(chosen, int) else weights.numel()

    @property
    def _output_parameters(self) -> int:
        return self.plan.source.skeleton.get_output_embeddings().weight.numel()

    @property
    def _target_bytes(self) -> int:
        return self.plan.source.skeleton.num_parameters() * self.plan.dtype.itemsize

    @property
    def _kv_bytes_per_token(self) -> int:
        """Take every layer to attend to the whole context, which is too much for windows and recurrent layers."""
        config = first_layer_config(self.plan.source.text_config)
        heads = getattr(config, "num_attention_heads", None) or 1
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return 2 * self.plan.source.text_config.num_hidden_layers * kv_heads * head_dim * self.plan.dtype.itemsize

    @property
    def _least_pass_seconds(self) -> float:
        return LEAST_PASS_SECONDS_PER_LAYER * self.plan.source.text_config.num_hidden_layers

    @property
    def _gathering_seconds(self) -> float:
        """A target that is split over the ranks sends all its weights to each of them in every pass."""
        share = 1 - 1 / self.ranks if self.plan.sharding == "ranks" else 0
        return share * self._target_bytes / LINK_BYTES_PER_SECOND

    @property
    def _peak_teraflops(self) -> float:
        return self.card.teraflops / (FLOAT32_SLOWDOWN if self.plan.dtype == torch.float32 else 1)

    def _matmul_seconds(self, operations: float) -> float:
        return operations / (MATMUL_SHARE * self._peak_teraflops * 1e12)

    def assumptions(self) -> list[str]:
        card, sample = self.card, self.sample
        assumed = [
            f"Each GPU is as fast as one {card.name}, and reaches {MATMUL_SHARE:.0%} of {self._peak_teraflops:.0f} "
            f"TFLOPS and {BANDWIDTH_SHARE:.0%} of {card.terabytes_per_second} TB/s. To assume another card, name it, "
            f"as in {self.plan.hardware.count}x{'H100' if card.name == 'A100' else 'A100'}."
        ]
        if self.ranks > 1:
            assumed.append(f"The GPUs exchange {LINK_BYTES_PER_SECOND / 1e9:.0f} GB/s.")
        lengths = f"An example has {sample.example_tokens:.0f} tokens"
        if self.plan.corpus.generates:
            assumed.append(f"{lengths}, since every reply runs to its limit. Shorter replies take less time.")
        else:
            assumed.append(f"{lengths}, as the first rows do on average.")
        if self.generates_here:
            generator = "The engine" if self.plan.engine_generates else "transformers"
            assumed.append(f"{generator} generates up to {self._generation_batch} replies at once, without drafts.")
        return [*assumed, "Queueing, downloading, loading, checkpoints and the evaluation take no time."]
