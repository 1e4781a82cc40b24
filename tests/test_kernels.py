"""Each Triton kernel against its PyTorch twin: on the GPU if there is one, in Triton's interpreter otherwise."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from drafthead.kernels import matmul
from drafthead.kernels.backend import torch_kernels, triton_kernels
from drafthead.kernels.rows import CausalRows, TreeRows
from drafthead.kernels.sampling import NO_TOKEN, Sampling, gumbel
from drafthead.serve.tree import Drafts, Tree

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy sees masked lanes
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPES = [
    torch.float32,
    torch.float16,
    pytest.param(torch.bfloat16, marks=pytest.mark.gpu),
]  # the interpreter has no bf16 dot
ours, twin = triton_kernels(), torch_kernels()


@pytest.fixture(autouse=True)
def on_device():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


def close(found, expected):
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[found.dtype]
    assert_close(found.double(), expected.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 37, 50), (17, 70, 256), (70, 33, 300), (1100, 70, 24)])
def test_matmul(dtype, rows, outputs, inputs):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, inputs), (outputs, inputs), (outputs,)))
    weight *= inputs**-0.5
    close(ours.pack_linear(weight, bias)(x), twin.pack_linear(weight.double(), bias.double())(x.double()))
    assert ours.pack_linear(weight, logits=True)(x[:1]).dtype == torch.float32


@pytest.mark.parametrize("rows", [1, 5, 17, 301])
def test_cpu_packing_keeps_float32_accuracy(rows, monkeypatch):
    x, bias = torch.randn(rows, 96, device="cpu"), torch.randn(33, device="cpu")
    full = torch.randn(33, 96, device="cpu") / 10
    assert matmul._pack_halves(full, bias, exact=True) is None
    for weight in (full, full.bfloat16().float(), full.bfloat16().float() * 2**30):
        expected = x.double() @ weight.double().T + bias
        assert_close(twin.pack_linear(weight, bias)(x).double(), expected, rtol=0, atol=1e-5 * float(weight.max()))
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    close(twin.pack_linear(full, bias)(x), x @ full.T + bias)


def test_onednn_meets_few_row_counts(monkeypatch):
    seen = set()
    operators = SimpleNamespace(
        _reorder_linear_weight=lambda weight, rows: weight,
        _linear_pointwise=SimpleNamespace(default=lambda x, weight, *rest: seen.add(len(x)) or x @ weight.T),
    )
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    linear = twin.pack_linear(torch.randn(3, 8, device="cpu"))
    assert all(len(linear(torch.ones(rows, 8, device="cpu"))) == rows for rows in range(1, 2049))
    assert 0 < len(seen) < 100


@pytest.mark.parametrize("dtype", DTYPES)
def test_norm_and_activation(dtype):
    x, residual, weight = torch.randn(5, 1100).to(dtype), torch.randn(5, 1100).to(dtype), torch.rand(1100).to(dtype)
    for other in (None, residual):
        for found, expected in zip(ours.add_norm(x, other, weight, 1e-5), twin.add_norm(x, other, weight, 1e-5)):
            close(found, expected)
    wide = torch.cat((x, residual), 1)
    close(ours.swiglu(wide), twin.swiglu(wide))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("num_q_heads", "normed"), [(6, False), (6, True), (0, False)])
def test_rotate_and_store(dtype, num_q_heads, normed):
    rows = CausalRows.build(torch.tensor([[3, 1], [2, 4]]), [2, 0], [3, 5], 4)
    qkv = torch.randn(8, (num_q_heads + 4) * 12).to(dtype)
    turn = torch.rand(8, 1, 6) * 6
    angles = torch.stack((turn.cos().repeat(1, 1, 2), torch.cat((-turn.sin(), turn.sin()), 2)), 2).to(dtype)
    norm = torch.rand(num_q_heads + 2, 12).to(dtype) if normed else None
    caches = torch.zeros(2, 20, 2, 2, 12, dtype=dtype)
    close(
        *(
            kernels.rotate_and_store(qkv.clone(), angles, cache, rows, norm, 1e-6)
            for kernels, cache in zip((ours, twin), caches)
        )
    )
    close(caches[0], caches[1])
    assert caches[0].flatten(1).any(1).sum() == 8


def test_move_slots_with_overlap():
    caches = torch.randn(2, 12, 2, 3, 200).repeat(2, 1, 1, 1, 1).view(2, 2, 12, 2, 3, 200)
    before = caches[0].clone()
    for kernels, cache in zip((ours, twin), caches):
        kernels.move_slots(cache, torch.tensor([[2, 3, 5], [7, 8, 11]]), torch.tensor([[1, 2, 3], [7, 8, 9]]))
        assert torch.equal(cache, before[:, [0, 2, 3, 5, 4, 5, 6, 7, 8, 11, 10, 11]])


def random_tree(requests, nodes, depth):
    rng, parents = random.Random(nodes), []
    for _ in range(requests):
        depths, row = [0], []
        for _ in range(nodes - 1):
            row.append(rng.choice([node for node, at in enumerate(depths) if at < depth]))
            depths.append(depths[row[-1]] + 1)
        parents.append(row)
    drafts = Drafts(torch.randint(3, (requests, nodes - 1)), torch.tensor(parents)) if nodes > 1 else None
    return Tree.build(torch.zeros(requests, dtype=torch.long), drafts, depth, 3)


def paged_cache(lengths, dtype, size):
    """Shuffled pages of 4 slots, with NaN wherever nothing was written."""
    pages = max(lengths) // 4 + 1
    tables = torch.randperm(len(lengths) * pages).view(len(lengths), pages)
    cache = torch.full((tables.numel() * 4, 2, 2, size), torch.nan, dtype=dtype)
    slots = CausalRows.build(tables, [0] * len(lengths), lengths, 4).slots
    cache[slots] = torch.randn(len(slots), 2, 2, size).to(dtype)
    return tables, cache


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("nodes", [1, 7])
def test_tree_attention(dtype, nodes):
    prefix = [0, 62, 510, 1100]  # the last nodes cross a tile and a split
    tables, cache = paged_cache([length + nodes for length in prefix], dtype, 24)
    rows = TreeRows.build(tables, torch.tensor(prefix), random_tree(4, nodes, min(nodes - 1, 4)).ancestors, 4)
    q = torch.randn(4 * nodes, 6, 24).to(dtype)
    close(ours.plan_attention(rows)(q, cache), twin.plan_attention(rows)(q.double(), cache.double()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_prefill_attention(dtype):
    prefix, counts = [0, 500, 63], [40, 30, 1]
    tables, cache = paged_cache([a + b for a, b in zip(prefix, counts)], dtype, 24)
    rows, q = CausalRows.build(tables, prefix, counts, 4), torch.randn(sum(counts), 6, 24).to(dtype)
    close(ours.plan_attention(rows)(q, cache), twin.plan_attention(rows)(q.double(), cache.double()))


@pytest.mark.gpu
@pytest.mark.parametrize("prefix", [5, 60, 500, 1020, 2500])
def test_attention_has_the_same_bits_on_every_path(prefix):
    tables, cache = paged_cache([prefix + 20], torch.bfloat16, 128)
    q = torch.randn(20, 8, 128).bfloat16()
    prefill = ours.plan_attention(CausalRows.build(tables, [prefix], [20], 4))(q, cache)
    assert torch.equal(prefill, ours.plan_attention(TreeRows.chain(tables, torch.tensor([prefix]), 20, 4))(q, cache))
    one_by_one = TreeRows.chain(tables.expand(20, -1), prefix + torch.arange(20), 1, 4)
    assert torch.equal(prefill, ours.plan_attention(one_by_one)(q, cache))


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [576, 9000])
def test_matmul_has_the_same_bits_for_any_row_count(outputs):
    x, linear = torch.randn(2048, 1536).bfloat16(), ours.pack_linear(torch.randn(outputs, 1536).bfloat16(), logits=True)
    whole = linear(x)
    assert all(torch.equal(linear(x[:rows]), whole[:rows]) for rows in (1, 17, 33, 200))


@pytest.mark.parametrize("kernels", [ours, twin], ids=["triton", "torch"])
@pytest.mark.parametrize("vocab", [5, 9001])
def test_sampler_agrees_with_sorting(kernels, vocab):
    settings = [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (2, 3, 1, 0),
        (1.5, 0, 0.5, 0),
        (2, 40, 0.7, 0),
        (2, 0, 1, 0.2),
        (3, 4, 0.9, 0.3),
        (1, 0, 1e-9, 0),
    ]
    temperature, top_k, top_p, min_p = torch.tensor(settings, dtype=torch.float64).T
    seed = torch.randint(-(2**63), 2**63 - 1, (len(settings),))
    logits, positions = torch.randn(len(settings), 4, vocab) * 2, torch.randint(5000, (len(settings), 4))
    logits[:, :, 1] = -torch.inf
    found = kernels.sample(logits, Sampling(temperature, top_k.long(), top_p, min_p, seed), positions)
    for row, (heat, k, p, floor) in enumerate(settings):
        scores = logits[row].double() / (heat or 1)
        for warper in (TopKLogitsWarper(k or vocab), TopPLogitsWarper(p), MinPLogitsWarper(floor)):
            scores = warper(None, scores)
        noise = gumbel(seed[row, None], positions[row, :, None], torch.arange(vocab)) if heat else 0
        assert torch.equal(found[row], (scores + noise).argmax(-1))


@pytest.mark.parametrize("kernels", [ours, twin], ids=["triton", "torch"])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_sampler_on_degenerate_rows(kernels, temperature):
    logits = torch.full((1, 5, 97), -torch.inf)
    logits[0, 0, 96] = -50
    logits[0, 1:3] = 0
    logits[0, 1, 7], logits[0, 2, 9] = torch.nan, torch.inf
    logits[0, 4, 20] = 1e30
    sampling = Sampling(*(torch.tensor([value]) for value in (temperature, 5, 0.9, 0.0, 1)))
    assert kernels.sample(logits, sampling, torch.arange(5)[None]).tolist() == [[96, NO_TOKEN, NO_TOKEN, NO_TOKEN, 20]]


def test_noise_is_gumbel_and_independent():
    noise = gumbel(torch.arange(40)[:, None, None], torch.arange(40)[:, None], torch.arange(500))
    assert abs(noise.mean() - 0.5772) < 0.01
    assert abs(noise.var() - 1.6449) < 0.02
    for axis in range(3):
        assert torch.corrcoef(torch.stack((noise.flatten(), noise.roll(1, axis).flatten())))[0, 1].abs() < 0.005


def test_draft_noise_and_normalizer():
    logits, ids = torch.randn(2, 3, 1500), torch.randperm(9000)[:1500]
    arguments = (logits, ids, torch.tensor([0.0, 0.7]).double(), torch.tensor([5, -(2**40)]), torch.tensor([9, 77]))
    close(ours.add_noise(*arguments), twin.add_noise(*arguments))
    wide = torch.randn(3, 9001) * 5
    close(ours.log_normalizer(wide), twin.log_normalizer(wide))


@pytest.mark.parametrize(("nodes", "depth"), [(1, 0), (20, 4)])
def test_verifier(nodes, depth):
    tree = random_tree(40, nodes, depth)
    forced = torch.randint(-6, 3, (40, depth + 1)).clamp(min=-1)
    arguments = (tree.tokens, tree.parents, torch.randint(3, (40, nodes)), forced)
    (path, count), expected = ours.follow_matches(*arguments), twin.follow_matches(*arguments)
    assert torch.equal(path, expected[0])
    assert torch.equal(count, expected[1])
    assert count.max() >= min(depth, 2)


@pytest.mark.skipif(GPU, reason="a GPU runs the kernels for real")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles(architecture, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), architecture]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    source = "".join(path.read_text() for path in (Path(__file__).parents[1] / "kernels").glob("*_triton.py"))
    assert set(result.stdout.split()) == set(re.findall(r"def (\w+_kernel)\(", source))
