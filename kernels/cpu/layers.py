"""Decoder layers and their parts, which call layers.c, attention.c, cache.c, activations.c and recurrence.c."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..records import USUAL_SCORING, Attend, Layer, Linear, Scoring
from ..reference.layers import ACTIVATIONS
from ..rows import CausalRows, Lines, Rows, TreeRows
from .calls import Struct, call, launch
from .matmul import FORMATS, PanelLinear
from .panels import GROUP

VALUES_PER_TASK = 8192
CHANNELS_PER_TASK, STEPS_PER_TASK = 512, 32


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed = x.new_empty(x.shape)
    total = x if residual is None else x.new_empty(x.shape)
    rows, width = x.shape
    launch("add_norm", rows, x, residual, weight, float(eps), width, normed, None if residual is None else total)
    return normed, total


def activate(name: str, x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    tasks = -(-x.numel() // VALUES_PER_TASK)
    launch("activate", tasks, VALUES_PER_TASK, list(ACTIVATIONS).index(name), x, x.numel(), out)
    return out


def row_sum(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[0])
    call("row_sum", x, *x.shape, out)
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    launch("swiglu", len(out), gate_up, out.shape[1], out)
    return out


def rotate_and_store(
    qkv: Tensor, angles: Tensor, cache: Tensor, rows: Rows, norm: Tensor | None = None, eps: float = 0.0
) -> Tensor:
    _, _, num_kv_heads, size = cache.shape
    num_q_heads = qkv.shape[1] // size - 2 * num_kv_heads
    queries, heads = qkv.new_empty(qkv.shape[0], num_q_heads, size), Struct(num_q_heads, num_kv_heads, size)
    destinations = (queries, _cache_struct(cache))
    launch("rotate_and_store", len(qkv), _rows_struct(rows), heads, qkv, angles, norm, float(eps), *destinations)
    return queries


def round_for_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    out = x.new_empty(x.shape, dtype=dtype)
    call("write_cache", FORMATS.index(dtype), x.float(), x.numel(), out)
    return out


def plan_attention(rows: Rows) -> Attend:
    struct = _rows_struct(rows)

    def attend(queries: Tensor, cache: Tensor, scoring: Scoring = USUAL_SCORING) -> Tensor:
        _, _, heads_per_slot, size = cache.shape
        heads = Struct(queries.shape[1], scoring.num_kv_heads or heads_per_slot, size)
        out = queries.new_empty(queries.shape)
        call(
            "attend", struct, heads, _scoring_struct(scoring, heads_per_slot, size), queries, _cache_struct(cache), out
        )
        return out.flatten(1)

    return attend


def move_slots(caches: Tensor, sources: Tensor, destinations: Tensor, counts: Tensor) -> None:
    layers, num_slots = caches.shape[:2]
    slot_bytes = caches.stride(1) * caches.itemsize
    launch("move_slots", layers, caches, num_slots, slot_bytes, sources, destinations, counts, *sources.shape)


class FusedLayers:
    """A `Stack` that runs all the layers from one tap to the next in a single call into C."""

    def __init__(self, layers: Sequence[Layer], angles: Tensor, eps: float) -> None:
        self.layers, self.angles, self.eps = layers, angles.contiguous(), float(eps)
        first = layers[0]
        matrices = [_panels(linear) for linear in (first.qkv, first.out, first.gate_up, first.down)]
        self.query_size, self.head_size = matrices[1].inputs, angles.shape[-1]
        self.num_kv_heads = (matrices[0].outputs - self.query_size) // (2 * self.head_size)
        self.widest = max(max(matrix.inputs, matrix.outputs) for matrix in matrices) + GROUP
        self._spans: dict[tuple[int, int], Struct] = {}

    def __call__(
        self, stream: Tensor, rows: Rows, caches: Tensor, taps: Sequence[int] = (), first_input: Tensor | None = None
    ) -> dict[int, Tensor]:
        rows_struct = _rows_struct(rows)
        heads = Struct(self.query_size // self.head_size, self.num_kv_heads, self.head_size)
        scratch = [stream.new_empty(stream.shape[0], self.widest) for _ in range(3)]
        streams, start = {0: stream}, 0
        for stop in sorted({tap for tap in taps if tap > 0} | {len(self.layers)}):
            stream = streams[stop] = stream.clone(memory_format=torch.contiguous_format)
            call(
                "run_layers", self._span(start, stop), stop - start, rows_struct, heads,
                self.angles, self.eps, first_input, stream, _cache_struct(caches[start]), caches.stride(0), *scratch,
            )  # fmt: skip
            start = stop
        return streams

    def _span(self, start: int, stop: int) -> Struct:
        """Return the layers from `start` to `stop` as an array of layers.c's `Layer`."""
        if (start, stop) not in self._spans:
            members: list[Tensor | Struct | None] = []
            for layer in self.layers[start:stop]:
                members += [layer.attention_norm, layer.qk_norm, layer.mlp_norm]
                members += [_panels(linear).struct for linear in (layer.qkv, layer.out, layer.gate_up, layer.down)]
                members += [_scoring_struct(layer.scoring, self.num_kv_heads, self.head_size)]
            self._spans[start, stop] = Struct(*members)
        return self._spans[start, stop]


fuse_layers = FusedLayers


def _panels(linear: Linear) -> PanelLinear:
    assert isinstance(linear, PanelLinear)
    return linear


def _cache_struct(cache: Tensor) -> Struct:
    return Struct(cache, FORMATS.index(cache.dtype))


def _scoring_struct(scoring: Scoring, heads_per_slot: int, head_size: int) -> Struct:
    cap = float(scoring.cap) if scoring.cap else None
    view = (scoring.window, heads_per_slot, scoring.window_from_root, scoring.two_way)
    return Struct(scoring.scale_for(head_size), cap, scoring.sinks, *view)


def _rows_struct(rows: Rows) -> Struct:
    starts = rows.starts if isinstance(rows, CausalRows) else None
    ancestors = rows.ancestors if isinstance(rows, TreeRows) else None
    line = 0 if ancestors is None else ancestors.shape[2]
    tensors = (rows.tables, rows.prefix, rows.positions, rows.slots, starts, ancestors)
    return Struct(*tensors, rows.positions.shape[0], *rows.tables.shape, rows.page_size, line)


def convolve(x: Tensor, weight: Tensor, histories: Tensor, lines: Lines) -> Tensor:
    out = x.new_empty(x.shape)
    span = max(STEPS_PER_TASK, len(weight) - 1)
    spans = -(-lines.rows.shape[1] // span) if lines.commits else 1
    tasks = len(lines.rows) * -(-x.shape[1] // CHANNELS_PER_TASK) * spans
    launch("convolve", tasks, CHANNELS_PER_TASK, span, _lines_struct(lines), x, weight, *weight.shape, histories, out)
    return out


def delta_rule(qkv: Tensor, decay: Tensor, rate: Tensor, memories: Tensor, lines: Lines) -> Tensor:
    _, heads, key_size, value_size = memories.shape
    out = qkv.new_empty(qkv.shape[0], heads, value_size)
    tasks, sizes = len(lines.rows) * heads, (heads, key_size, value_size)
    launch("delta_rule", tasks, _lines_struct(lines), qkv, qkv.shape[1], decay, rate, memories, *sizes, out)
    return out


def delta_gates(
    step_logits: Tensor, rate_logits: Tensor, log_decay: Tensor, step_bias: Tensor
) -> tuple[Tensor, Tensor]:
    rows, heads = step_logits.shape
    decay, rate = (step_logits.new_empty(rows, heads) for _ in range(2))
    launch("delta_gates", rows, step_logits, rate_logits, log_decay, step_bias, heads, decay, rate)
    return decay, rate


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    launch("gated_norm", x.shape[0], x, gate, weight, float(eps), x.shape[1], out)
    return out


def _lines_struct(lines: Lines) -> Struct:
    return Struct(lines.rows, lines.lengths, lines.request_indices, lines.prefix, *lines.rows.shape, lines.commits)
