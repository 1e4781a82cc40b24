"""Equal output says nothing about a drafter, so its logits are checked against a cache-free recomputation."""

import itertools
import random
import statistics
from dataclasses import replace
from unittest import mock

import pytest
import torch
from rigs import assert_same, engine, poison
from tiny import BLOCK_HEADS, make_head, make_target, random_prompts

from drafthead.base.models.source import ModelSource
from drafthead.heads.formats.checkpoint import load_head, save_head
from drafthead.serve import SamplingParams
from drafthead.serve.drafting.costs import CostModel
from drafthead.serve.drafting.lookup.drafter import HintBuffer, LookupDrafter
from drafthead.serve.drafting.lookup.hit_rates import Trust
from drafthead.serve.drafting.lookup.ngram_drafts import Hint, Hinter
from drafthead.serve.drafting.planner import DraftPlanner
from drafthead.serve.drafting.policy import Outcome, Policy, shapes_allowed
from drafthead.serve.options import EngineOptions
from drafthead.serve.shape import PLAIN, Shape
from drafthead.train.objectives import build_objective
from drafthead.train.recipe import TrainRecipe
from drafthead.train.teacher.transformers_model import Teacher

YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 4}
HEADS = {
    "eagle3": {},
    "eagle3-fc_norm-norm_output": {"fc_norm": True, "norm_output": True},
    "eagle3-norm_before_fc-norm_before_residual": {"norm_before_fc": True, "norm_before_residual": True},
    "eagle3-own-embedding-yarn": {"own_embedding": True, "taps": [2, 1], "rope_parameters": YARN},
    "eagle": {},
    "eagle-biases": {"fc_bias": True, "qkv_bias": True},
    "medusa": {},
    "medusa-deep-unshared": {"medusa_layers": 2, "shared_lm_head": False},
    **BLOCK_HEADS,
}


def record_drafts(fast):
    """Collects, for every node that the drafter expands: the request's tokens, the path to the node, and its logits."""
    loop, records, paths = fast._loop, [], {}
    model = loop.executor.runner.drafter.model
    step = model.step

    def recording(batch, frontier, kv):
        logits, states = step(batch, frontier, kv)
        requests = {request.request_index: request for request in loop.scheduler.running}
        for row, index in enumerate(batch.request_indices.tolist()):
            for lane, token in enumerate(frontier.tokens[row].tolist()):
                node = frontier.first + lane
                paths[index, node] = [*paths[index, int(frontier.parents[row, node])], token] if frontier.depth else []
                records.append((list(requests[index].tokens), paths[index, node], logits[row, lane].clone()))
        return logits, states

    model.step = recording
    return records


def pin(fast, shapes):
    fast._loop.planner.policies = [mock.Mock(choose=lambda *_: next(shapes))]


def run_under_pressure(target, **drafter):
    """Chunks, a prefix that differs just past a page's end, preemption, and rounds without drafts."""
    shape = Shape(4, 7)
    fast = poison(
        engine(
            target,
            **drafter,
            num_speculative_tokens=4,
            tree_nodes=7,
            kv_cache_tokens=56,
            max_num_batched_tokens=5,
            lookup=True,
        )
    )
    shapes = itertools.cycle([shape, PLAIN, PLAIN, Shape(3, 3, 3), Shape(4, 4), Shape(4, 5, 2)])
    pin(fast, shapes)
    records, base = record_drafts(fast), random_prompts(1, 14, 14)[0]
    params = SamplingParams(temperature=0, max_tokens=14, ignore_eos=True)
    fast.generate([base, [7, 8, 9], [*base[:12], 5, 6, 7]], params)
    fast.generate([base], params)
    assert fast.stats.preemptions > 0
    assert fast.stats.cached_tokens >= 8
    assert {len(path) for _, path, _ in records} == {0, 1, 2, 3}
    return records


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_draft_logits_equal_the_trainers(target, tmp_path, name):
    head = make_head(name.split("-")[0], **HEADS[name])
    save_head(head, tmp_path / "head")
    records = run_under_pressure(target, head=load_head(tmp_path / "head"))
    teacher = Teacher.load(ModelSource(target), torch.float64, torch.device("cpu"))
    objective = build_objective(head.double(), teacher, TrainRecipe())
    for tokens, path, logits in records:
        text = torch.tensor([tokens + path])
        readouts = objective.unroll(text, teacher.features(text, head.config.taps_for(3))[0], len(path) + 1)
        expected = objective.draft_logits(readouts[-1][0, len(tokens) - 2], len(path))
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)  # transformers' norms are float32


@torch.no_grad()
def test_a_draft_models_logits_equal_transformers(target, tmp_path):
    draft = make_target(tmp_path, seed=1, num_hidden_layers=2, mixing=0.2)
    model = ModelSource(draft).load_transformers(torch.float64)
    for tokens, path, logits in run_under_pressure(target, draft_model=draft):
        torch.testing.assert_close(logits, model(torch.tensor([tokens + path])).logits[0, -1], atol=1e-4, rtol=1e-4)


def test_a_tree_holds_the_likeliest_nodes(target):
    fast = engine(target, make_head(), num_speculative_tokens=3, tree_nodes=9)
    records, drafter, proposed = record_drafts(fast), fast._loop.executor.runner.drafter, []
    propose = drafter.propose
    drafter.propose = lambda *args: proposed.append(propose(*args)) or proposed[-1]
    fast.generate([[5, 6, 7]], SamplingParams(temperature=0, max_tokens=1))
    chances = {(): 1.0}
    for _, path, logits in records:
        chances |= {
            (*path, token): chances[tuple(path)] * p
            for token, p in zip(drafter.model.token_ids.tolist(), logits.softmax(-1).tolist())
        }
    paths = [()]
    for token, parent in zip(proposed[0].tokens[0].tolist(), proposed[0].parents[0].tolist()):
        paths.append((*paths[parent], token))
    assert paths == sorted(chances, key=chances.get, reverse=True)[:10]


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_hint_goes_on_below_the_heads_last_step(target, steps):
    """The head is random, so what is accepted is the hint, which is made to be right."""
    prompts, params = random_prompts(3, 5, 9), SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=1)
    expected = engine(target, num_speculative_tokens=0).generate(prompts, params)
    texts = [prompt + result.token_ids + [0] * 8 for prompt, result in zip(prompts, expected)]

    def hint(hinter, depth):
        tokens = hinter._tokens
        text = next(text for text in texts if text[: len(tokens)] == tokens)
        return Hint(text[len(tokens) :][:depth], [0.8] * depth)

    fast = poison(engine(target, make_head(), lookup=True))
    pin(fast, itertools.repeat(Shape(5, 7 if steps else 5, 5 - steps)))
    with mock.patch.object(Hinter, "hint", hint):
        assert_same(fast.generate(prompts, params), expected)
    assert fast.stats.mean_acceptance_length == 6


def test_a_round_shows_what_smaller_shapes_would_have_accepted():
    outcome = Outcome([1, 3, 4, 6], hinted=2)
    shapes = [Shape(5, 5, 5), Shape(1, 1, 1), Shape(5, 5, 4), Shape(5, 5, 2), Shape(5, 3, 2), Shape(5, 7, 1)]
    assert [outcome.accepted_by(shape) for shape in shapes] == [2, 1, 2, 3, 2, 4]


def test_a_head_stored_with_narrow_integers_drafts_the_same(target, trained):
    narrow, params = load_head(trained().head_path), SamplingParams(temperature=0, max_tokens=30)
    narrow.token_ids, narrow.probe = narrow.token_ids.int(), replace(narrow.probe, tokens=narrow.probe.tokens.int())
    found, expected = (
        engine(target, head, dtype="float32", num_speculative_tokens=3).generate("abc", params)[0].sources
        for head in (narrow, trained().head_path)
    )
    assert "head" in expected
    assert found == expected


def test_8_bit_weights_and_replay_cost_little_acceptance(target, trained):
    """The C kernels' drafts are checked against the twins', which are checked against the trainer's."""
    accepted = []
    for dtype in ("float32", "float64"):
        fast = engine(target, trained().head_path, dtype=dtype, num_speculative_tokens=3, tree_nodes=7, max_num_seqs=4)
        fast.generate(random_prompts(16), SamplingParams(temperature=0, max_tokens=30))
        accepted.append(fast.stats.accepted_tokens)
    assert accepted[1] > 50
    assert accepted[0] == pytest.approx(accepted[1], rel=0.05)


def test_a_neighbour_does_not_change_acceptance(target, trained, monkeypatch):
    """Apart from what lookup learns from it."""
    monkeypatch.setattr(Trust, "record", lambda *_: None)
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
    """Tokens a second over plain decoding's, where every round's time is off by up to 10%."""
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


def test_a_new_batch_size_costs_nothing_to_learn():
    policy, rng = auto_policy(), random.Random(0)
    assert statistics.harmonic_mean(simulate(policy, 8, requests, 0.4, rng) for requests in range(64, 30, -1)) > 0.98


@pytest.mark.parametrize(("requests", "rounds_with_hints"), [(1, 48), (4, 12), (16, 3), (64, 3)])
def test_a_batch_for_which_drafts_do_not_pay_builds_few_hints(requests, rounds_with_hints):
    buffer = HintBuffer(requests, torch.device("cpu"))
    planner = DraftPlanner(LookupDrafter(buffer), buffer, EngineOptions())
    planner.measure_costs(lambda rows, _: float(rows), lambda *_: 0.0)  # a draft costs as much as a token
    texts = [mock.Mock(tokens=[1, 2, 3], partition=b"", computed=2, observed=2) for _ in range(requests)]
    for text in texts:
        planner.add(text, None)
    plans = [planner.plan(texts, requests) for _ in range(48)]
    assert sum(plan.shape == PLAIN for plan in plans) >= 46
    assert sum(bool(plan.hints) for plan in plans) == rounds_with_hints


def test_a_wrong_measurement_is_corrected():
    """Drafting was measured at twelve times its cost, so at first it does not seem to pay."""
    policy, rng = auto_policy(drafting=0.6), random.Random(0)
    assert policy.choose([0], 1) == PLAIN
    simulate(policy, 1500, 1, 0.4, rng)
    assert simulate(policy, 1000, 1, 0.4, rng) > 1.25
