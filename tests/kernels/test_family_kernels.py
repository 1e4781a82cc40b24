"""The kernels that only targets outside the Llama family use, each compared with its reference kernel."""

import pytest
import torch
from kernel_rigs import (
    WEIGHTS,
    chain,
    close,
    compiled,
    in_every_dtype,
    in_float64,
    paged_cache,
    random_parents,
    reference,
    where_bits_are_promised,
)

from drafthead.kernels.records import Scoring
from drafthead.kernels.rows import CausalRows, Lines

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy sees masked lanes
FUNCTIONS = ("silu", "sigmoid", "tanh", "exp", "softplus", "log", "cos", "sin", "gelu", "gelu_tanh")


def scoring_of(kind):
    return {
        "short window": Scoring(window=3),
        "long window": Scoring(scale=0.1, window=70),
        "cap": Scoring(cap=1.5, num_kv_heads=1),
        "sinks": Scoring(window=9, sinks=torch.randn(6) + 2),
    }[kind]


@pytest.mark.slow
@in_every_dtype
@pytest.mark.parametrize("kind", ["short window", "long window", "cap", "sinks"])
def test_scoring(ours, dtype, kind):
    prefix, scoring = [0, 62, 570], scoring_of(kind)
    tables, cache = paged_cache([length + 7 for length in prefix], dtype, 24)
    tree = reference.place_tree(tables, torch.tensor(prefix), random_parents(3, 7, 4), 0, 4, 4)
    q = torch.randn(21, 6, 24).to(dtype)
    for rows in (tree, CausalRows.build(tables, prefix, [7] * 3, 4)):
        expected = reference.plan_attention(rows)(q.double(), cache.double(), scoring)
        close(ours.plan_attention(rows)(q, cache, scoring), expected)
        assert not torch.allclose(expected, reference.plan_attention(rows)(q.double(), cache.double()), atol=0.05)


@where_bits_are_promised
@pytest.mark.parametrize("kind", ["short window", "long window", "cap", "sinks"])
@pytest.mark.parametrize("prefix", [1, 120, 570])
def test_scoring_has_the_same_bits_on_every_path(ours, dtype, kind, prefix):
    (tables, cache), scoring = paged_cache([prefix + 20], dtype, 64), scoring_of(kind)
    q = torch.randn(20, 6, 64).to(dtype)
    prefill = ours.plan_attention(CausalRows.build(tables, [prefix], [20], 4))(q, cache, scoring)
    for rows in (chain(tables, torch.tensor([prefix]), 20), chain(tables.expand(20, -1), prefix + torch.arange(20), 1)):
        assert torch.equal(prefill, ours.plan_attention(rows)(q, cache, scoring))


@in_every_dtype
def test_functions_and_sums(ours, dtype):
    x = (3 * torch.randn(5, 301)).clamp(-9, 9).to(dtype)
    for name in FUNCTIONS:
        given = x.abs() + 0.1 if name == "log" else x
        close(ours.activate(name, given), reference.activate(name, given.double()))
    close(ours.row_sum(x / 8), (x / 8).double().sum(1).view_as(reference.row_sum(x)))


@compiled
def test_functions_at_the_extremes(ours):
    x = torch.tensor([[-1e4, -100, -1e-6, 0, 1e-6, 100, 1e4, -torch.inf]])
    for name in ("sigmoid", "tanh", "softplus"):
        close(ours.activate(name, x), reference.activate(name, x))
    close(ours.activate("exp", -x.abs()), (-x.abs()).exp())


@in_every_dtype
@pytest.mark.parametrize("kind", ["int8", "fp8", "blocks"])
def test_matmul_in_8_bits(ours, dtype, kind):
    x, bias, weight = torch.randn(19, 80).to(dtype), torch.randn(37).to(dtype), torch.randn(37, 80).to(dtype) / 9
    weight[0, :4] = torch.tensor([1e-6, -2e-6, 3e-6, 0])  # subnormal in FP8
    quantized = WEIGHTS[kind](weight)
    linear = ours.pack_linear(quantized, bias)
    close(linear(x), x.double() @ in_float64(quantized).T + bias)
    assert torch.equal(linear.look_up(torch.arange(37)).double(), in_float64(quantized))


@pytest.mark.slow
@in_every_dtype
@pytest.mark.parametrize(("kind", "rows"), [("plain", 1), ("plain", 40), ("int8", 5), ("blocks", 5)])
def test_experts(ours, dtype, kind, rows):
    weight, bias = WEIGHTS[kind](torch.randn(6, 38, 80).to(dtype) / 9), torch.randn(6, 38).to(dtype)
    # The last expert is never chosen.
    chosen, shares = torch.rand(rows, 5).topk(3).indices, torch.rand(rows, 3).to(dtype)
    pairs = ours.sort_pairs(chosen, 6)
    for sharing, gated in ((1, False), (3, False), (1, True)):
        x = torch.randn(rows, sharing, 80).to(dtype)
        found = ours.pack_experts(weight, bias)(x, pairs, gated)
        expected = (
            torch.einsum("tki,tkoi->tko", x.double().expand(-1, 3, -1), in_float64(weight)[chosen]) + bias[chosen]
        )
        close(found, torch.nn.functional.silu(expected[..., :19]) * expected[..., 19:] if gated else expected)
    expected, residual = torch.einsum("tko,tk->to", found.double(), shares.double()), found[:, 0]
    close(ours.weighted_sum(found, shares), expected)
    close(ours.weighted_sum(found, shares, residual), expected + residual)


@where_bits_are_promised
@pytest.mark.parametrize("gated", [False, True])
def test_experts_have_the_same_bits_for_any_row_count(ours, dtype, gated):
    experts, x = ours.pack_experts(torch.randn(5, 70, 96).to(dtype)), torch.randn(90, 1, 96).to(dtype)
    logits = torch.randn(90, 5).to(dtype)

    def run(rows):
        weights, chosen = ours.choose_experts(logits[:rows], 2, True)
        return ours.weighted_sum(experts(x[:rows], ours.sort_pairs(chosen, 5), gated), weights)

    whole = run(90)
    assert all(torch.equal(run(rows), whole[:rows]) for rows in (1, 2, 7, 33))


@in_every_dtype
@pytest.mark.parametrize(("count", "top_k", "renormalize"), [(6, 3, True), (130, 10, False), (1, 1, True)])
def test_choose_experts(ours, dtype, count, top_k, renormalize):
    logits = (torch.randn(4, count) * 8).round().div(4).to(dtype)  # with many ties
    weights, chosen = ours.choose_experts(logits, top_k, renormalize)
    expected_weights, expected = reference.choose_experts(logits.double(), top_k, renormalize)
    assert torch.equal(chosen, expected)
    close(weights, expected_weights)


@compiled
def test_broken_logits_choose_experts_that_exist_and_give_nan(ours):
    weights, chosen = ours.choose_experts(torch.tensor([[0, torch.nan, 1], [torch.inf, 0, 1]]), 2, True)
    assert weights.isnan().all()
    assert set(chosen.flatten().tolist()) <= {0, 1, 2}


@compiled
@pytest.mark.parametrize("tokens", [1, 400])
def test_sort_pairs(ours, tokens):
    chosen = torch.rand(tokens, 5).topk(3).indices + 1  # the first and the last expert are never chosen
    found, expected = ours.sort_pairs(chosen, 7), reference.sort_pairs(chosen, 7)
    assert torch.equal(found.order, expected.order)
    assert torch.equal(found.starts, expected.starts)


@in_every_dtype
def test_a_delta_nets_gates_and_norm(ours, dtype):
    steps, rates = (torch.linspace(-30, 30, 5 * 21).view(5, 21).to(dtype), torch.randn(5, 21).to(dtype))
    log_decay, bias = -16 * torch.rand(21), torch.randn(21)
    expected = reference.delta_gates(steps, rates, log_decay.double(), bias.double())
    for found, wanted in zip(ours.delta_gates(steps, rates, log_decay, bias), expected, strict=True):
        close(found, wanted)
    close(ours.gated_norm(steps, rates, bias, 0.1), reference.gated_norm(steps.double(), rates, bias.double(), 0.1))


@compiled
def test_a_prefill_convolves_in_parallel_with_the_bits_of_single_steps(ours):
    x, weight, table = torch.randn(38, 20), torch.randn(4, 20), torch.zeros(2, 12, dtype=torch.long)
    histories = torch.randn(2, 3, 20)
    stepped = histories.clone()
    whole = ours.convolve(x, weight, histories, Lines.of(CausalRows.build(table, [3, 5], [36, 2], 4), torch.arange(2)))
    for row, request in enumerate([0] * 36 + [1] * 2):
        line = Lines.of(chain(table[:1], torch.tensor([3]), 1), torch.tensor([request]))
        assert torch.equal(whole[row], ours.convolve(x[row, None], weight, stepped, line)[0])
    assert torch.equal(histories, stepped)


class DeltaNet:
    """Runs both recurrent kernels on a state that has room for three requests."""

    def __init__(self, kernels, dtype):
        torch.manual_seed(1)
        self.kernels, self.weight = kernels, torch.randn(4, 64).to(dtype)
        self.histories, self.memories = torch.randn(3, 3, 64), torch.randn(3, 4, 10, 6)

    def __call__(self, x, gates, rows, request_indices):
        lines = Lines.of(rows, torch.tensor(request_indices))
        convolved = self.kernels.convolve(x, self.weight, self.histories, lines)
        return self.kernels.delta_rule(convolved, gates[0], gates[1], self.memories, lines)


@pytest.mark.slow
@in_every_dtype
def test_delta_net(ours, dtype):
    nets, tables = [DeltaNet(kernels, dtype) for kernels in (ours, reference)], torch.zeros(2, 9, dtype=torch.long)
    x, gates = torch.randn(14, 64).to(dtype), torch.rand(2, 14, 4)
    tree = reference.place_tree(tables, torch.tensor([0, 5]), random_parents(2, 7, 4), 0, 4, 4)
    for rows in (tree, CausalRows.build(tables, [0, 5], [12, 2], 4), tree):
        before = nets[0].memories.clone()
        close(*(net(x, gates, rows, [2, 0]) for net in nets))
        for state in ("histories", "memories"):
            close(getattr(nets[0], state).to(dtype), getattr(nets[1], state))
        assert torch.equal(nets[0].memories, before) == (rows is tree)


@where_bits_are_promised
def test_delta_net_has_the_same_bits_on_every_path(ours, dtype):
    whole, in_a_tree, by_token = (DeltaNet(ours, dtype) for _ in range(3))
    x, gates, table = torch.randn(9, 64).to(dtype), torch.rand(2, 9, 4), torch.zeros(1, 9, dtype=torch.long)
    prefill = whole(x, gates, CausalRows.build(table, [3], [9], 4), [1])
    assert torch.equal(prefill, in_a_tree(x, gates, chain(table, torch.tensor([3]), 9), [1]))
    for at in range(9):
        rows = chain(table, torch.tensor([3 + at]), 1)
        assert torch.equal(prefill[at], by_token(x[at, None], gates[:, at, None], rows, [1])[0])
    assert torch.equal(whole.memories, by_token.memories)
