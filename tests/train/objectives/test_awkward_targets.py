"""Every kind of head trains and serves on targets whose ends or layers differ from Llama's.

Three targets cover the traits between them, and all pad their vocabulary. ALL_FAMILIES=1 adds every other test family.
"""

import os

import pytest
import torch
from families import FAMILIES, make_family
from rigs import engine, target_of
from tiny import NEW_KINDS, make_head, quick_recipe, random_prompts

from drafthead.base.models.source import ModelSource
from drafthead.heads import load_head
from drafthead.serve import SamplingParams
from drafthead.serve.drafting.models.self_check import replay_probe
from drafthead.train import train
from drafthead.train.objectives import build_objective
from drafthead.train.recipe import HeadRecipe, TrainRecipe
from drafthead.train.teacher.transformers_model import TeacherModel

AWKWARD = {
    "gemma2": {"tie_word_embeddings": True},  # It also caps its logits, scales its embedding and has sliding windows.
    "granitemoe": {"logits_scaling": 6.0},  # It also has a mixture of experts.
    "phi": {"partial_rotary_factor": 0.4},  # Its output layer has a bias.
}
OTHERS = {family: {} for family in (*FAMILIES, "cohere")} if os.environ.get("ALL_FAMILIES") else {}
TARGETS = OTHERS | AWKWARD
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module", params=TARGETS)
def awkward_target(request, tmp_path_factory):
    return make_family(tmp_path_factory.mktemp(request.param), request.param, **TARGETS[request.param])


@pytest.fixture(scope="module")
def plain_replies(awkward_target):
    return engine(awkward_target).generate(random_prompts(2, 8, 12), GREEDY)


@pytest.mark.slow
@pytest.mark.parametrize("kind", NEW_KINDS)
def test_every_kind_trains_and_serves(awkward_target, plain_replies, tmp_path, kind):
    settings = {"head_type": kind, "num_samples": 8, "max_steps": 2, "data.max_new_tokens": 8, "eval.max_tokens": 2}
    run = train(**quick_recipe(awkward_target, tmp_path, **settings))
    head = load_head(run.head_path)
    fast = engine(awkward_target, head, num_speculative_tokens=2)
    replies = fast.generate(random_prompts(2, 8, 12), GREEDY)
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in plain_replies]
    with torch.no_grad():
        assert max(replay_probe(head, head.probe, target_of(fast))) < 1e-3


@torch.no_grad()
def test_a_head_that_predicts_the_final_state_exactly_has_the_targets_logits(awkward_target):
    teacher = TeacherModel.load(ModelSource(awkward_target), torch.float32, torch.device("cpu"))
    tokens = torch.arange(3, 12)[None]
    _, final = teacher.features(tokens, [0])
    objective = build_objective(make_head("eagle"), teacher, TrainRecipe())
    torch.testing.assert_close(objective.draft_logits(final, 0), teacher.model(tokens).logits, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_heads_own_output_layer_starts_at_the_targets_scale(tmp_path):
    target = make_family(tmp_path, "granite", logits_scaling=6.0)
    teacher = TeacherModel.load(ModelSource(target), torch.float32, torch.device("cpu"))
    objective = build_objective(make_head("medusa"), teacher, TrainRecipe())
    objective.initialise(objective.head, HeadRecipe(type="medusa"), teacher, None)
    final = torch.randn(5, 40)
    torch.testing.assert_close(objective.draft_logits(final, 0), teacher.logits(final)[:, objective.token_ids])
