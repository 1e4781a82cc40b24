"""Estimates the memory that a training step needs on one rank, and from that how many examples can run at once.

The estimates need only shapes, so they are made before any weights load. tests/train/planning/test_memory.py compares
them with the tensors that a step really allocates.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from ...base.errors import UserError
from ...heads.config import HeadConfig
from ...heads.modules import count_head_parameters
from ..objectives import OBJECTIVES
from ..objectives.chunked_loss import rows_per_chunk
from ..recipe import Recipe

GIB = 2**30
ALLOCATOR_SLACK = 1.1  # freed blocks do not always fit the next tensor


@dataclass(frozen=True)
class Footprint:
    """The bytes that training needs on one rank's device."""

    target: int
    head: int  # its weights, gradients and optimizer state, and the loss's buffers
    per_token: int  # the activations per token of a micro-batch
    per_anchor: int = 0  # the further activations per anchor of a block head
    num_anchors: int = 0  # the most anchors per example

    def example(self, length: int) -> int:
        return self.per_token * length + self.per_anchor * min(length, self.num_anchors)

    def total(self, length: int, examples: int = 1) -> int:
        return self.target + self.head + examples * self.example(length)

    def check_fits(self, free: int, length: int, target_name: str, remedy: str = "") -> None:
        """Refuse a run if not even one example of `length` tokens fits in `free` bytes."""
        if self.total(length) <= free:
            return
        raise UserError(
            f"training needs about {self.total(length) / GIB:.1f} GiB on each device, and {free / GIB:.1f} GiB is "
            f"free: {self.target / GIB:.1f} for {target_name}, {self.head / GIB:.1f} for the head and its optimizer, "
            f"and {self.example(length) / GIB:.1f} for one example of {length} tokens.\n{remedy}"
        )

    def micro_batches(self, free: int, examples: int, length: int) -> int:
        """Return the fewest micro-batches for `examples` of `length` tokens such that each fits in `free` bytes."""
        room = free - self.total(0)
        examples_at_once = max(1, room // self.example(length))
        return math.ceil(examples / examples_at_once)


def estimate_footprint(
    recipe: Recipe,
    head: HeadConfig,
    target: Any,
    target_parameters: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    ranks: int = 1,
    target_shards: int = 1,
) -> Footprint:
    """Estimate the footprint. `target` is a transformers config, whose weights `target_shards` devices share."""
    objective = OBJECTIVES[head.head_type]
    depth = objective.trained_depth(head, recipe.train)
    target_bytes = target_parameters * dtype.itemsize // target_shards
    if target_shards > 1:  # the teacher keeps a whole copy of its embedding and output layer
        target_bytes += 2 * target.vocab_size * target.hidden_size * dtype.itemsize

    # The head runs in 16 bits only under autocast. Where that is not certain, the larger size is assumed.
    itemsize = 2 if dtype == torch.bfloat16 and device.type != "cpu" and recipe.train.precision != "float32" else 4
    head_bytes = count_head_parameters(head) * _bytes_per_parameter(recipe, ranks)
    step = objective.step_memory(head, depth, itemsize, device)
    head_bytes += step.fixed + _loss_bytes(head, target, step.loss_depths, dtype, itemsize, device)

    # The teacher's pass ends before the head's begins. Only its taps and its final hidden state are kept after it.
    state = target.hidden_size * dtype.itemsize
    features = (len(head.taps_for(target.num_hidden_layers)) + 1) * state
    mlp_size = getattr(target, "intermediate_size", None)
    mlp = 3 * mlp_size * dtype.itemsize if isinstance(mlp_size, int) else 12 * state
    teacher_pass = (target.num_hidden_layers + 3) * state + mlp  # every layer's output, and the inside of one layer
    return Footprint(
        target=target_bytes,
        head=int(head_bytes),
        per_token=int((features + max(teacher_pass, step.per_token)) * ALLOCATOR_SLACK),
        per_anchor=int(step.per_anchor * ALLOCATOR_SLACK),
        num_anchors=recipe.train.num_anchors,
    )


def _bytes_per_parameter(recipe: Recipe, ranks: int) -> float:
    weight, gradient, moments = 4, 4, 8  # AdamW has two moments; Muon has one, and needs as much again to step
    if not recipe.deepspeed.stage:
        all_reduce_bucket = gradient if ranks > 1 else 0
        return weight + gradient + moments + all_reduce_bucket
    whole = weight if recipe.deepspeed.stage == 3 else weight + gradient
    return whole + (weight + gradient + moments) / ranks


def _loss_bytes(
    head: HeadConfig, target: Any, depth: int, dtype: torch.dtype, itemsize: int, device: torch.device
) -> int:
    """Estimate the bytes that the chunked loss holds, which do not depend on the size of the batch."""
    vocab_size = head.draft_vocab_size or target.vocab_size
    logits = rows_per_chunk(vocab_size, device) * vocab_size * 4
    chunk = (4 + 2 * depth) * logits  # four for the teacher and the backward pass, and two per depth
    output_layer = vocab_size * head.hidden_size
    if head.draft_vocab_size:  # the teacher's rows, and the loss's own gradient before and after scaling
        return chunk + output_layer * (dtype.itemsize + 2 * 4)
    copies_of_the_targets = 0 if itemsize == dtype.itemsize else depth
    return chunk + output_layer * itemsize * copies_of_the_targets
