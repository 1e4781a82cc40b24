"""How much of one rank's device a training step needs, and so how many examples may run at once.

These are estimates from shapes, made before any weights load. tests/train/planning/test_memory.py holds them against
the tensors that a step really allocates.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from ...base.errors import UserError
from ...heads.config import HeadConfig
from ...heads.modules import build_head
from ..objectives import OBJECTIVES
from ..objectives.block_attention import mask_cells
from ..objectives.losses import rows_per_chunk
from ..recipe import Recipe

GIB = 2**30
ALLOCATOR_SLACK = 1.1  # freed blocks do not always fit the next tensor


@dataclass(frozen=True)
class Footprint:
    """Bytes on one rank's device."""

    target: int
    head: int  # its weights, gradients and optimizer state, and the loss's buffers
    per_token: int  # the activations of each token of a micro-batch
    per_anchor: int = 0  # and those of each of a block head's anchors
    num_anchors: int = 0  # an example, at most

    def example(self, length: int) -> int:
        return self.per_token * length + self.per_anchor * min(length, self.num_anchors)

    def total(self, length: int, examples: int = 1) -> int:
        return self.target + self.head + examples * self.example(length)

    def check_fits(self, free: int, length: int, target_name: str) -> None:
        """Refuses a run that cannot take even one example of `length` tokens at a time."""
        if self.total(length) <= free:
            return
        anchors = "train.num_anchors, " if self.per_anchor else ""
        raise UserError(
            f"training needs about {self.total(length) / GIB:.1f} GiB on each device, and {free / GIB:.1f} GiB is "
            f"free: {self.target / GIB:.1f} for {target_name}, {self.head / GIB:.1f} for the head and its optimizer, "
            f"and {self.example(length) / GIB:.1f} for one example of {length} tokens.\n"
            f"Lower {anchors}data.max_length, head.draft_vocab_size or head.intermediate_size, or split the target "
            "over several GPUs with train.shard_target=true."
        )

    def micro_batches(self, free: int, examples: int, length: int) -> int:
        """The fewest parts to cut `examples` of `length` tokens into, so that each part fits in `free` bytes."""
        room = free - self.total(0)
        examples_at_once = max(1, room // self.example(length))
        return math.ceil(examples / examples_at_once)


def count_head_parameters(config: HeadConfig) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build_head(config).parameters())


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
    """`target` is a transformers config, and `target_shards` the number of devices that share its weights."""
    objective = OBJECTIVES[head.head_type]
    depth = objective.trained_depth(head, recipe.train)
    target_bytes = target_parameters * dtype.itemsize // target_shards
    if target_shards > 1:  # the teacher keeps its embedding and output layer whole
        target_bytes += 2 * target.vocab_size * target.hidden_size * dtype.itemsize

    # The head runs in 16 bits only under autocast. Where that is not certain, the larger size is assumed.
    itemsize = 2 if dtype == torch.bfloat16 and device.type != "cpu" and recipe.train.precision != "float32" else 4
    head_bytes = count_head_parameters(head) * _bytes_per_parameter(recipe, ranks)
    if head.is_block:  # its loss takes all slots as rows of one depth
        loss_bytes = _loss_bytes(head, target, 1, dtype, itemsize, device) + _block_bytes(head, itemsize, device)
    else:
        loss_bytes = _loss_bytes(head, target, depth, dtype, itemsize, device)

    # The teacher's pass ends before the head's begins, and only its taps and final state outlive it.
    state = target.hidden_size * dtype.itemsize
    features = (len(head.taps_for(target.num_hidden_layers)) + 1) * state
    mlp_size = getattr(target, "intermediate_size", None)
    mlp = 3 * mlp_size * dtype.itemsize if isinstance(mlp_size, int) else 12 * state
    teacher_pass = (target.num_hidden_layers + 3) * state + mlp  # every layer's output, and one layer at work
    readouts = 0 if head.is_block else 3 * depth * head.hidden_size * 4  # gathered, stacked, and their gradient
    head_pass = objective.activation_bytes(head, depth, itemsize) + readouts
    per_token = features + max(teacher_pass, head_pass)
    per_token, per_anchor = (
        int(size * ALLOCATOR_SLACK) for size in (per_token, objective.anchor_bytes(head, itemsize))
    )
    return Footprint(target_bytes, int(head_bytes + loss_bytes), per_token, per_anchor, recipe.train.num_anchors)


def _block_bytes(head: HeadConfig, itemsize: int, device: torch.device) -> int:
    """Autocast's copy of the weights, which is large with several layers, and the attention's masks."""
    casts = 0 if itemsize == 4 else count_head_parameters(head) * itemsize
    return casts + len(head.layer_types) * mask_cells(device) * itemsize


def _bytes_per_parameter(recipe: Recipe, ranks: int) -> float:
    weight, gradient, moments = 4, 4, 8  # AdamW's two moments; Muon has one, and uses the rest as it steps
    if not recipe.deepspeed.stage:
        all_reduce_bucket = gradient if ranks > 1 else 0
        return weight + gradient + moments + all_reduce_bucket
    whole = weight if recipe.deepspeed.stage == 3 else weight + gradient
    return whole + (weight + gradient + moments) / ranks


def _loss_bytes(
    head: HeadConfig, target: Any, depth: int, dtype: torch.dtype, itemsize: int, device: torch.device
) -> int:
    """What the chunked loss holds, whatever the size of the batch."""
    vocab_size = head.draft_vocab_size or target.vocab_size
    logits = rows_per_chunk(vocab_size, device) * vocab_size * 4
    chunk = (4 + 2 * depth) * logits  # the teacher's, the backward pass's, and two for each depth
    output_layer = vocab_size * head.hidden_size
    if head.draft_vocab_size:  # the teacher's rows, and the loss's own gradient, as taken and as scaled
        return chunk + output_layer * (dtype.itemsize + 2 * 4)
    casts_of_the_targets = 0 if itemsize == dtype.itemsize else depth
    return chunk + output_layer * itemsize * casts_of_the_targets
