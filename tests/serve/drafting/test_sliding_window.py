"""Counts what a head with a sliding window costs. test_drafters.py compares its logits with the trainer's."""

import pytest
import torch
from rigs import assert_same, drafter_of, engine, executor_of, poison, preempt_every, scheduler_of
from tiny import make_head, make_target, random_prompts

from drafthead.kernels.backends import activated
from drafthead.kernels.reference import attention
from drafthead.serve import SamplingParams
from drafthead.serve.execution.warm_up import capture_prefills

WINDOW, PAGE = 16, 4
PARAMS = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def long_target(tmp_path_factory):
    return make_target(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)


def start(target, num_layers=1, **options):
    head = make_head(sliding_window=WINDOW, num_layers=num_layers)
    return engine(target, head, **{"dtype": "float32", "num_speculative_tokens": 3, "max_num_seqs": 2} | options)


def record_prefills(fast):
    """Return a list that receives the number of rows in each of the head's prefills."""
    drafter, rows = drafter_of(fast), []
    prefill = drafter.prefill
    drafter.prefill = lambda final, kv: rows.append(len(final.tokens)) or prefill(final, kv)
    return rows


def record_trees(fast):
    """Return a list that receives the trees of each round. Rounds are no longer replayed."""
    executor, trees = executor_of(fast), []
    executor.capture, score = None, executor.runner.score
    executor.graphs.clear()
    executor.runner.score = lambda batch, tree, cache: trees.append(tree.tokens.tolist()) or score(batch, tree, cache)
    return trees


def test_the_heads_memory_and_prefill_do_not_grow_with_the_context(long_target):
    costs = []
    for length in (2 * WINDOW, 1600):
        fast = start(long_target, kv_cache_tokens=8 * length, max_num_batched_tokens=100)
        prefills, pool, held = record_prefills(fast), scheduler_of(fast).window.pool, []
        for _ in fast.stream(random_prompts(1, length, length)[0], PARAMS):
            held.append(len(pool.holders))
        costs.append((executor_of(fast).cache.drafter.nbytes, sum(prefills)))
        assert 0 < max(held) * PAGE <= WINDOW + 4 * PAGE
    assert costs[0] == costs[1]
    assert WINDOW <= costs[1][1] < WINDOW + PAGE


def test_the_heads_attention_reads_only_its_window(long_target, monkeypatch):
    keys_read, attend = [], attention._attend_fused

    def counting(queries, keys, *rest):
        if keys.shape[1] == 3:  # the target has 2 KV heads
            keys_read.append(keys.shape[2])
        return attend(queries, keys, *rest)

    monkeypatch.setattr(attention, "_attend_fused", counting)
    start(long_target, dtype="float64").generate(random_prompts(1, 300, 300), SamplingParams(max_tokens=3))
    assert WINDOW <= max(keys_read) <= WINDOW + 3


@pytest.mark.parametrize("num_layers", [1, 2])
def test_the_prefix_cache_changes_no_draft(long_target, num_layers):
    """The second prompt's window starts in pages that the head skipped for the first, so the target runs them again."""
    shared, context = random_prompts(1, 200, 200)[0], num_layers * WINDOW
    prompts = [shared + [7] * 60, [*shared, 8, 8], [*shared, 9, 9], shared + [7] * 60]
    cold, warm = (poison(start(long_target, num_layers, enable_prefix_caching=on)) for on in (False, True))
    trees, cached = [record_trees(each) for each in (cold, warm)], []
    for prompt in prompts:
        before = warm.stats.cached_tokens
        assert_same(*(each.generate([prompt], SamplingParams(temperature=0, max_tokens=4)) for each in (warm, cold)))
        cached.append(warm.stats.cached_tokens - before)
    assert trees[0] == trees[1]
    assert cached == [0, 200 - context, 196, 256]


def test_replies_are_unchanged_by_trees_and_preemption(long_target):
    prompts, fast = random_prompts(4, 5, 90), poison(start(long_target, tree_nodes=7, kv_cache_tokens=140))
    preempt_every(fast, 9)
    plain = engine(long_target, dtype="float32", num_speculative_tokens=0)
    assert_same(fast.generate(prompts, PARAMS), plain.generate(prompts, PARAMS))
    assert fast.stats.preemptions and not scheduler_of(fast).window.pool.holders


def test_prefill_graphs_leave_the_head_out_behind_its_window(long_target):
    fast = start(long_target, max_num_batched_tokens=32)
    with torch.no_grad(), activated(torch.device("cpu")):
        capture_prefills(executor_of(fast), 32, exact=True)
    graphs, replayed = executor_of(fast).prefiller.graphs, []
    for layout, graph in graphs.items():
        graphs[layout] = lambda layout=layout, graph=graph: replayed.append(layout.target_only) or graph()
    fast.generate(random_prompts(1, 321, 321), SamplingParams(max_tokens=1))
    assert replayed == [True] * 9 + [False]
