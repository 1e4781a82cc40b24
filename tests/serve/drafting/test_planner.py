"""The planner joins n-gram drafts to a head's tree, and chooses the shape that gives the most tokens per second."""

import itertools
import random
import statistics
from unittest import mock

import numpy as np
import pytest
from rigs import assert_same, engine, force_shapes, poison
from tiny import make_head, random_prompts

from drafthead.serve import SamplingParams
from drafthead.serve.drafting.costs import CostModel
from drafthead.serve.drafting.lookup.chains import DraftArrays
from drafthead.serve.drafting.lookup.drafter import LookupDrafter
from drafthead.serve.drafting.lookup.hit_rates import HitRates
from drafthead.serve.drafting.lookup.ngram_drafts import Lookup
from drafthead.serve.drafting.planner import DraftPlanner
from drafthead.serve.drafting.policy import Outcome, Policy, shapes_allowed
from drafthead.serve.options import EngineOptions
from drafthead.serve.shape import PLAIN, Shape


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 1, 2])
def test_an_ngram_draft_continues_below_the_heads_last_step(target, steps):
    """The head is random, so whatever is accepted comes from the n-gram draft, which is scripted to be right."""
    prompts, params = random_prompts(3, 5, 9), SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=1)
    expected = engine(target, num_speculative_tokens=0).generate(prompts, params)
    texts = [prompt + result.token_ids + [0] * 8 for prompt, result in zip(prompts, expected)]

    def scripted_drafts(lookup, open_texts, depth):
        ahead = [
            text[len(own.tokens) :] for own in open_texts for text in texts if text[: len(own.tokens)] == own.tokens
        ]
        drafts = DraftArrays(np.array([tokens[:5] for tokens in ahead]), np.full((len(ahead), 5), 0.8, np.float32))
        return mock.Mock(grades=[4] * len(ahead), arrays=lambda _: drafts, review=lambda samples: [5] * len(samples))

    fast = poison(engine(target, make_head(), lookup=True))
    force_shapes(fast, [Shape(5, 7 if steps else 5, 5 - steps)])
    with mock.patch.object(Lookup, "draft", scripted_drafts):
        assert_same(fast.generate(prompts, params), expected)
    assert fast.stats.mean_acceptance_length == 6


def test_a_round_shows_what_smaller_shapes_would_have_accepted():
    outcome = Outcome([1, 3, 4, 6], ngram_hits=2)
    shapes = [Shape(5, 5, 5), Shape(1, 1, 1), Shape(5, 5, 4), Shape(5, 5, 2), Shape(5, 3, 2), Shape(5, 7, 1)]
    assert [outcome.accepted_by(shape) for shape in shapes] == [2, 1, 2, 3, 2, 4]


def test_a_neighbour_does_not_change_acceptance(target, trained, monkeypatch):
    """Hit rates are frozen here, because lookup would otherwise learn from the neighbour."""
    monkeypatch.setattr(HitRates, "record", lambda *_: None)
    monkeypatch.setattr(HitRates, "record_one", lambda *_: None)
    params = SamplingParams(temperature=0, max_tokens=30)
    fast = engine(target, trained().head_path, num_speculative_tokens=3, tree_nodes=6, lookup=True, shared_lookup=False)
    alone = fast.generate(["abc"], params)[0]
    assert {"head", "target"} <= set(alone.sources)
    assert fast.generate(["abc", [9] * 250], params)[0].sources == alone.sources


def true_cost(requests, shape):
    return 1 + 0.05 * shape.steps + 0.025 * (shape.drafts + 1) * requests


def measured(shapes, drafting=0.05):
    return CostModel.measure(true_cost, lambda _, shape: drafting * shape.steps, shapes)


def simulate(policy, rounds, requests, acceptance, rng):
    """Return the speed-up over plain decoding, when each round's measured time is off by up to 10%."""
    tokens = elapsed = 0
    for _ in range(rounds):
        shape = policy.choose([0] * requests, requests)
        cost = true_cost(requests, shape) / true_cost(requests, PLAIN)
        paths = [
            tuple(itertools.takewhile(lambda _: rng.random() < acceptance, range(1, shape.depth + 1)))
            for _ in range(requests)
        ]
        policy.record(shape, [0] * requests, [Outcome(path, 0) for path in paths])
        policy.costs.record(requests, shape, cost * rng.uniform(0.9, 1.1))
        tokens, elapsed = tokens + 1 + sum(map(len, paths)) / requests, elapsed + cost
    return tokens / elapsed


def auto_policy(**costs):
    (shapes,) = shapes_allowed("auto", "auto", 16, branches=True, lookup=False)
    return Policy(shapes, measured(shapes, **costs))


def test_one_early_miss_does_not_end_drafting():
    shapes, depths = [PLAIN, Shape(1, 1)], []
    policy = Policy(shapes, measured(shapes, drafting=0.25))
    for _ in range(8):
        shape = policy.choose([0], 1)
        policy.record(shape, [0], [Outcome((1,) if shape.depth and any(depths) else (), 0)])
        depths.append(shape.depth)
    assert depths[-3:] == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("requests", [1, 8, 32])
def test_auto_backs_off_and_recovers(requests):
    policy, rng = auto_policy(), random.Random(0)
    fixed = [mock.Mock(choose=lambda *_, shape=shape: shape) for shape in policy.shapes]
    best = max(simulate(each, 500, requests, 0.9, rng) for each in fixed)
    assert simulate(policy, 500, requests, 0.0, rng) > 0.97
    simulate(policy, 400, requests, 0.9, rng)
    assert simulate(policy, 500, requests, 0.9, rng) > 0.9 * best
    simulate(policy, 500, requests, 0.0, rng)
    assert simulate(policy, 500, requests, 0.0, rng) > 0.97


@pytest.mark.parametrize("lookup", [False, True])
def test_a_shallow_head_still_reaches_wide_trees(lookup):
    families = shapes_allowed("auto", "auto", 1, branches=True, lookup=lookup)
    assert all(len(set(shapes)) == len(shapes) for shapes in families)
    policy = Policy(families[0], measured(families[0]))
    for node in itertools.islice(itertools.cycle(range(1, 12)), 600):  # the right token is among the first 11
        shape = policy.choose([0], 1)
        policy.record(shape, [0], [Outcome((node,) if node <= shape.drafts else (), 0)])
    assert statistics.mode(policy.choose([0], 1).drafts for _ in range(20)) == 11


@pytest.mark.parametrize("lookup", [False, True])
@pytest.mark.parametrize("nodes", ["auto", 20])
def test_auto_drafts_a_block_heads_whole_block_if_it_pays(lookup, nodes):
    for shapes in shapes_allowed("auto", nodes, 15, branches=True, lookup=lookup, drafts_block=True):
        assert all(shape.steps <= shape.depth <= shape.drafts for shape in shapes)
        policy = Policy(shapes, CostModel.measure(lambda rows, _: 1 + 0.002 * rows, lambda *_: 0.2, shapes))
        for _ in range(300):
            shape = policy.choose([0], 1)
            policy.record(shape, [0], [Outcome(tuple(range(1, shape.steps + 1)), 0)])
        assert policy.best.steps == 15


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_every_shape_of_a_long_block_gives_the_plain_reply(target, kind):
    prompts, params = random_prompts(2, 5, 9), SamplingParams(seed=0, max_tokens=24, ignore_eos=True, logprobs=1)
    fast = poison(engine(target, head := make_head(kind, block_size=16), dtype="float32", lookup=True))
    assert max(shape.steps for shape in fast.shapes) == head.config.max_depth >= 15
    force_shapes(fast)
    assert fast.generate(prompts, params) == engine(target, dtype="float32").generate(prompts, params)


def test_a_new_batch_size_costs_nothing_to_learn():
    policy, rng = auto_policy(), random.Random(0)
    assert statistics.harmonic_mean(simulate(policy, 8, requests, 0.4, rng) for requests in range(64, 30, -1)) > 0.98


@pytest.mark.parametrize(("requests", "rounds_with_lookup"), [(1, 48), (4, 12), (16, 3), (64, 3)])
def test_a_batch_for_which_drafts_do_not_pay_seldom_looks_up_ngrams(requests, rounds_with_lookup):
    planner = DraftPlanner(LookupDrafter(), EngineOptions())
    planner.measure_costs(lambda rows, _: float(rows), lambda *_: 0.0)  # a draft costs as much as a token
    texts = [mock.Mock(tokens=[1, 2, 3], partition=b"", computed=2, observed=2) for _ in range(requests)]
    for text in texts:
        planner.add(text, None)
    plans = [planner.plan(texts, requests) for _ in range(48)]
    assert sum(plan.shape == PLAIN for plan in plans) >= 46
    assert sum(bool(plan.chains) for plan in plans) == rounds_with_lookup


@pytest.mark.parametrize(("row_cost", "depth"), [(1.0, 0), (0.0, 11)])
def test_ngram_drafts_are_built_only_as_deep_as_the_round_can_use(row_cost, depth):
    """A round without drafts still looks one token ahead, in order to learn when drafts start to pay."""
    planner = DraftPlanner(LookupDrafter(), EngineOptions())
    planner.measure_costs(lambda rows, _: 1 + row_cost * (rows - 1), lambda *_: 0.0)
    hit_rates = planner._lookup.hit_rates.rates
    hit_rates[hit_rates > 0] = 0.99
    text = mock.Mock(tokens=[1, 2, 3] * 9, partition=b"", computed=2, observed=2)
    planner.add(text, None)
    plan = planner.plan([text], 1)
    assert (plan.shape.depth, plan.chains.depth) == (depth, max(depth, 1))
    assert not depth or plan.ngram_drafts.tokens.tolist() == [([1, 2, 3] * 4)[:depth]]


def test_a_wrong_measurement_is_corrected():
    """Drafting was measured at twelve times its cost, so at first it does not seem to pay."""
    policy, rng = auto_policy(drafting=0.6), random.Random(0)
    assert policy.choose([0], 1) == PLAIN
    simulate(policy, 1500, 1, 0.4, rng)
    assert simulate(policy, 1000, 1, 0.4, rng) > 1.25
