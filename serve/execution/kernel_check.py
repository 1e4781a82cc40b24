"""The start-up check that the compiled kernels are correct on the loaded model, with equal bits on every path."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...base.errors import first_line, is_out_of_memory
from ...heads.rotary import rotary_table
from ...kernels.backends import reference_kernels
from ...kernels.interface import Kernels
from ...kernels.records import Candidates, DraftStep, ExpertLinear, Linear, NgramDrafts, Penalties, Sampling
from ...kernels.rows import CausalRows, Lines, Rows
from ..targets.protocol import AttentionShape, Target
from ..targets.recurrence import Recurrence, RecurrentShape, RecurrentState

PAGE, EPS = 16, 1e-5
PREFIX = 126  # the nodes then cross a page, a tile and a split
PARENTS, PATH = [0, 0, 0, 2, 1, 3], [0, 2, 3, 5]
CHECKED_OUTPUTS = 512  # only this many outputs of a matmul are checked, so that no whole matrix is dequantized
COMPARED_OUTPUTS = 4096  # about this many are compared between tiles, so that the logits take little memory
PREFILL_ROWS = {"cpu": 13, "cuda": 520}  # enough for prefill to use other matmul tiles than decoding does
# A GPU's matmul has other tiles for each of these numbers of rows, and a prefill with few rows has its own attention.
CHUNK_ROWS = {"cpu": (), "cuda": (16, 32, 64, 128, 256, 512)}
LONG_PREFILL = 2**14  # rows times query heads, with which a prefill does not go over its prefix in parallel
# The relative errors that rounding can explain in one kernel and in the whole model, by the dtype's size in bytes.
KERNEL_LIMITS, MODEL_LIMITS = {2: 0.03, 4: 1e-4}, {2: 0.15, 4: 1e-3}

# It runs one kernel on fresh copies of fixed inputs, and returns everything that the kernel wrote.
KernelCall = Callable[[Kernels], Any]


class Verdict(NamedTuple):
    fault: str | None = None  # why the kernels cannot be used
    inexact: str | None = None  # why they can be used, but do not give equal bits


def check_target(target: Target, kernels_are_exact: bool) -> Verdict:
    """Check the kernels and then the target, in that order, so that a model is never blamed for a faulty kernel."""
    if kernels_are_exact and (fault := find_faulty_kernel(target)):
        return Verdict(fault=fault)
    inexact = target.check()
    verdict = compare_paths(target) if kernels_are_exact else Verdict()
    return verdict._replace(inexact=inexact or verdict.inexact)


def find_faulty_kernel(target: Target) -> str | None:
    """Describe the first kernel that fails or differs from its reference kernel. Return None if all of them pass."""
    ours, reference = target.kernels, reference_kernels()
    subject = "the check"
    try:
        for name, call in _CheckInputs(target).calls():
            subject = f"the {ours.name} kernel {name}"
            written = target.precision.kv_cache if name == "rotate_and_store" else target.dtype
            if not (error := _relative_error(call(ours), call(reference))) <= KERNEL_LIMITS[written.itemsize]:
                return f"{subject} differs from the reference kernel by {error:.2g}"
    except Exception as error:  # a compiler or a driver can raise anything
        if is_out_of_memory(error):
            raise
        return f"{subject} failed ({first_line(error)})"
    return None


def compare_paths(target: Target) -> Verdict:
    """Compare the logits of a tree and of prefill with those of plain decoding, and each kernel's tiles."""
    ours, size = target.kernels, target.dtype.itemsize
    differences = []  # each has its error, the most that rounding can explain, and a description
    try:
        inputs = _CheckInputs(target)
        for name, rows, distance in inputs.errors_in_chunks():
            subject = f"{name} gives results in chunks of {rows} rows that differ from those at once"
            differences.append((distance, KERNEL_LIMITS[size], subject))
        plain, others = inputs.logits_on_every_path()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Verdict(fault=f"a pass on the {ours.name} kernels failed ({first_line(error)})")
    for name, logits in others.items():
        subject = f"{name}'s logits differ from plain decoding's"
        differences.append((_relative_error(logits, plain), MODEL_LIMITS[size], subject))
    worst, limit, subject = max(differences, key=lambda difference: difference[0] / difference[1])
    description = f"on the {ours.name} kernels, {subject} by {worst:.2g}"
    return Verdict(fault=description) if worst > limit else Verdict(inexact=description if worst else None)


def _relative_error(found: Any, expected: Any) -> float:
    """Return the largest relative error over several tensors.

    The error is infinite if integers differ, or if NaN and infinity are not in the same places.
    """
    worst = 0.0
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        finite = theirs.isfinite()
        if not torch.equal(ours.isfinite(), finite) or not (theirs.is_floating_point() or torch.equal(ours, theirs)):
            return float("inf")
        ours, theirs = ours[finite].double(), theirs[finite].double()
        worst = max(worst, float(torch.dist(ours, theirs) / theirs.norm().clamp(min=1e-30)))
    return worst


class _CheckInputs:
    """A small tree after a prefix of random KV, so that the check needs no long prefill."""

    def __init__(self, target: Target) -> None:
        self.target, self.generator = target, torch.Generator().manual_seed(0)
        self.prefix = max(0, min(PREFIX, target.max_positions - len(PATH)))
        self.prefill_rows = min(PREFILL_ROWS[target.device.type], target.max_positions - self.prefix)
        pages = (self.prefix + max(self.prefill_rows, len(PARENTS))) // PAGE + 1
        self.tables = self._integers([list(range(pages))[::-1]])
        self.layer_kv = self._random(pages * PAGE, 2, *target.kv_shape[1:], dtype=target.precision.kv_cache)
        self.tree = (self.tables, self._integers([self.prefix]), self._integers([PARENTS]), 0, len(PATH) - 1, PAGE)
        self.tree_rows = reference_kernels().place_tree(*self.tree)
        self.causal_rows = CausalRows.build(self.tables, [self.prefix], [len(PARENTS)], PAGE)

    def _integers(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.target.device)

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return values.to(self.target.device, dtype or self.target.dtype)

    def calls(self) -> Iterator[tuple[str, KernelCall]]:
        yield from self._layer_calls()
        for shape in self.target.parts.attentions:
            yield from self._attention_calls(shape)
        for experts in self.target.parts.experts:
            yield from self._expert_calls(experts)
        if self.target.recurrent_shape:
            yield from self._recurrence_calls(self.target.recurrent_shape)
        yield from self._decoding_calls()

    def _layer_calls(self) -> Iterator[tuple[str, KernelCall]]:
        target, kv, nodes, hidden = self.target, self.layer_kv, len(PARENTS), self.target.hidden_size
        for linear in target.parts.linears:
            yield "matmul", self._matmul_call(linear)
        rounded = target.kernels.pack_linear(self._random(2 * PAGE, hidden), rounded=True)
        yield "matmul with 8-bit weights", self._matmul_call(rounded)
        x, residual, gate_up = self._random(nodes, hidden), self._random(nodes, hidden), self._random(nodes, 2 * hidden)
        yield "add_norm", lambda kernels: kernels.add_norm(x, residual, residual[0], EPS)
        yield "swiglu", lambda kernels: kernels.swiglu(gate_up)
        yield "activate", lambda kernels: [kernels.activate(name, x) for name in ("silu", "gelu_tanh", "exp")]
        yield "row_sum", lambda kernels: kernels.row_sum(x.abs())

        def place(kernels: Kernels) -> list[Tensor]:
            rows = kernels.place_tree(*self.tree)
            return [rows.ancestors, rows.positions, rows.slots]

        yield "place_tree", place

        def move(kernels: Kernels) -> Tensor:
            caches = kv[None, :PAGE].clone()
            kernels.move_slots(caches, self._integers([PATH[1:]]), self._integers([[1, 2, 3]]), self._integers([3]))
            return caches

        yield "move_slots", move

    def _attention_calls(self, shape: AttentionShape) -> Iterator[tuple[str, KernelCall]]:
        target, rows, nodes, (num_q_heads, head_size, scoring) = self.target, self.tree_rows, len(PARENTS), shape
        kv = self.layer_kv.flatten(2).unflatten(2, (-1, head_size))
        qkv = self._random(nodes, (num_q_heads + 2 * kv.shape[2]) * head_size)
        table = rotary_table({"rope_type": "default", "rope_theta": 1e4}, head_size, len(kv), len(kv))
        angles = table.to(target.device, target.dtype)

        def rotate(kernels: Kernels) -> list[Tensor]:
            cache = kv.clone()
            queries = kernels.rotate_and_store(qkv.clone(), angles, cache, rows, target.parts.qk_norm, EPS)
            return [queries, cache[rows.slots]]

        yield "rotate_and_store", rotate
        queries = self._random(nodes, num_q_heads, head_size) * head_size**-0.5 / scoring.scale_for(head_size)
        yield "tree attention", lambda kernels: kernels.plan_attention(rows)(queries, kv, scoring)
        yield "prefill attention", lambda kernels: kernels.plan_attention(self.causal_rows)(queries, kv, scoring)

    def _expert_calls(self, experts: ExpertLinear) -> Iterator[tuple[str, KernelCall]]:
        (weights, biases), nodes = experts.unpack(), len(PARENTS)
        chosen = self._integers([[node, node + 1] for node in range(nodes)]) % len(weights)
        x, shares = self._matmul_inputs(nodes, 2, weights.shape[2]), self._random(nodes, 2)

        def multiply(kernels: Kernels) -> list[Tensor]:
            layer = experts if kernels is self.target.kernels else kernels.pack_experts(weights, biases)
            pairs = kernels.sort_pairs(chosen, len(weights))
            can_gate = weights.shape[1] % 2 == 0
            return [pairs.order, pairs.starts, layer(x, pairs), layer(x, pairs, gated=can_gate)]

        yield "sort_pairs or experts", multiply
        yield "weighted_sum", lambda kernels: [kernels.weighted_sum(x, shares, added) for added in (None, x[:, 0])]
        # The logits differ by more than rounding does, so that both kernels must choose the same experts.
        ranks, top_k = self._random(nodes, len(weights)).argsort(1), min(2, len(weights))
        logits = (ranks.clamp(max=64) / -4).to(self.target.dtype)
        yield "choose_experts", lambda kernels: [kernels.choose_experts(logits, top_k, flag) for flag in (False, True)]

    def _recurrence_calls(self, shape: RecurrentShape) -> Iterator[tuple[str, KernelCall]]:
        nodes, state = len(PARENTS), self._random_state(shape._replace(layers=1))
        x, weight = self._random(nodes, shape.channels), self._random(shape.width, shape.channels)
        decay, rate = self._random(2, nodes, shape.heads, dtype=torch.float32).sigmoid()

        def walk(kernels: Kernels) -> list[Tensor]:
            histories, memories = (tensor[0].clone() for tensor in state)
            results = [histories, memories]
            for rows in (self.tree_rows, self.causal_rows):
                lines = Lines.of(rows, self._integers([0]))
                results.append(kernels.convolve(x, weight, histories, lines))
                results.append(kernels.delta_rule(x, decay, rate, memories, lines))
            return results

        yield "convolve or delta_rule", walk
        logits, log_decay = self._random(2, nodes, shape.heads), -decay[0]
        yield "delta_gates", lambda kernels: kernels.delta_gates(logits[0], logits[1], log_decay, rate[0])
        values, scale = self._random(2, nodes, shape.value_size), self._random(shape.value_size, dtype=torch.float32)
        yield "gated_norm", lambda kernels: kernels.gated_norm(values[0], values[1], scale, EPS)

    def _random_state(self, shape: RecurrentShape) -> RecurrentState:
        empty = shape.empty(1, self.target.dtype, self.target.device)
        return RecurrentState(*(0.1 * self._random(*tensor.shape, dtype=tensor.dtype) for tensor in empty))

    def _matmul_inputs(self, *shape: int) -> Tensor:
        """Return random inputs that a kernel can round to bfloat16, or to 8 bits in groups of 32, without loss."""
        codes = (32 * self._random(*shape)).round().clamp(-127, 127)
        codes[..., ::32] = 127
        return codes / 32

    def _matmul_call(self, linear: Linear) -> KernelCall:
        checked = torch.linspace(0, linear.outputs - 1, CHECKED_OUTPUTS, device=self.target.device).long()
        weight, bias = linear.look_up(checked), None if linear.bias is None else linear.bias[checked]
        x = self._matmul_inputs(len(PARENTS), weight.shape[1])

        def multiply(kernels: Kernels) -> Tensor:
            return linear(x)[:, checked] if kernels is self.target.kernels else kernels.pack_linear(weight, bias)(x)

        return multiply

    def _decoding_calls(self) -> Iterator[tuple[str, KernelCall]]:
        vocab, nodes, integers = self.target.vocab_size, len(PARENTS), self._integers
        logits = 3 * self._random(1, nodes, vocab, dtype=torch.float32)
        rows, tokens = self.tree_rows, integers([range(nodes)]) % vocab
        zero, one = integers([0]), integers([1])
        hot = Sampling(one.double() * 0.8, one * 40, one.double() * 0.9, zero.double(), one * 7)
        for sampling in (hot, replace(hot, temperature=zero.double())):
            yield "sample", lambda kernels: kernels.sample(logits, sampling, rows.positions[None])  # noqa: B023
        yield "log_normalizer", lambda kernels: kernels.log_normalizer(logits[0])
        sampled, unforced = tokens[:, [2, 0, 3, 5, 0, 0]], integers([[-1] * len(PATH)])
        yield "follow_matches", lambda kernels: kernels.follow_matches(tokens, self.tree[2], sampled, unforced)

        def penalize(kernels: Kernels) -> Tensor:
            factor, changed, marks = one.double() * 1.3, logits.clone(), logits[0, :3, None] > 2
            tables = (marks[0].int(), logits[0, 3, None].clone(), marks[1].clone(), marks[2].clone())
            kernels.penalize(changed, Penalties(one, zero, factor, factor, factor, one, *tables), tokens, rows)
            return changed

        yield "penalize", penalize

        def mask(kernels: Kernels) -> Tensor:
            changed = logits.clone()
            kernels.mask_logits(changed, one, logits[:, :, ::32].contiguous().view(torch.int32))  # any bits will do
            return changed

        yield "mask_logits", mask

        def grow(kernels: Kernels) -> list[Any]:
            candidates, ids = Candidates.empty(1, 2, 3, logits.device), torch.arange(vocab, device=logits.device)
            step = DraftStep(0, zero[None], logits[:, :1].clone(), ids, min(2, vocab), ngram_depth=2)
            kernels.add_children(
                candidates, step, NgramDrafts(tokens, torch.full_like(logits[:, :, 0], 0.6)), hot, zero
            )
            return [candidates.chances, kernels.choose_nodes(candidates, range(1, 3), 3, 1)]

        yield "add_children or choose_nodes", grow

    def errors_in_chunks(self) -> Iterator[tuple[str, int, float]]:
        """Yield a kernel's name, a number of rows, and how far chunks of that size are from a single call.

        Many rows are compared, because rounding to 16 bits hides most differences in the order of summation.
        """
        parts, device = self.target.parts, self.target.device
        if not (chunk_sizes := CHUNK_ROWS[device.type]):
            return
        for linear in parts.linears:
            inputs = linear.look_up(self._integers([0])).shape[1]
            x, step = self._random(PREFILL_ROWS[device.type], inputs), max(1, linear.outputs // COMPARED_OUTPUTS)
            at_once = linear(x)[:, ::step].clone()
            for rows in chunk_sizes:
                in_chunks = torch.cat([linear(chunk)[:, ::step].clone() for chunk in x.split(rows)])
                yield "the matmul", rows, _relative_error(in_chunks, at_once)
        for experts in parts.experts:
            yield from (("the experts' matmul", *each) for each in self._expert_errors(experts, chunk_sizes))
        for shape in parts.attentions:
            yield "prefill attention", chunk_sizes[0], self._attention_error(shape, chunk_sizes[0])

    def _expert_errors(self, experts: ExpertLinear, chunk_sizes: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Give each token an eighth of the experts, so that their rows reach every size of tile."""
        (count, _, inputs), tokens = experts.unpack()[0].shape, PREFILL_ROWS[self.target.device.type]
        x, chosen = self._random(tokens, 1, inputs), self._random(tokens, count).topk(-(-count // 8)).indices

        def in_chunks(rows: int) -> Tensor:
            pairs = (self.target.kernels.sort_pairs(chunk, count) for chunk in chosen.split(rows))
            return torch.cat([experts(chunk, own)[:, 0].clone() for chunk, own in zip(x.split(rows), pairs)])

        at_once = in_chunks(tokens)
        return ((rows, _relative_error(in_chunks(rows), at_once)) for rows in chunk_sizes)

    def _attention_error(self, shape: AttentionShape, chunk_size: int) -> float:
        (num_q_heads, head_size, scoring), count = shape, self.prefill_rows
        kv = self.layer_kv.flatten(2).unflatten(2, (-1, head_size))
        queries = self._random(count, num_q_heads, head_size) * head_size**-0.5 / scoring.scale_for(head_size)

        def attend(first: int, chunk: Tensor, copies: int = 1) -> Tensor:
            tables, prefix = self.tables.repeat(copies, 1), [self.prefix + first] * copies
            rows = CausalRows.build(tables, prefix, [len(chunk)] * copies, PAGE)
            return self.target.kernels.plan_attention(rows)(chunk.repeat(copies, 1, 1), kv, scoring)[: len(chunk)]

        in_chunks = [attend(first, queries[first : first + chunk_size]) for first in range(0, count, chunk_size)]
        return _relative_error(torch.cat(in_chunks), attend(0, queries, -(-LONG_PREFILL // (count * num_q_heads))))

    def logits_on_every_path(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits along PATH from plain decoding, and a dict of those from a tree and from prefill."""
        target, place_tree = self.target, self.target.kernels.place_tree
        kv = self.layer_kv.repeat(target.kv_shape.layers, 1, 1, 1, 1)
        tokens = (self._integers([*range(len(PARENTS) + self.prefill_rows)]) * 37 + 11) % target.vocab_size
        text = torch.cat((tokens[PATH], tokens))[: self.prefill_rows]
        state = target.recurrent_shape and self._random_state(target.recurrent_shape)

        def run(tokens: Tensor, rows: Rows, state: RecurrentState | None) -> Tensor:
            return target(tokens, rows, kv, (), state and Recurrence(state, rows, self._integers([0])))[0]

        in_tree = run(tokens[: len(PARENTS)], place_tree(*self.tree), state)
        spare_state = state and RecurrentState(*(tensor.clone() for tensor in state))  # prefill advances the state
        prefilled = run(text, CausalRows.build(self.tables, [self.prefix], [len(text)], PAGE), spare_state)
        plain = []
        for depth in range(len(PATH)):
            root = place_tree(self.tables, self._integers([self.prefix + depth]), self._integers([[0]]), 0, 0, PAGE)
            plain.append(target.logits(run(text[depth, None], root, state)))
        others = {"a tree": target.logits(in_tree)[PATH], "prefill": target.logits(prefilled[: len(PATH)])}
        return torch.cat(plain), others
