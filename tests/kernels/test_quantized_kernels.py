"""The C kernels' integer and bfloat16 arithmetic, their 16-bit KV caches, and their threads."""

import os
import threading

import pytest
import torch
from kernel_rigs import chain, close, paged_cache, random_parents, reference
from rigs import threads
from torch.testing import assert_close

from drafthead.base.models.weights import SCHEMES, BlockQuantized, Segments, join_rows, round_blocks
from drafthead.kernels.backends import c_kernels
from drafthead.kernels.cpu.build import library
from drafthead.kernels.records import Scoring
from drafthead.kernels.rows import CausalRows

in_16_bit_caches = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return c_kernels()


def random_quantized(name, outputs, inputs):
    scheme = SCHEMES[name]
    kinds = 1 + scheme.has_minimums
    codes = torch.randint(2**scheme.bits, (outputs, inputs), dtype=torch.uint8)
    scales = (torch.randn(outputs, inputs // scheme.block, kinds) / 2**scheme.bits / scheme.block).half()
    lowest, highest = (0, 64) if scheme.has_minimums else (-128, 128)
    factor_shape = (outputs, inputs // scheme.group, kinds if scheme.block > scheme.group else 0)
    factors = torch.randint(lowest, highest, factor_shape, dtype=torch.int8)
    return BlockQuantized(codes, scales, factors, scheme, inputs, torch.float32)


def in_eight_bits(x):
    """Round the inputs as the integer kernels are specified to."""
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    top = groups.abs().amax(-1, keepdim=True).clamp(min=2**-100)
    inverse = torch.tensor(127.0) / top
    return ((groups * inverse).round().double() * (top / 127)).flatten(1)[:, : x.shape[1]]


def assert_product(found, expected):
    assert_close(found.double(), expected, rtol=0, atol=2e-6 * float(expected.abs().max()))


def test_the_emulation_of_amx_is_used_when_it_is_compiled_in():
    if "amx_emulation" not in os.environ.get("DRAFTHEAD_CFLAGS", ""):
        pytest.skip("test_build.py runs this with the emulation")
    assert library().uses_amx()


@pytest.mark.parametrize("name", SCHEMES)
def test_every_scheme_multiplies_rounded_inputs(kernels, name):
    weight, bias = random_quantized(name, 70, 768), torch.randn(70)
    x = torch.randn(300, 768) * torch.rand(768) ** 4
    x[1, 32:96] = 0
    linear = kernels.pack_linear(weight, bias)
    whole = linear(x)
    assert_product(whole, in_eight_bits(x) @ weight.dequantize().double().T + bias)
    assert all(torch.equal(linear(x[:rows]), whole[:rows]) for rows in (*range(1, 19), 33))
    with threads(3):
        assert torch.equal(linear(x), whole)
    rows = torch.tensor([69, 0, 17, 33])
    assert torch.equal(linear.look_up(rows), weight.dequantize()[rows])


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("rows", [2, 16])
def test_the_largest_codes_and_inputs_do_not_overflow(kernels, name, rows):
    weight = random_quantized(name, 2, 256)
    weight.values[0], weight.values[1] = 2**weight.scheme.bits - 1, 0
    x = torch.tensor([[1.0], [-1.0]]).repeat(rows // 2, 256)
    assert_product(kernels.pack_linear(weight)(x), x.double() @ weight.dequantize().double().T)


@pytest.mark.parametrize(
    ("name", "bytes_per_256"),
    [("Q8_0", 272), ("Q4_0", 144), ("Q5_0", 176), ("Q4_K", 144), ("Q5_K", 176), ("Q6_K", 210)],
)
def test_a_scheme_takes_as_many_bytes_as_in_a_file(kernels, name, bytes_per_256):
    assert kernels.pack_linear(random_quantized(name, 64, 512)).nbytes == 64 * 2 * bytes_per_256


def test_a_matrix_may_mix_schemes_and_floats(kernels):
    parts = [random_quantized(name, outputs, 256) for name, outputs in (("Q4_K", 20), ("Q4_K", 7), ("Q6_K", 9))]
    floats, bias, x = torch.randn(5, 256) / 50, torch.randn(41), torch.randn(11, 256)
    joined = join_rows([*parts, floats])
    assert isinstance(joined, Segments)
    assert len(joined.parts) == 3
    linear = kernels.pack_linear(joined, bias)
    expected = [*(in_eight_bits(x) @ part.dequantize().double().T for part in parts), x.double() @ floats.double().T]
    assert_product(linear(x), torch.cat(expected, 1) + bias)
    assert torch.equal(linear.look_up(torch.arange(41)), joined.dequantize())


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_a_width_that_is_not_a_multiple_of_32(kernels, name):
    weight, x = round_blocks(torch.randn(37, 51), name), torch.randn(19, 51)
    linear = kernels.pack_linear(weight)
    assert_product(linear(x), in_eight_bits(x) @ weight.dequantize().double().T)
    assert torch.equal(linear.look_up(torch.arange(37)), weight.dequantize())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K", "bfloat16"])
def test_a_broken_input_spoils_its_own_row_and_no_other(kernels, name, bad):
    linear = kernels.pack_linear(random_quantized(name, 9, 256) if name in SCHEMES else torch.randn(9, 256).bfloat16())
    x = torch.randn(12, 256)
    intact = linear(x)
    x[0, 250] = bad
    found = linear(x)
    assert not found[0].isfinite().any()
    assert torch.equal(found[1:], intact[1:])


@pytest.mark.parametrize(("outputs", "inputs"), [(37, 51), (70, 576)])
def test_bfloat16_weights_multiply_bfloat16_inputs(kernels, outputs, inputs):
    weight, bias, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs), torch.randn(300, inputs)
    linear = kernels.pack_linear(weight, bias)
    whole = linear(x)
    assert_product(whole, x.bfloat16().double() @ weight.double().T + bias)
    assert all(torch.equal(linear(x[:rows]), whole[:rows]) for rows in (*range(1, 19), 33))
    assert torch.equal(linear.look_up(torch.arange(outputs)), weight.float())


def test_quantized_experts(kernels):
    weight, chosen = random_quantized("Q5_K", 4 * 10, 256).as_stack(4), torch.randint(4, (9, 2))
    x = torch.randn(9, 1, 256)
    expected = torch.einsum("ti,tkoi->tko", in_eight_bits(x[:, 0]), weight.dequantize().double()[chosen])
    assert_product(kernels.pack_experts(weight)(x, kernels.sort_pairs(chosen, 4)), expected)


@in_16_bit_caches
def test_keys_and_values_are_rounded_to_the_nearest_and_stay_finite(kernels, dtype):
    ties_and_extremes = torch.tensor(
        [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 1e6, -1e6, torch.nan]
    )
    x = torch.cat((torch.randn(1001) * 10 ** (torch.rand(1001) * 12 - 8), ties_and_extremes))
    found = kernels.round_for_cache(x, dtype)
    assert_close(found, reference.round_for_cache(x, dtype), rtol=0, atol=0, equal_nan=True)
    assert found[:-1].isfinite().all()


@in_16_bit_caches
@pytest.mark.parametrize(("size", "window"), [(24, 0), (64, 0), (128, 0), (64, 70), (80, 600)])
def test_attention_on_a_16_bit_cache_has_the_same_bits_on_every_path(kernels, dtype, size, window):
    prefix, count, scoring = 1000, 45, Scoring(window=window, sinks=torch.randn(6) if window else None)
    tables, cache = paged_cache([prefix + count], dtype, size)
    q, rows = torch.randn(count, 6, size), CausalRows.build(tables, [prefix], [count], 4)
    prefill = kernels.plan_attention(rows)(q, cache, scoring)
    close(prefill, reference.plan_attention(rows)(q.double(), cache, scoring))
    as_chain, one_by_one = chain(tables, torch.tensor([prefix]), count), prefix + torch.arange(count)
    with threads(3):
        assert torch.equal(prefill, kernels.plan_attention(as_chain)(q, cache, scoring))
        assert torch.equal(
            prefill, kernels.plan_attention(chain(tables.expand(count, -1), one_by_one, 1))(q, cache, scoring)
        )


def test_a_node_that_overflows_spoils_only_its_descendants(kernels):
    tables, cache = paged_cache([70], torch.float16, 64)
    rows = reference.place_tree(tables, torch.tensor([60]), random_parents(1, 10, 4), 0, 4, 4)
    q = torch.randn(10, 6, 64)
    intact = kernels.plan_attention(rows)(q, cache)
    cache[rows.slots[2]] = torch.nan
    found, descends = kernels.plan_attention(rows)(q, cache), (rows.ancestors[0] == 2).any(1)
    assert found[descends].isnan().all()
    assert torch.equal(found[~descends], intact[~descends])


def test_a_prefill_too_long_to_attend_at_once(kernels):
    tables, cache = paged_cache([1100], torch.float16, 16)
    q, rows = torch.randn(1100, 32, 16), CausalRows.build(tables, [0], [1100], 4)
    found, last_rows = kernels.plan_attention(rows)(q, cache), CausalRows.build(tables, [1000], [100], 4)
    close(found, reference.plan_attention(rows)(q, cache))
    assert torch.equal(found[1000:], kernels.plan_attention(last_rows)(q[1000:], cache))


def test_several_threads_may_call_the_kernels_at_once(kernels):
    linear, x = kernels.pack_linear(random_quantized("Q4_0", 500, 256)), torch.randn(9, 256)
    expected, agreed = linear(x), []

    def multiply(thread_count):
        torch.set_num_threads(thread_count)
        agreed.append(all(torch.equal(linear(x), expected) for _ in range(300)))

    with threads(1):  # this restores the thread count afterwards
        callers = [threading.Thread(target=multiply, args=(thread_count,)) for thread_count in (2, 3, 5)]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
    assert agreed == [True] * 3


def test_a_forked_process_runs_without_its_parents_threads(kernels):
    linear, x = kernels.pack_linear(random_quantized("Q8_0", 500, 256)), torch.randn(4, 256)
    with threads(2):
        expected = linear(x).tolist()
        if not (child := os.fork()):
            os._exit(0 if linear(x).tolist() == expected else 1)
    assert os.waitpid(child, 0)[1] == 0
