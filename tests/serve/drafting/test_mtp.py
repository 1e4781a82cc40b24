"""The MTP layers that models ship with, in the engine and in training, against transformers' own MTP module."""

import functools
import json
import shutil
from dataclasses import replace

import pytest
import torch
from families import make_family
from mtp_models import SETTINGS, change_tensors, make_mtp_model
from rigs import engine, executor_of, preempt_every
from tiny import make_head, random_prompts

from drafthead.base.errors import UserError
from drafthead.heads.formats.checkpoint import assemble, save_head
from drafthead.serve import Engine, SamplingParams
from drafthead.serve.drafting.models.heads import serve_head
from drafthead.serve.drafting.models.on_known_text import KnownTextDrafter
from drafthead.serve.http import cli
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.train.objectives import build_objective
from drafthead.train.objectives import mtp as mtp_objective
from drafthead.train.recipe import TrainRecipe
from drafthead.train.teacher.transformers_model import TeacherModel

TOKENS, ROOTS, DEPTH, TOLERANCE = torch.tensor(random_prompts(1, 16, 16)[0]), (1, 11), 4, 1e-3
QUICK = ("qwen3_5_text", "deepseek_v3", "mimo")


def families(usual):
    return [pytest.param(name, marks=() if name in usual else pytest.mark.extended) for name in SETTINGS]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """Return a function that gives a family's loaded models, and the reference's logits [roots, depth, V]."""

    @functools.cache
    def load(family):
        folder = tmp_path_factory.mktemp(family)
        reference = make_mtp_model(folder, family)
        expected = torch.stack([reference(TOKENS, root, DEPTH) for root in ROOTS])
        return Models(folder, "mtp", None, EngineOptions(device="cpu")), expected

    return load


@torch.no_grad()
def served_logits(models, head, rounded=False):
    served = serve_head(head, models.target, 32, 1, rounded)
    drafter = KnownTextDrafter(served, TOKENS, models.features(TOKENS.tolist(), served.taps), 32)
    return torch.stack([drafter.logits_along(root, TOKENS[root + 1 : root + DEPTH].tolist()) for root in ROOTS])


@pytest.mark.parametrize("family", families([*QUICK, "qwen3_next", "glm4_moe", "mimo_v2_flash"]))
def test_the_engine_and_the_trainer_compute_transformers_logits_at_every_depth(shipped, family, monkeypatch):
    models, expected = shipped(family)
    torch.testing.assert_close(served_logits(models, models.head), expected, atol=TOLERANCE, rtol=0)

    monkeypatch.setattr(mtp_objective, "QUERIES_AT_ONCE", 7)
    teacher = TeacherModel.load(models.source, torch.float32, torch.device("cpu"))
    objective = build_objective(models.head, teacher, TrainRecipe())
    hidden = torch.cat(objective.unroll(TOKENS[None], teacher.features(TOKENS[None], [-1])[0], DEPTH))
    unrolled = objective.draft_logits(hidden[:, [root - 1 for root in ROOTS]].transpose(0, 1), 0)
    torch.testing.assert_close(unrolled, expected, atol=TOLERANCE, rtol=0)


def swapped(first, second):
    return lambda config, tensors: (config, tensors | {first: tensors[second], second: tensors[first]})


FAULTS = {
    "order": lambda config, tensors: (replace(config, hidden_first=not config.hidden_first), tensors),
    "input norms": swapped("enorm.weight", "hnorm.weight"),
    "output norm": swapped("norm.weight", "layer.input_layernorm.weight"),
    "1 + weight": lambda config, tensors: (config, tensors | {"hnorm.weight": tensors["hnorm.weight"] + 1}),
}


@pytest.mark.parametrize("family", QUICK)
def test_a_wrong_norm_or_order_fails_that_comparison(shipped, family, monkeypatch):
    models, expected = shipped(family)

    def errors(head):
        return (served_logits(models, head) - expected).abs().amax((0, 2))

    for name, plant in FAULTS.items():
        assert errors(assemble(*plant(models.head.config, models.head.state_dict()))).min() > 100 * TOLERANCE, name

    # The target's state from before its final norm is wrong too.
    features = Models.features
    monkeypatch.setattr(Models, "features", lambda self, tokens, _: features(self, tokens, [self.target.num_layers]))
    assert errors(models.head).min() > 100 * TOLERANCE


@pytest.mark.parametrize("family", QUICK)
def test_eight_bit_weights_change_the_drafts_little(shipped, family):
    models, expected = shipped(family)
    error = (served_logits(models, models.head, rounded=True) - expected).norm(dim=2) / expected.norm(dim=2)
    assert 0 < error.median() < 0.1


@pytest.mark.parametrize("family", families(["qwen3_5_text", "deepseek_v3"]))
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.extended)])
def test_chains_and_trees_give_the_bits_of_plain_decoding(shipped, family, dtype):
    models = shipped(family)[0]
    if dtype != "float32":
        models = Models(models.source.name, "mtp", None, EngineOptions(device="cpu", dtype=dtype))
    # A high temperature lets the shared noise decide, so that even a random layer's drafts are accepted.
    prompts, params = random_prompts(2, 1, 12), SamplingParams(temperature=20, seed=1, max_tokens=12, logprobs=2)
    start = functools.partial(engine, models, dtype=dtype, max_num_seqs=2)
    expected = start(num_speculative_tokens=0).generate(prompts, params)
    for nodes in (3, 7):
        fast = start(num_speculative_tokens=3, tree_nodes=nodes, max_num_batched_tokens=5)
        preempt_every(fast, 9)
        replies = fast.generate(prompts, params)
        assert fast.exact and fast.stats.accepted_tokens > 4
        assert [(each.token_ids, each.logprobs) for each in replies] == [(e.token_ids, e.logprobs) for e in expected]


@pytest.mark.parametrize("family", families(["deepseek_v3"]))
def test_replayed_rounds_draft_what_the_layer_computes(shipped, family):
    models = shipped(family)[0]
    prompt, params = random_prompts(1, 9, 9), SamplingParams(temperature=4, seed=1, max_tokens=40, ignore_eos=True)
    counts = []
    for eager in (False, True):
        fast = engine(models, dtype="float32", num_speculative_tokens=3, max_num_seqs=1, enforce_eager=eager)
        assert bool(executor_of(fast).graphs) != eager
        fast.generate(prompt, params)
        counts.append(fast.stats.rounds_by_accepted)
    assert counts[0] == counts[1] and max(counts[0]) > 1


def test_a_router_in_float32_leaves_a_16_bit_target_exact(shipped):
    models = Models(shipped("deepseek_v3")[0].source.name, None, None, EngineOptions(device="cpu", dtype="bfloat16"))
    assert models.target and models.exact


def test_the_layer_is_suggested_only_if_nothing_drafts(shipped, target, caplog):
    models = shipped("mimo")[0]
    for others in (models, Models(target, None, None, EngineOptions())):
        others.suggest_mtp_layer("Use it.")
    assert "MTP" not in caplog.text
    Models(models.source.name, None, None, EngineOptions()).suggest_mtp_layer("Use it.")
    assert "better start than a new head. Use it." in caplog.text


def test_a_folder_named_mtp_comes_first_except_with_vllms_method(shipped, tmp_path, monkeypatch):
    model = shipped("mimo")[0].source.name
    monkeypatch.chdir(tmp_path)

    def served(*arguments):
        command = cli.parse_command(arguments)
        return Models(command.target, command.head, None, command.engine).head.config.head_type

    assert served(model, "--speculative-config", '{"method": "mimo_mtp"}') == served("mtp", "--target", model) == "mtp"
    save_head(make_head(), "mtp")
    assert served("mtp", "--target", model) == "eagle3"
    assert served(model, "--speculative-config", '{"method": "mtp"}') == "mtp"


def test_a_target_without_the_layer_is_refused_with_the_reason(shipped, target, tmp_path):
    original = shipped("qwen3_5_text")[0].source.name
    stripped = shutil.copytree(original, tmp_path / "stripped")  # its config still counts one layer
    change_tensors(stripped, lambda tensors: {name: each for name, each in tensors.items() if "mtp" not in name})
    with pytest.raises(UserError, match=r"has no MTP layer: .* lack mtp\.fc\.weight"):
        Engine(stripped, "mtp")
    assert Models(stripped, original, None, EngineOptions()).head.config.head_type == "mtp"  # as the error advises
    with pytest.raises(UserError, match="is a llama model, and has no MTP layer"):
        Engine(target, "mtp")
    with pytest.raises(UserError, match="MTP layer of a qwen3_5_text model, but the target is a llama"):
        Engine(target, original)
    with pytest.raises(UserError, match="name the target with --target"):
        Engine(head="mtp")

    damaged = shutil.copytree(original, tmp_path / "damaged")
    change_tensors(damaged, lambda tensors: {name.replace("mtp.norm", "mtp.x"): x for name, x in tensors.items()})
    with pytest.raises(UserError, match=r"norm\.weight is missing; tensor mtp\.x\.weight is unknown"):
        Engine(damaged, "mtp")


def test_gemmas_assistant_is_refused_in_every_role(tmp_path):
    gemma, assistant = make_family(tmp_path / "gemma", "gemma4_text"), tmp_path / "assistant"
    assistant.mkdir()
    (assistant / "config.json").write_text(json.dumps({"model_type": "gemma4_assistant", "backbone_hidden_size": 40}))
    for roles in ({"head": assistant}, {"draft_model": assistant}, {"head": "mtp"}):
        with pytest.raises(UserError, match=r"assistant.*does not support yet"):
            Engine(gemma, **roles)
    with pytest.raises(UserError, match="is a Gemma 4 assistant"):
        cli.parse_command([gemma, "--spec-model", str(assistant)])
