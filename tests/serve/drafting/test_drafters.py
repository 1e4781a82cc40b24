"""A wrong drafter does not change the output, so these tests recompute its logits without any cache."""

from dataclasses import replace

import pytest
import torch
from rigs import drafter_of, engine, force_shapes, poison, scheduler_of
from tiny import BLOCK_HEADS, make_head, make_target, random_prompts

from drafthead.base.models.source import ModelSource
from drafthead.heads.formats.checkpoint import load_head, save_head
from drafthead.serve import SamplingParams
from drafthead.serve.shape import PLAIN, Shape
from drafthead.train.objectives import build_objective
from drafthead.train.recipe import TrainRecipe
from drafthead.train.teacher.transformers_model import TeacherModel

YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 4}
HEADS = {
    "eagle3": {},
    "eagle3-fc_norm-norm_output": {"fc_norm": True, "norm_output": True},
    "eagle3-norm_before_fc-norm_before_residual": {"norm_before_fc": True, "norm_before_residual": True},
    "eagle3-own-embedding-yarn": {"own_embedding": True, "taps": [2, 1], "rope_parameters": YARN},
    "eagle3-qk_norm": {"qk_norm": True},
    "eagle3-window": {"sliding_window": 5},
    "eagle3-two-layers-window": {"num_layers": 2, "sliding_window": 3, "qk_norm": True},
    "eagle": {},
    "eagle-biases": {"fc_bias": True, "qkv_bias": True, "sliding_window": 7},
    "medusa": {},
    "medusa-deep-unshared": {"medusa_layers": 2, "shared_lm_head": False},
    "dflash-window": {"layer_types": ["sliding_attention"] * 2, "sliding_window": 6, "causal": False},
    **BLOCK_HEADS,
}


def record_drafts(fast):
    """Record the request's tokens, the path and the logits of every node that the drafter expands."""
    model, records, paths = drafter_of(fast).model, [], {}
    step = model.step

    def recording(batch, frontier, kv):
        logits, states = step(batch, frontier, kv)
        by_node = logits.expand(*frontier.tokens.shape, -1)  # a head may give one row for all nodes
        requests = {request.request_index: request for request in scheduler_of(fast).running}
        for row, index in enumerate(batch.request_indices.tolist()):
            for lane, token in enumerate(frontier.tokens[row].tolist()):
                node = frontier.first + lane
                paths[index, node] = [*paths[index, int(frontier.parents[row, node])], token] if frontier.depth else []
                records.append((list(requests[index].tokens), paths[index, node], by_node[row, lane].clone()))
        return logits, states

    model.step = recording
    return records


def run_under_pressure(target, **drafter):
    """Run with chunked prefill, a prefix that differs just past a page's end, preemption and undrafted rounds."""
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
    force_shapes(fast, [Shape(4, 7), PLAIN, PLAIN, Shape(3, 3, 3), Shape(4, 4), Shape(4, 5, 2)])
    records, base = record_drafts(fast), random_prompts(1, 14, 14)[0]
    params = SamplingParams(temperature=0, max_tokens=14, ignore_eos=True)
    fast.generate([base, [7, 8, 9], [*base[:12], 5, 6, 7]], params)
    fast.generate([base], params)
    assert fast.stats.preemptions > 0
    assert fast.stats.cached_tokens >= 8
    assert {len(path) for _, path, _ in records} == {0, 1, 2, 3}
    return records


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_draft_logits_equal_the_trainers(target, tmp_path, name):
    head = make_head(name.split("-")[0], **HEADS[name])
    save_head(head, tmp_path / "head")
    records = run_under_pressure(target, head=load_head(tmp_path / "head"))
    teacher = TeacherModel.load(ModelSource(target), torch.float64, torch.device("cpu"))
    objective = build_objective(head.double(), teacher, TrainRecipe())
    for tokens, path, logits in records:
        text = torch.tensor([tokens + path])
        hidden = objective.unroll(text, teacher.features(text, head.config.taps_for(3))[0], len(path) + 1)
        expected = objective.draft_logits(hidden[-1][0, len(tokens) - 2], len(path)).double()
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)  # transformers' norms are float32


@pytest.mark.slow
@torch.no_grad()
def test_a_draft_models_logits_equal_transformers(target, tmp_path):
    draft = make_target(tmp_path, seed=1, num_hidden_layers=2, mixing=0.2)
    model = ModelSource(draft).load_transformers(torch.float64)
    for tokens, path, logits in run_under_pressure(target, draft_model=draft):
        torch.testing.assert_close(logits, model(torch.tensor([tokens + path])).logits[0, -1], atol=1e-4, rtol=1e-4)


def test_a_tree_holds_the_likeliest_nodes(target):
    fast = engine(target, make_head(), num_speculative_tokens=3, tree_nodes=9)
    records, drafter, proposed = record_drafts(fast), drafter_of(fast), []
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


def test_a_head_stored_with_32_bit_integers_drafts_the_same(target, trained):
    stored, params = load_head(trained().head_path), SamplingParams(temperature=0, max_tokens=30)
    stored.token_ids, stored.probe = stored.token_ids.int(), replace(stored.probe, tokens=stored.probe.tokens.int())
    found, expected = (
        engine(target, head, dtype="float32", num_speculative_tokens=3).generate("abc", params)[0].sources
        for head in (stored, trained().head_path)
    )
    assert "head" in expected
    assert found == expected


@pytest.mark.slow
def test_8_bit_weights_and_replay_cost_little_acceptance(target, trained):
    """This compares the C kernels with the reference kernels, which other tests compare with the trainer."""
    accepted = []
    for dtype in ("float32", "float64"):
        fast = engine(target, trained().head_path, dtype=dtype, num_speculative_tokens=3, tree_nodes=7, max_num_seqs=4)
        fast.generate(random_prompts(16), SamplingParams(temperature=0, max_tokens=30))
        accepted.append(fast.stats.accepted_tokens)
    assert accepted[1] > 50
    assert accepted[0] == pytest.approx(accepted[1], rel=0.05)
