"""Whatever the drafter and the memory pressure, a result equals that of plain decoding of the request alone."""

import functools
import itertools
import logging
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from rigs import (
    Constant,
    Oracle,
    assert_same,
    check_ledger,
    engine,
    poison,
    record_rounds,
    scheduler_of,
    threads,
)
from safetensors.torch import load_file, save_file
from tiny import make_head, make_target, random_prompts
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from drafthead.heads import UserError
from drafthead.serve import SamplingParams
from drafthead.serve.drafting.costs import CostModel

LIMIT = 72
MIXED = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 3},
    {"temperature": 0.7, "logprobs": 0},
    {"temperature": 1.0, "top_k": 8, "top_p": 0.8},
    {"temperature": 0, "repetition_penalty": 1.3, "logprobs": 1},
    {"temperature": 0.5, "min_p": 0.1, "presence_penalty": 0.4, "frequency_penalty": 0.6},
    {"temperature": 0, "logit_bias": {2: 9.0, 50: 3.0}, "min_tokens": 5},
    {"temperature": 0, "stop": ["e", "zz"], "stop_token_ids": [70, 71, 72]},
]


@pytest.fixture(scope="module", params=["float64", "float32"], ids=["reference", "c"])
def dtype(request):
    return request.param


@pytest.fixture
def fast_engine(dtype):
    return functools.partial(engine, dtype=dtype)


@pytest.fixture
def assert_equal(dtype):
    """The reference kernels agree up to float64's rounding. On the C kernels, every logprob has the same bits."""
    return functools.partial(assert_same, tolerance=1e-9 if dtype == "float64" else 0)


@pytest.fixture(scope="module")
def work(target, dtype):
    prompts = random_prompts(34)
    prompts[8:16] = [prompts[0] + prompts[1] + prompt[:4] for prompt in prompts[8:16]]  # shared prefixes
    prompts += [random_prompts(1, length, length, seed=length)[0] for length in range(LIMIT - 4, LIMIT)]
    plain = engine(target, dtype=dtype, max_model_len=LIMIT, enable_prefix_caching=False)
    for index in (16, 17, 24, 25):  # prompts that hold their likely continuation, for lookup
        echo = plain.generate([[index]], SamplingParams(temperature=0, max_tokens=16, ignore_eos=True))[0].token_ids
        prompts[index] = [index, *echo, index]
    params = [SamplingParams(seed=i, max_tokens=8 + i * 5 % 31, **MIXED[i % 8]) for i in range(len(prompts))]
    return prompts, params, [plain.generate([prompt], each)[0] for prompt, each in zip(prompts, params)]


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [3, 9], ids=["chain", "tree"])
@pytest.mark.parametrize(
    "kind", ["eagle3", "eagle", "medusa", "dspark", "eagle3+lookup", "dflash+lookup", "lookup", "model", "oracle"]
)
def test_same_output_under_pressure(target, trained, work, fast_engine, assert_equal, tmp_path, kind, nodes):
    prompts, params, expected = work
    options = {"lookup": "lookup" in kind}
    if kind == "oracle":
        options["drafter"] = Oracle([prompt + result.token_ids for prompt, result in zip(prompts, expected)])
    elif kind == "model":
        options["draft_model"] = make_target(tmp_path, mixing=0.035)
    elif kind == "dflash+lookup":  # the head is random, so whatever is accepted comes from the n-gram drafts
        options["head"] = make_head("dflash")
    elif kind != "lookup":
        options["head"] = trained(kind.split("+")[0]).head_path
    fast = fast_engine(
        target,
        **options,
        num_speculative_tokens=3,
        tree_nodes=nodes,
        max_model_len=LIMIT,
        kv_cache_tokens=300,
        max_num_batched_tokens=200,
    )
    assert_equal(poison(fast).generate(prompts, params), expected)
    assert fast.stats.preemptions > 0
    assert fast.stats.cached_tokens > 0
    assert fast.stats.accepted_by_position[1] >= 3
    check_ledger(scheduler_of(fast))
    assert fast.load.kv_usage == 0


@pytest.mark.slow
@pytest.mark.parametrize("chunk", range(1, 14))
def test_every_chunk_size(target, trained, work, fast_engine, assert_equal, chunk):
    prompts, params, expected = (items[:3] for items in work)
    assert max(map(len, prompts)) > 14
    options = {"num_speculative_tokens": 3, "tree_nodes": 5, "max_num_batched_tokens": chunk, "lookup": True}
    assert_equal(poison(fast_engine(target, trained().head_path, **options)).generate(prompts, params), expected)


@pytest.mark.slow
def test_auto_gives_the_same_output(target, trained, work, fast_engine, assert_equal, monkeypatch):
    # A tiny target costs no more than its head, so measured costs would rule drafting out.
    monkeypatch.setattr(CostModel, "seconds", lambda _, requests, shape: 1 + 0.01 * requests * shape.nodes)
    prompts, params, expected = work
    fast = poison(fast_engine(target, trained().head_path, lookup=True, max_model_len=LIMIT))
    rounds = record_rounds(fast)
    assert_equal(fast.generate(prompts, params), expected)
    assert_equal([fast.generate([prompt], each)[0] for prompt, each in zip(prompts[:8], params)], expected[:8])
    assert fast.stats.accepted_tokens > 50
    assert len({each.shape for each in rounds}) > 3


def test_the_thread_count_changes_no_bit(target, trained):
    prompts, params = random_prompts(9, 1, 200), SamplingParams(temperature=0.8, seed=0, max_tokens=20, logprobs=20)
    expected = engine(target, dtype="float32").generate(prompts, params)
    fast = engine(target, trained().head_path, dtype="float32", num_speculative_tokens=3, tree_nodes=6)
    assert fast.exact
    with threads(3):
        assert fast.generate(prompts, params) == expected
        assert fast.generate(prompts[:1], params) == expected[:1]


@pytest.mark.slow
def test_a_wide_tree_is_verified_for_a_few_requests_at_a_time(target, work, fast_engine, assert_equal):
    prompts, params, expected = (items[:8] for items in work)
    fast = fast_engine(target, make_head(), num_speculative_tokens=4, tree_nodes=128, max_model_len=LIMIT)
    rounds = record_rounds(fast)
    assert_equal(fast.generate(prompts, params), expected)
    assert max(len(each.roots) for each in rounds) == 3


@pytest.mark.slow
@pytest.mark.parametrize("wrong_at", [0, 1, 2, 3, None])
def test_stops_are_exact(target, wrong_at):
    prompt, plain = [9, 40, 77], engine(target, max_model_len=16)
    ascii_only = {"temperature": 0, "seed": 0, "logprobs": 1, "logit_bias": dict.fromkeys(range(35, 93), 20.0)}
    whole = plain.generate([prompt], SamplingParams(**ascii_only))[0]
    assert (len(whole.token_ids), len(whole.text), whole.finish_reason) == (13, 13, "length")
    stops = [{"stop_token_ids": [token]} for token in whole.token_ids[:9]]
    stops += [{"stop": whole.text[at : at + size]} for at in range(9) for size in (1, 3)]
    grid = [
        SamplingParams(**ascii_only, **stop, max_tokens=limit)
        for stop in [{}, *stops]
        for limit in (1, 2, 3, 4, 5, 6, 9, 99)
    ]
    fast = engine(
        target, drafter=Oracle([prompt + whole.token_ids], wrong_at), num_speculative_tokens=4, max_model_len=16
    )
    results = fast.generate([prompt] * len(grid), grid)
    assert_same(results, plain.generate([prompt] * len(grid), grid))
    assert max(fast.stats.rounds_by_accepted) == (4 if wrong_at is None else wrong_at)
    for params, result in zip(grid, results):  # each result must also follow the stop rules themselves
        tokens, text = whole.token_ids[: params.max_tokens], whole.text[: params.max_tokens]
        if params.stop and params.stop in text:
            at = text.index(params.stop)
            wanted = tokens[: at + len(params.stop)], text[:at], "stop"
        elif params.stop_token_ids and params.stop_token_ids[0] in tokens:
            at = tokens.index(params.stop_token_ids[0])
            wanted = tokens[: at + 1], text[:at], "stop"
        else:
            wanted = tokens, text, "length"
        assert (result.token_ids, result.text, result.finish_reason) == wanted


def test_generation_config_supplies_eos_and_defaults(target, tmp_path):
    greedy = (
        engine(target)
        .generate("abc", SamplingParams(temperature=0, repetition_penalty=1.5, max_tokens=20, ignore_eos=True))[0]
        .token_ids
    )
    configured = make_target(
        tmp_path, generation={"eos_token_id": [262, greedy[6]], "do_sample": False, "repetition_penalty": 1.5}
    )
    oracle = Oracle([[*engine(target).tokenizer.encode("abc"), *greedy]])
    fast = engine(configured, drafter=oracle, num_speculative_tokens=4)
    result = fast.generate("abc", SamplingParams(seed=0))[0]
    assert (result.token_ids, result.finish_reason) == (greedy[: greedy.index(greedy[6]) + 1], "stop")
    assert fast.generate("abc", SamplingParams(seed=0, ignore_eos=True, max_tokens=20))[0].token_ids == greedy


def test_penalties_follow_their_formulas(target):
    prompt, bias = [5, 6, 7, 5], {2: 30.0, 9: 2.0}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": -0.7, "frequency_penalty": 0.3}
    result = engine(target).generate(
        [prompt], SamplingParams(temperature=0, min_tokens=30, logit_bias=bias, **penalties)
    )[0]
    assert (len(result.token_ids), result.token_ids[-1]) == (31, 2)
    logits = (
        AutoModelForCausalLM.from_pretrained(target)(torch.tensor([prompt + result.token_ids])).logits[0, 3:].detach()
    )
    for at, token in enumerate(result.token_ids[:-1]):
        row, counts = logits[at], Counter(result.token_ids[:at])
        row[9] += 2
        for seen in {*prompt, *counts}:
            row[seen] = (
                (row[seen] / 1.2 if row[seen] > 0 else row[seen] * 1.2) - 0.3 * counts[seen] + 0.7 * (seen in counts)
            )
        row[2] = -torch.inf
        assert token == row.argmax()


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [2, 5], ids=["chain", "tree"])
def test_samples_follow_the_exact_distribution(tmp_path, nodes):
    target, draft = (make_target(tmp_path / str(seed), seed=seed, vocab_size=5, num_hidden_layers=1) for seed in (0, 1))
    model, chances, count = AutoModelForCausalLM.from_pretrained(target), {}, 3000
    for sequence in itertools.product(range(5), repeat=3):
        scores = model(torch.tensor([[3, 4, *sequence]])).logits[0, 1:-1].detach() / 3
        scores = TopPLogitsWarper(0.9)(None, TopKLogitsWarper(4)(None, scores))
        chances[sequence] = float(scores.softmax(-1)[range(3), sequence].prod())
    fast = engine(target, draft_model=draft, num_speculative_tokens=2, tree_nodes=nodes, max_num_seqs=256)
    params = SamplingParams(temperature=3, top_k=4, top_p=0.9, max_tokens=3, ignore_eos=True)
    results = fast.generate([[3, 4]] * count, [replace(params, seed=seed) for seed in range(count)])
    seen = Counter(tuple(result.token_ids) for result in results)
    possible = {sequence: chance * count for sequence, chance in chances.items() if chance}
    assert seen.keys() <= possible.keys()
    chi_square = sum((seen[sequence] - wanted) ** 2 / wanted for sequence, wanted in possible.items())
    assert 10 < len(possible) < 65
    assert chi_square < len(possible) + 4 * (2 * len(possible)) ** 0.5
    assert fast.stats.acceptance_by_position[1] > 0.05


@pytest.mark.slow
def test_unseeded_requests_vary(target):
    plain = engine(target)
    assert len({tuple(plain.generate("a", SamplingParams(max_tokens=8))[0].token_ids) for _ in range(20)}) > 15


@pytest.mark.slow
@pytest.mark.parametrize(
    "drafter",
    [
        Constant([7, 7, 7, 7]),
        Constant([-5, 10**9, 263, 0], [9, -3, 2, 99]),
        Constant([torch.nan, torch.inf, 1.5, 3], [torch.nan] * 4),
    ],
    ids=["constant", "out-of-range", "nan"],
)
def test_bad_drafts_change_nothing(target, work, fast_engine, assert_equal, drafter):
    prompts, params, expected = work
    fast = poison(
        fast_engine(target, drafter=drafter, num_speculative_tokens=4, max_model_len=LIMIT, max_num_batched_tokens=40)
    )
    assert_equal(fast.generate(prompts, params), expected)


@pytest.mark.slow
def test_a_head_of_nan_warns_and_changes_nothing(target, work, fast_engine, assert_equal, caplog):
    prompts, params, expected = (items[:8] for items in work)
    head = make_head()
    head.fc.weight.fill_(torch.nan)
    with caplog.at_level(logging.WARNING):
        assert_equal(
            fast_engine(target, head, num_speculative_tokens=3, tree_nodes=6, lookup=True).generate(prompts, params),
            expected,
        )
    assert caplog.text.count("drafter produced NaN") == 1


def test_nan_logits_fail_that_request_alone(target, work, fast_engine, assert_equal, tmp_path):
    prompts, params, expected = (items[:8] for items in work)
    unused = min(set(range(3, 263)).difference(*prompts, *(result.token_ids for result in expected)))
    broken = Path(shutil.copytree(target, tmp_path / "broken"))
    tensors = {name: tensor.clone() for name, tensor in load_file(broken / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][unused] = torch.nan
    save_file(tensors, broken / "model.safetensors")
    fast = fast_engine(broken, drafter=Constant([unused, 9]), num_speculative_tokens=2)  # a rejected draft is NaN too
    *healthy, failed = fast.generate([*prompts, [5, unused, 6]], [*params, SamplingParams()])
    assert_equal(healthy, expected)
    assert (failed.finish_reason, failed.token_ids, fast.stats.failed_requests) == ("error", [], 1)
    assert "NaN" in failed.error


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ([], {}, "empty"),
        ([5] * 256, {}, "context holds 256"),
        ([5] * 30, {"max_tokens": 40}, "pool holds 64"),
        ([5] * 64, {}, "pool holds 64"),
        ([263], {}, "token ids are integers"),
        ([5], {"logit_bias": {-1: 1}}, "logit_bias"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"stop": [""]}, "stop"),
        ("\ud800", {}, "Unicode"),
    ],
)
def test_impossible_requests_are_refused_at_once(target, prompt, settings, cause):
    small = engine(target, kv_cache_tokens=64)
    with pytest.raises(UserError, match=cause):
        small.generate([[5], prompt], SamplingParams(**settings))
    assert not small.busy


@pytest.mark.slow
def test_a_request_can_fill_the_whole_pool(target):
    small = engine(target, make_head(), kv_cache_tokens=64, num_speculative_tokens=5, tree_nodes=31)
    assert [len(r.token_ids) for r in small.generate([[5] * 30] * 2, SamplingParams(ignore_eos=True))] == [34, 34]


def test_streams_interleave_and_abort(target):
    params = SamplingParams(temperature=0, max_tokens=30)
    with engine(target, lookup=True, num_speculative_tokens=3) as fast:
        first, second = fast.stream("abc", params), fast.stream([{"role": "user", "content": "d"}], params)
        head, _ = next(first), next(second)
        whole = fast.generate("abc", params)[0]
        second.close()
        assert head.text + "".join(delta.text for delta in first) == whole.text
        third = fast.stream("e", params)
        next(third)
        third.close()
        assert not fast.busy
        assert fast.load.kv_usage == 0
    with pytest.raises(UserError, match="closed"):
        fast.generate("abc")


def test_acceptance_is_counted_as_defined(target):
    params = SamplingParams(temperature=0, seed=0, max_tokens=10, ignore_eos=True)
    text = [5, *engine(target).generate([[5]], params)[0].token_ids]
    fast = engine(target, drafter=Oracle([text], wrong_at=2), num_speculative_tokens=4)
    assert fast.generate([[5]], params)[0].sources == ["head", "head", "target"] * 3 + ["head"]
    assert fast.stats.mean_acceptance_length == 2.5  # 3 + 3 + 3 + 1 tokens in four rounds
    assert fast.stats.acceptance_by_position == [0.75, 0.75, 0, 0]
    assert (fast.stats.drafts, fast.stats.draft_tokens) == (4, 16)
