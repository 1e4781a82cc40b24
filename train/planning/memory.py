"""Estimates the memory that a training step needs on one rank, and from that how many examples can run at once.

The estimates need only shapes, so they are made before any weights load. tests/train/planning/test_memory.py compares
them with the tensors that a step really allocates.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...base.errors import UserError
from ...heads.config import HeadConfig
from ...heads.modules import build_head
from ..fitting.optimizers import is_for_muon
from ..objectives import OBJECTIVES
from ..objectives.chunked_loss import rows_per_chunk
from ..recipe import Recipe

GIB = 2**30
ALLOCATOR_SLACK = 1.1  # freed blocks do not always fit the next tensor
MUON_STEP_BYTES = 8  # per weight of the matrix that Muon is stepping, besides three copies in its matmuls' dtype


class Peak(NamedTuple):
    """The bytes besides the target's that are held at one of the moments at which a step may need the most."""

    fixed: int  # the head's weights, gradients and optimizer state, and any buffers
    per_token: int = 0  # the activations per token of a micro-batch
    per_anchor: int = 0  # the further activations per anchor of a block head


@dataclass(frozen=True)
class Footprint:
    """The bytes that training needs on one rank's device."""

    target: int
    peaks: tuple[Peak, ...]
    num_anchors: int = 0  # the most anchors per example

    @property
    def head(self) -> int:
        return self.total(0) - self.target

    def activations(self, length: int, examples: int = 1) -> int:
        return self.total(length, examples) - self.total(0)

    def total(self, length: int, examples: int = 1) -> int:
        anchors = min(length, self.num_anchors)
        held = (peak.fixed + examples * (peak.per_token * length + peak.per_anchor * anchors) for peak in self.peaks)
        return self.target + max(held)

    def check_fits(self, free: int, length: int, target_name: str, remedy: str = "") -> None:
        """Refuse a run if not even one example of `length` tokens fits in `free` bytes."""
        if self.total(length) <= free:
            return
        raise UserError(
            f"training needs about {self.total(length) / GIB:.1f} GiB on each device, and {free / GIB:.1f} GiB is "
            f"free: {self.target / GIB:.1f} for {target_name}, {self.head / GIB:.1f} for the head and its optimizer, "
            f"and {self.activations(length) / GIB:.1f} more for one example of {length} tokens.\n{remedy}"
        )

    def micro_batches(self, free: int, examples: int, length: int) -> int:
        """Return the fewest micro-batches for `examples` of `length` tokens such that each fits in `free` bytes."""
        fitting = (at_once for at_once in range(examples, 1, -1) if self.total(length, at_once) <= free)
        return math.ceil(examples / next(fitting, 1))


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
    low_memory: bool = False,
) -> Footprint:
    """Estimate the footprint. `target` is a transformers config, whose weights `target_shards` devices share."""
    objective = OBJECTIVES[head.head_type]
    depth = objective.trained_depth(head, recipe.train)
    target_bytes = target_parameters * dtype.itemsize // target_shards
    if target_shards > 1:  # the teacher keeps a whole copy of its embedding and output layer
        target_bytes += 2 * target.vocab_size * target.hidden_size * dtype.itemsize

    # The head runs in 16 bits only under autocast. Where that is not certain, the larger size is assumed.
    itemsize = 2 if dtype == torch.bfloat16 and device.type != "cpu" and recipe.train.precision != "float32" else 4
    own = _head_bytes(recipe, head, ranks, itemsize)
    teacher_rows = (head.draft_vocab_size or 0) * head.hidden_size * dtype.itemsize
    moments_wait_on_host = low_memory and device.type != "cpu" and not recipe.deepspeed.stage
    resident = own.weights_and_gradients + teacher_rows + (0 if moments_wait_on_host else own.moments)
    step = objective.step_memory(head, depth, itemsize, device)
    loss = _loss_bytes(head, target, step.loss_depths, dtype, itemsize, device, low_memory)

    # The teacher's pass ends before the head's begins. Only its taps and its final hidden state are kept after it.
    state = target.hidden_size * dtype.itemsize
    features = (len(head.taps_for(target.num_hidden_layers)) + 1) * state
    mlp_size = getattr(target, "intermediate_size", None)
    mlp = 3 * mlp_size * dtype.itemsize if isinstance(mlp_size, int) else 12 * state
    teacher_pass = (target.num_hidden_layers + 3) * state + mlp  # every layer's output, and the inside of one layer

    def with_batch(fixed: int, per_token: int, per_anchor: int = 0) -> Peak:
        return Peak(resident + fixed, int((features + per_token) * ALLOCATOR_SLACK), int(per_anchor * ALLOCATOR_SLACK))

    during_loss, during_backward = step.recomputing if low_memory and step.recomputing else (step.per_token,) * 2
    peaks = (
        with_batch(0, teacher_pass),
        with_batch(own.casts + step.fixed + loss, during_loss, step.per_anchor),
        with_batch(own.casts + step.fixed + own.backward, during_backward, step.per_anchor),
        Peak(own.weights_and_gradients + teacher_rows + own.moments + own.stepping),
    )
    return Footprint(target_bytes, peaks, recipe.train.num_anchors)


class _HeadBytes(NamedTuple):
    weights_and_gradients: int
    moments: int  # two per weight for AdamW, and one for Muon
    casts: int  # the copies of the weights that autocast makes
    backward: int  # the gradients of one micro-batch, before they are added to the others
    stepping: int  # the optimizers' buffers


def _head_bytes(recipe: Recipe, config: HeadConfig, ranks: int, itemsize: int) -> _HeadBytes:
    with torch.device("meta"):
        parameters = dict(build_head(config).named_parameters())
    sizes = [parameter.numel() for parameter in parameters.values()]
    for_muon = [each.numel() for name, each in parameters.items() if is_for_muon(name, each, recipe)]
    count, stage = sum(sizes), recipe.deepspeed.stage
    casts = 0 if itemsize == 4 else count * itemsize
    if not stage:
        whole = 4 + 4 + (4 if ranks > 1 else 0)  # DDP also has a bucket for the gradients
        held, moments = whole * count, 8 * count - 4 * sum(for_muon)
    else:
        whole = 4 if stage == 3 else 4 + 4
        held, moments = whole * count + 8 * count // ranks, 8 * count // ranks
    stepping = max(for_muon, default=0) * (MUON_STEP_BYTES + 3 * itemsize)
    return _HeadBytes(held, moments, casts, 4 * max(sizes), stepping)


def _loss_bytes(
    head: HeadConfig, target: Any, depth: int, dtype: torch.dtype, itemsize: int, device: torch.device, low_memory: bool
) -> int:
    """Estimate the bytes that the chunked loss holds, which do not depend on the size of the batch."""
    vocab_size = head.draft_vocab_size or target.vocab_size
    logits = rows_per_chunk(vocab_size, device, low_memory) * vocab_size * 4
    chunk = (4 + 2 * depth) * logits  # four for the teacher and the backward pass, and two per depth
    output_layer = vocab_size * head.hidden_size
    if head.draft_vocab_size:  # the loss's own gradient, and one chunk's, first as the matmuls give it
        return chunk + output_layer * (4 + 4 + itemsize)
    copies_of_the_targets = 0 if itemsize == dtype.itemsize else depth
    return chunk + output_layer * itemsize * copies_of_the_targets
