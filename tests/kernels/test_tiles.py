"""How the Triton kernels divide their work: the bytes that they read, their order of summation, and their code."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from kernel_rigs import GPU, WEIGHTS, chain, close, in_float64, paged_cache, reference
from paths import SUPPORT

pytest.importorskip("triton")
from matmul_traffic import LAYERS, layer_traffic, times_read

from drafthead.kernels.gpu import attention
from drafthead.kernels.records import Scoring
from drafthead.kernels.rows import CausalRows

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy sees masked lanes
on_triton = pytest.mark.parametrize("ours", ["triton"], indirect=True)
in_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.mark.parametrize("model", LAYERS)
def test_ceilings_on_the_bytes_that_the_matmul_reads(model):
    for rows, ceiling in {1: 1.05, 32: 1.6, 64: 1.7, 65: 2, 128: 2, 256: 3.7, 512: 7.2, 2048: 28.5}.items():
        launches = layer_traffic(model, rows).values()
        assert 1 < times_read(launches, "weights", "inputs", "partials") <= ceiling
        assert all(launch.programs >= 96 for launch in launches)
        if rows <= 128:
            assert times_read(launches, "weights") == 1
            assert all(times_read([launch], "weights", "inputs") <= 2 for launch in launches)


@on_triton
@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_matrix_in_parts(ours, kind):
    """The last of three parts is shorter, and ends within a tile. Each launch must leave the counters ready."""
    weight, bias = WEIGHTS[kind](torch.randn(70, 1700).half() / 41, 128), torch.randn(70).half()
    linear, x = ours.pack_linear(weight, bias), torch.randn(70, 1700).half()
    assert linear.parts == 3
    for rows in (70, 3):
        close(linear(x[:rows]), x[:rows].double() @ in_float64(weight).T + bias)


@on_triton
@pytest.mark.parametrize("parallel", [True, False])
def test_parts_are_added_in_order_by_one_program_or_by_several(ours, parallel):
    """Each part has a single product, so the order of the parts alone decides the bits, in the interpreter too."""
    weight, x, bias = torch.randn(40, 2048).half(), torch.zeros(5, 2048).half(), torch.randn(40).half()
    x[:, 7::512] = torch.randn(5, 4).half()
    products = (x[:, None, 7::512].float() * weight[:, 7::512]).unbind(2)
    linear = ours.pack_linear(weight, bias, logits=True)
    tile = linear._tile(5, linear.parts, x)._replace(parallel_parts=parallel)
    with mock.patch.object(linear, "_tile", return_value=tile):
        assert torch.equal(linear(x), sum(products) + bias)
    assert not torch.equal(sum(products), sum(reversed(products)))


@pytest.mark.gpu
@on_triton
@in_16_bits
@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 2048), (17000, 1100)])
def test_every_tile_gives_the_same_bits(ours, dtype, kind, outputs, inputs):
    weight, x = WEIGHTS[kind](torch.randn(outputs, inputs).to(dtype) / 40, 128), torch.randn(1100, inputs).to(dtype)
    linear = ours.pack_linear(weight, torch.randn(outputs).to(dtype), logits=True)
    whole = linear(x)
    close(whole.to(dtype), x.double() @ in_float64(weight).T + linear.bias)
    for rows in (3, 32, 64, 128, 256, 512):
        assert torch.equal(torch.cat([linear(chunk) for chunk in x.split(rows)]), whole)


@pytest.mark.gpu
@on_triton
@in_16_bits
@pytest.mark.parametrize("kind", WEIGHTS)
def test_every_tile_of_experts_gives_the_same_bits(ours, dtype, kind):
    experts = ours.pack_experts(WEIGHTS[kind](torch.randn(8, 2304, 512).to(dtype) / 20, 128))
    x, chosen = torch.randn(1100, 1, 512).to(dtype), torch.rand(1100, 8).topk(2).indices
    for gated in (False, True):
        whole = experts(x, ours.sort_pairs(chosen, 8), gated)
        for rows in (50, 128, 256, 512):
            chunks = zip(x.split(rows), chosen.split(rows))
            assert torch.equal(torch.cat([experts(own, ours.sort_pairs(of, 8), gated) for own, of in chunks]), whole)


def attend_as_long_prefill(ours, rows, *arguments):
    with mock.patch.object(attention, "MULTIPROCESSORS", 0):
        return ours.plan_attention(rows)(*arguments)


@pytest.mark.slow
@on_triton
@pytest.mark.parametrize("window", [0, 3, 150])
def test_a_short_prefill_has_the_bits_of_a_long_one(ours, monkeypatch, window):
    """The lanes are padded as on Hopper, and the requests as in a graph. One has no rows, and one no prefix."""
    monkeypatch.setattr(attention, "has_warpgroups", lambda _: True)
    prefix, counts, scoring = [383, 200, 0, 256], [23, 0, 3, 1], Scoring(window=window, num_kv_heads=1)
    tables, cache = paged_cache([a + b for a, b in zip(prefix, counts)], torch.float16, 24)
    rows, q = CausalRows.build(tables, prefix, counts, 4), torch.randn(sum(counts), 3, 24).half()
    short = ours.plan_attention(rows)(q, cache, scoring)
    assert torch.equal(short, attend_as_long_prefill(ours, rows, q, cache, scoring))
    close(short, reference.plan_attention(rows)(q.double(), cache.double(), scoring))
    tree = chain(tables[:1], torch.tensor(prefix[:1]), 2)
    close(ours.plan_attention(tree)(q[:2], cache, scoring), short[:2])


@pytest.mark.gpu
@on_triton
@in_16_bits
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_suffix_of_a_long_prefix_has_the_same_bits_on_every_path(ours, dtype, size):
    tables, cache = paged_cache([33020], dtype, size)
    q, rows = torch.randn(20, 8, size).to(dtype), CausalRows.build(tables, [33000], [20], 4)
    short = ours.plan_attention(rows)(q, cache)
    assert torch.equal(short, attend_as_long_prefill(ours, rows, q, cache))
    assert torch.equal(short, ours.plan_attention(chain(tables, torch.tensor([33000]), 20))(q, cache))


def test_a_suffix_of_a_long_prefix_occupies_the_gpu():
    """The prefill is padded to 16 requests, as in a graph, which must not multiply the programs."""
    unread = torch.empty(0)
    with torch.device("meta"):
        table, q, cache = torch.empty(16, 2049, dtype=torch.long), torch.empty(20, 32, 128), torch.empty(9, 2, 8, 128)
    with mock.patch.multiple(
        attention, shared_prefix_kernel=mock.MagicMock(), prefill_kernel=mock.MagicMock(), has_warpgroups=bool
    ):
        attention.plan_attention(CausalRows(table, unread, unread, unread, 16, unread, longest=20))(q, cache)
        (grid,) = attention.shared_prefix_kernel.__getitem__.call_args.args
    assert 2 * 132 <= torch.Size(grid).numel() <= 8 * 132


def compile_cases(folder, *arguments):
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, SUPPORT / "compiled_code.py", *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


EVERY_CASE = [*WEIGHTS, "experts:plain", "experts:blocks", "attention:64", "attention:128"]
BRIEF_CASES = [f"brief:{kind}" for kind in WEIGHTS]


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="a GPU compares the bits themselves")
@pytest.mark.parametrize(
    ("architecture", "dtype", "cases"),
    [
        ("sm_90", "bfloat16", ["brief:int8"]),
        pytest.param("sm_90", "bfloat16", EVERY_CASE, marks=pytest.mark.extended),
        pytest.param("sm_90", "float16", BRIEF_CASES, marks=pytest.mark.extended),
        pytest.param("sm_89", "bfloat16", EVERY_CASE, marks=pytest.mark.extended),
        pytest.param("sm_86", "float16", BRIEF_CASES, marks=pytest.mark.extended),
        pytest.param("sm_80", "bfloat16", BRIEF_CASES, marks=pytest.mark.extended),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_one_matrix_instruction_serves_every_number_of_rows(tmp_path, architecture, dtype, cases):
    compiled = compile_cases(tmp_path, architecture, dtype, *cases)
    for case, variants in compiled["cases"].items():
        assert len(variants) >= 3, case
        assert len({(*variant["instructions"], *variant["k_widths"]) for variant in variants}) == 1, (case, variants)
        for variant in variants:
            assert len(variant["instructions"]) == 1, (case, variant)
            assert variant["shared"] <= compiled["shared memory"], (case, variant)
            # Attention holds the merged splits beside the current one, which takes a few more registers than exist.
            assert variant["spilled"] <= (256 if case.startswith("attention") else 0), (case, variant)
