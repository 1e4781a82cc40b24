"""Each kernel is compared with its reference kernel. Without a GPU, Triton's kernels run in its interpreter."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from kernel_rigs import (
    chain,
    close,
    compiled,
    everywhere,
    in_every_dtype,
    paged_cache,
    random_parents,
    reference,
    where_bits_are_promised,
)
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from drafthead.kernels.records import NO_TOKEN, Candidates, DraftStep, Layer, NgramDrafts, Penalties, Sampling
from drafthead.kernels.reference.sampling import gumbel
from drafthead.kernels.rows import CausalRows

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy sees masked lanes


def random_angles(positions, size):
    turn = torch.rand(positions, 1, size // 2) * 6
    return torch.stack((turn.cos().repeat(1, 1, 2), torch.cat((-turn.sin(), turn.sin()), 2)), 2)


@in_every_dtype
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 37, 51), (17, 70, 256), (70, 33, 300), (1100, 70, 24)])
def test_matmul(ours, dtype, rows, outputs, inputs):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, inputs), (outputs, inputs), (outputs,)))
    weight *= inputs**-0.5
    close(ours.pack_linear(weight, bias)(x), reference.pack_linear(weight.double(), bias.double())(x.double()))
    assert ours.pack_linear(weight, logits=True)(x[:1]).dtype == torch.float32


@pytest.mark.parametrize("ours", ["c"], indirect=True)
@pytest.mark.parametrize("rows", [1, 5, 17, 301])
def test_cpu_packing_keeps_float32_accuracy(ours, rows):
    x, bias, full = torch.randn(rows, 96), torch.randn(33), torch.randn(33, 96) / 10
    full[0, :3] = torch.tensor([3e-7, -6e-8, 0])  # subnormal in float16
    sixteen_bit = [(full.bfloat16().float(), 2), (full.bfloat16().float() * 2**30, 2), (full.half().float(), 2)]
    for weight, itemsize in [(full, 4), *sixteen_bit]:
        linear, expected = ours.pack_linear(weight, bias), x.double() @ weight.double().T + bias
        assert_close(linear(x).double(), expected, rtol=0, atol=1e-5 * float(weight.max()))
        assert linear.panels[0].itemsize == itemsize
        assert torch.equal(ours.pack_linear(weight)(torch.eye(96)).T, weight)
        assert torch.equal(linear.look_up(torch.arange(33)), weight)


@in_every_dtype
def test_8_bit_weights(ours, dtype):
    x, bias = torch.randint(-127, 128, (7, 50)).to(dtype) / 64, torch.randn(37).to(dtype)
    x[:, ::32] = 127 / 64  # so that the C kernels lose nothing when they round it
    weight = (torch.randn(37, 50) * torch.rand(37, 1) / 4).to(dtype)
    linear = ours.pack_linear(weight, bias, rounded=True)
    rounded = linear.look_up(torch.arange(37))
    assert 0 < ((rounded - weight).abs() / weight.abs().amax(1, keepdim=True)).max() < 1 / 127
    close(linear(x), x.double() @ rounded.double().T + bias)


@in_every_dtype
def test_norm_and_activation(ours, dtype):
    x, residual, weight = torch.randn(5, 1100).to(dtype), torch.randn(5, 1100).to(dtype), torch.rand(1100).to(dtype)
    for other in (None, residual):
        for found, expected in zip(ours.add_norm(x, other, weight, 1e-5), reference.add_norm(x, other, weight, 1e-5)):
            close(found, expected)
    wide = torch.cat((x, residual), 1)
    close(ours.swiglu(wide), reference.swiglu(wide))


@in_every_dtype
@pytest.mark.parametrize(("num_q_heads", "normed"), [(6, False), (6, True), (0, False)])
def test_rotate_and_store(ours, dtype, num_q_heads, normed):
    rows = CausalRows.build(torch.tensor([[3, 1], [2, 4]]), [2, 0], [3, 5], 4)
    qkv = torch.randn(8, (num_q_heads + 4) * 12).to(dtype)
    angles = random_angles(8, 12).to(dtype)
    norm = torch.rand(num_q_heads + 2, 12).to(dtype) if normed else None
    caches = torch.zeros(2, 20, 2, 2, 12, dtype=dtype)
    close(
        *(
            kernels.rotate_and_store(qkv.clone(), angles, cache, rows, norm, 1e-6)
            for kernels, cache in zip((ours, reference), caches)
        )
    )
    close(caches[0], caches[1])
    assert caches[0].flatten(1).any(1).sum() == 8


@compiled
def test_move_slots_with_overlap(ours):
    caches = torch.randn(2, 12, 2, 3, 200).repeat(2, 1, 1, 1, 1).view(2, 2, 12, 2, 3, 200)
    before = caches[0].clone()
    sources, destinations = torch.tensor([[[2, 3, 5, 5], [7, 8, 11, 11]], [[1, 2, 3, 4], [7, 8, 9, 10]]])
    for kernels, cache in zip((ours, reference), caches):
        kernels.move_slots(cache, sources, destinations, torch.tensor([3, 3]))
        assert torch.equal(cache, before[:, [0, 2, 3, 5, 4, 5, 6, 7, 8, 11, 10, 11]])


@pytest.mark.slow
@in_every_dtype
@pytest.mark.parametrize("nodes", [1, 7])
def test_tree_attention(ours, dtype, nodes):
    prefix = [0, 62, 510, 2302]  # the last nodes cross a tile and a split
    tables, cache = paged_cache([length + nodes for length in prefix], dtype, 24)
    depth = min(nodes - 1, 4)
    rows = reference.place_tree(tables, torch.tensor(prefix), random_parents(4, nodes, depth), 0, depth, 4)
    q = torch.randn(4 * nodes, 6, 24).to(dtype)
    close(ours.plan_attention(rows)(q, cache), reference.plan_attention(rows)(q.double(), cache.double()))


@pytest.mark.slow
@in_every_dtype
def test_prefill_attention(ours, dtype):
    prefix, counts = [0, 500, 63, 2300], [40, 30, 1, 8]
    tables, cache = paged_cache([a + b for a, b in zip(prefix, counts)], dtype, 24)
    rows, q = CausalRows.build(tables, prefix, counts, 4), torch.randn(sum(counts), 6, 24).to(dtype)
    close(ours.plan_attention(rows)(q, cache), reference.plan_attention(rows)(q.double(), cache.double()))


def test_the_reference_attention_builds_no_large_mask():
    rows, sizes = CausalRows.build(torch.arange(1024)[None], [14000], [2048], 16), []

    def attention(queries, keys, values, mask, **_):
        sizes.append(mask.numel())
        return queries

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", attention):
        out = reference.plan_attention(rows)(torch.zeros(2048, 14, 2), torch.zeros(16384, 2, 2, 2))
    assert len(out) == 2048
    assert max(sizes) <= 2**22


@where_bits_are_promised
@pytest.mark.parametrize("size", [24, 64, 128, 256])
@pytest.mark.parametrize("prefix", [5, 60, 500, 1020, 2550])
def test_attention_has_the_same_bits_on_every_path(ours, dtype, prefix, size):
    tables, cache = paged_cache([prefix + 20], dtype, size)
    q, rows = torch.randn(20, 8, size).to(dtype), CausalRows.build(tables, [prefix], [20], 4)
    prefill = ours.plan_attention(rows)(q, cache)
    close(prefill, reference.plan_attention(rows)(q.double(), cache.double()))
    assert torch.equal(prefill, ours.plan_attention(chain(tables, torch.tensor([prefix]), 20))(q, cache))
    assert torch.equal(
        prefill, ours.plan_attention(chain(tables.expand(20, -1), prefix + torch.arange(20), 1))(q, cache)
    )
    assert torch.equal(prefill[:1], ours.plan_attention(chain(tables, torch.tensor([prefix]), 1))(q[:1], cache))


@where_bits_are_promised
@pytest.mark.parametrize(("outputs", "inputs"), [(576, 1536), (9000, 192), (70, 100)])
def test_matmul_has_the_same_bits_for_any_row_count(ours, dtype, outputs, inputs):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((2048, inputs), (outputs, inputs), (outputs,)))
    linear = ours.pack_linear(weight, bias, logits=True)
    whole = linear(x)
    assert all(torch.equal(linear(x[:rows]), whole[:rows]) for rows in (*range(1, 18), 33, 200))


@compiled
@pytest.mark.parametrize("like_a_head", [False, True])
def test_layers(ours, like_a_head):
    def build(kernels):
        torch.manual_seed(1)

        def linear(outputs, inputs):
            return kernels.pack_linear(torch.randn(outputs, inputs) / 6, torch.randn(outputs))

        norm, qk_norm = None if like_a_head else torch.rand(40), torch.rand(6, 12)
        layers = [
            Layer(norm, linear(96, 40), qk_norm, linear(40, 48), torch.rand(40), linear(112, 40), linear(40, 56))
            for _ in range(1 if like_a_head else 3)
        ]
        return kernels.stack(layers, random_angles(8, 12), 1e-5)

    rows, stream = CausalRows.build(torch.tensor([[1, 0], [2, 3]]), [0, 0], [5, 2], 4), torch.randn(7, 40)
    taps, first_input = ((), torch.randn(7, 40)) if like_a_head else ((2, 0), None)
    caches, before = torch.zeros(2, 1 if like_a_head else 3, 16, 2, 2, 12), stream.clone()
    found, expected = (build(each)(stream, rows, kv, taps, first_input) for each, kv in zip((ours, reference), caches))
    for tap in (*taps, len(caches[0])):
        close(found[tap], expected[tap])
    close(caches[0], caches[1])
    assert torch.equal(stream, before)


@compiled
@pytest.mark.parametrize("first", [0, 9])
def test_place_tree(ours, first):
    arguments = (torch.randperm(30).view(3, 10), torch.tensor([0, 7, 19]), random_parents(3, 13, 4), first, 4, 4)
    assert_close(vars(ours.place_tree(*arguments)), vars(reference.place_tree(*arguments)))


def test_a_worked_tree():
    rows = reference.place_tree(torch.tensor([[0, 1, 2, 7]]), torch.tensor([10]), torch.tensor([[0, 0, 0, 2]]), 0, 2, 4)
    assert (rows.slots.tolist(), rows.positions.tolist()) == ([10, 11, 28, 29], [10, 11, 11, 12])
    assert rows.ancestors[0, 3].tolist() == [3, 2, 0]


@compiled
def test_penalties(ours):
    tokens, vocab = torch.randint(4, (3, 6)), 9001
    rows = reference.place_tree(torch.zeros(3, 4, dtype=torch.long), torch.arange(3), random_parents(3, 6, 3), 0, 3, 4)
    factors = torch.tensor([[1.3, 2, 0.8], [0.5, 1, -0.4], [0.2, 1, 0.7]], dtype=torch.float64)
    tables = (torch.randint(2, (4, vocab)).int(), torch.randn(4, vocab), *(torch.rand(2, 4, vocab) < 0.3))
    penalties = Penalties(torch.tensor([1, 0, 1]), torch.tensor([3, 0, 1]), *factors, torch.tensor([2, 9, -4]), *tables)
    logits = torch.randn(3, 6, vocab)
    found, expected = logits.clone(), logits.clone()
    ours.penalize(found, penalties, tokens, rows)
    reference.penalize(expected, penalties, tokens, rows)
    close(found, expected)
    assert torch.equal(found[1], logits[1])
    assert found[0].isinf().any()


@everywhere
@pytest.mark.parametrize("vocab", [5, 64, 9001])
def test_masks(ours, vocab):
    logits, allowed = torch.randn(3, 4, vocab), torch.rand(3, 4, -(-vocab // 32), 32) < 0.5
    allowed[0, 1], allowed[2, 3] = True, False
    bits, found = (allowed.long() << torch.arange(32)).sum(-1).int(), logits.clone()
    ours.mask_logits(found, torch.tensor([1, 0, 1]), bits)
    allowed[1] = True
    assert torch.equal(found, logits.where(allowed.flatten(2)[:, :, :vocab], -torch.inf))


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("vocab", [5, 9001])
def test_sampler_agrees_with_sorting(ours, vocab):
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
    temperature, top_k, top_p, min_p = torch.tensor(settings, dtype=torch.float64).T.contiguous()
    seed = torch.randint(-(2**63), 2**63 - 1, (len(settings),))
    logits, positions = torch.randn(len(settings), 4, vocab) * 2, torch.randint(5000, (len(settings), 4))
    logits[:, :, 1] = -torch.inf
    found = ours.sample(logits, Sampling(temperature, top_k.long(), top_p, min_p, seed), positions)
    for row, (scale, k, p, floor) in enumerate(settings):
        scores = logits[row].double() / (scale or 1)
        for warper in (TopKLogitsWarper(k or vocab), TopPLogitsWarper(p), MinPLogitsWarper(floor)):
            scores = warper(None, scores)
        noise = gumbel(seed[row, None], positions[row, :, None], torch.arange(vocab)) if scale else 0
        assert torch.equal(found[row], (scores + noise).argmax(-1))


@everywhere
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_sampler_on_degenerate_rows(ours, temperature):
    logits = torch.full((1, 5, 97), -torch.inf)
    logits[0, 0, 96] = -50
    logits[0, 1:3] = 0
    logits[0, 1, 7], logits[0, 2, 9] = torch.nan, torch.inf
    logits[0, 4, 20] = 1e30
    temperatures, top_p, min_p = torch.tensor([[temperature], [0.9], [0]], dtype=torch.float64)
    sampling = Sampling(temperatures, torch.tensor([5]), top_p, min_p, torch.tensor([1]))
    assert ours.sample(logits, sampling, torch.arange(5)[None]).tolist() == [[96, NO_TOKEN, NO_TOKEN, NO_TOKEN, 20]]


def test_noise_is_gumbel_and_independent():
    noise = gumbel(torch.arange(40)[:, None, None], torch.arange(40)[:, None], torch.arange(500))
    assert abs(noise.mean() - 0.5772) < 0.01
    assert abs(noise.var() - 1.6449) < 0.02
    for axis in range(3):
        assert torch.corrcoef(torch.stack((noise.flatten(), noise.roll(1, axis).flatten())))[0, 1].abs() < 0.005


@compiled
def test_normalizer(ours):
    wide = torch.randn(3, 9001) * 5
    close(ours.log_normalizer(wide), reference.log_normalizer(wide))


def sampling_at(*values):
    temperatures = torch.tensor(values, dtype=torch.float64)
    return Sampling(
        temperatures,
        temperatures.long() * 0,
        temperatures * 0 + 1,
        temperatures * 0,
        -(2**40) + torch.arange(len(temperatures)),
    )


@compiled
@pytest.mark.parametrize(("columns", "rows"), [(1500, 2), (4099, 2), (4099, 1)])
def test_growing_a_tree(ours, columns, rows):
    """Grow two steps and a tail of two.

    The four requests' n-gram drafts are the model's favourite, outside its vocabulary, absent, and very unlikely.
    With one row of logits, both nodes of the second step share it. The last chunk of 4,099 holds fewer than the fan.
    """
    ids, logits, prefix = (
        torch.randperm(9000)[:columns],
        torch.randn(2, 4, rows, columns) * 3,
        torch.tensor([9, 77, 0, 5]),
    )
    logits[:, 3, :, :2048][:, :, 1000:] = -torch.inf
    logits[:, 3, :, -2:] += 12  # two of the best are in the last chunk
    ngram_drafts = NgramDrafts(
        torch.full((4, 6), 9001), torch.tensor([[0.6], [0.7], [0], [1e-4]]) * torch.linspace(1, 0.8, 6)
    )
    ngram_drafts.tokens[0, :2] = ids[logits[:, 0, 0].argmax(-1)]

    def grow(kernels):
        candidates, sampling = Candidates.empty(4, 4, 11, prefix.device), sampling_at(0, 0.7, 1.5, 0)
        root = DraftStep(0, prefix[:, None] * 0, logits[0, :, :1].clone(), ids, 5, 1)
        kernels.add_children(candidates, root, ngram_drafts, sampling, prefix)
        frontier = kernels.choose_nodes(candidates, range(1, 2), 2, 1)
        last = replace(root, depth=1, expanded=frontier[0], logits=logits[1].clone(), ngram_depth=4)
        kernels.add_children(candidates, last, ngram_drafts, sampling, prefix)
        return frontier, kernels.choose_nodes(candidates, range(1, 5), 5, 1), vars(candidates)

    found = grow(ours)
    assert_close(found, grow(reference), rtol=2e-5, atol=2e-5)
    _, tokens, parents = found[1]
    assert (parents <= torch.arange(5)).all()
    assert (tokens == 9001).sum(1).tolist()[1:] == [4, 0, 0]


@compiled
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_broken_draft_logit_shows_in_the_chances_and_leaves_the_tokens_valid(ours, broken):
    ids, logits = torch.arange(2100), torch.randn(1, 1, 2100)
    candidates, zero = Candidates.empty(1, 1, 4, ids.device), torch.zeros(1, 1, dtype=torch.long)
    logits[0, 0, 2070] = broken
    no_draft = NgramDrafts(zero, torch.zeros(1, 1))
    ours.add_children(candidates, DraftStep(0, zero, logits, ids, 3, 1), no_draft, sampling_at(0), zero[0])
    assert candidates.chances.isnan().any()
    assert torch.isin(candidates.tokens, ids).all()


@everywhere
def test_an_ngram_draft_gets_its_hit_rate(ours):
    candidates, zero = Candidates.empty(1, 1, 4, torch.empty(0).device), torch.zeros(1, 1, dtype=torch.long)
    step = DraftStep(0, zero, torch.tensor([[[0.25, 0.6, 0.15]]]).log(), torch.tensor([7, 8, 9]), 3, 1)
    ours.add_children(candidates, step, NgramDrafts(zero + 7, torch.tensor([[0.5]])), sampling_at(0), zero[0])
    chosen, tokens, _ = ours.choose_nodes(candidates, range(1, 2), 3, 1)
    assert tokens.tolist() == [[7, 8, 9]]
    close(candidates.chances.gather(1, chosen), torch.tensor([[0.625, 0.3, 0.075]]))


@compiled
@pytest.mark.parametrize(("nodes", "depth"), [(1, 0), (20, 4)])
def test_verifier(ours, nodes, depth):
    forced = torch.randint(-6, 3, (40, depth + 1)).clamp(min=-1)
    arguments = (torch.randint(3, (40, nodes)), random_parents(40, nodes, depth), torch.randint(3, (40, nodes)), forced)
    (path, count), expected = ours.follow_matches(*arguments), reference.follow_matches(*arguments)
    assert torch.equal(path, expected[0])
    assert torch.equal(count, expected[1])
    assert count.max() >= min(depth, 2)
