"""Fine-tuning a target's own MTP layer, from the plan to the served head."""

import shutil

import pytest
import torch
from mtp_models import SETTINGS, change_tensors, make_mtp_model
from tiny import quick_recipe
from training_runs import train_until, weights

from drafthead.base.errors import UserError
from drafthead.heads import load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.serve.evaluation import evaluate
from drafthead.train import train
from drafthead.train.objectives import mtp as mtp_objective
from drafthead.train.planning.dry_run import describe
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_mtp_model(folder := tmp_path_factory.mktemp("model"), "deepseek_v3", mixing=0.02)
    return str(folder)


def plan_of(target, name=None, **settings):
    return make_plan(load_recipe(name, {"target": str(target), **settings}))


def test_the_rates_suit_a_trained_layer_unless_the_user_sets_them(model, tmp_path):
    save_head(load_head(model), tmp_path / "head")
    ways = [{"head_type": "mtp"}, {"head_type": "mtp", "time": "5m"}, {"head_type": "mtp", "name": "demo"}]
    for settings in [*ways, {"head.init_from": "mtp"}, {"head.init_from": str(tmp_path / "head"), "time": "5m"}]:
        plan = plan_of(model, **settings)
        assert (plan.head_config.head_type, plan.recipe.uses_muon) == ("mtp", False)
        assert (plan.recipe.train.learning_rate, plan.recipe.train.unroll_steps) == (1e-4, 3)
    assert plan_of(model, head_type="mtp", **{"train.learning_rate": 0.01}).recipe.train.learning_rate == 0.01
    assert plan_of(model).recipe.train.learning_rate > 1e-4


def test_the_layer_is_suggested_exactly_where_it_exists_and_is_not_used(model, target, tmp_path, caplog):
    def is_suggested(*arguments, **settings):
        caplog.clear()
        plan_of(*arguments, **settings)
        return "better start" in caplog.text and "--head-type mtp" in caplog.text

    stripped = shutil.copytree(model, tmp_path / "stripped")
    change_tensors(stripped, lambda tensors: {name: x for name, x in tensors.items() if "layers.3." not in name})
    assert is_suggested(model)
    assert not (is_suggested(model, head_type="mtp") or is_suggested(target) or is_suggested(stripped))
    for other in (target, stripped):
        with pytest.raises(UserError, match="has no MTP layer"):
            plan_of(other, head_type="mtp")

    (stripped / "model.safetensors").unlink()  # as for a model on the Hub, whose weights a dry run does not download
    assert "learning_rate: 0.0001" in describe(plan_of(stripped, head_type="mtp", num_samples=8))


def test_attention_in_blocks_has_the_gradients_of_attention_at_once(monkeypatch):
    torch.manual_seed(0)
    inputs = [torch.randn(3, 2, heads, 9, 4, requires_grad=True) for heads in (4, 2, 2)]
    sinks, gradients = torch.randn(4, requires_grad=True), []
    for size in (9, 4):
        monkeypatch.setattr(mtp_objective, "QUERIES_AT_ONCE", size)
        attention = mtp_objective.RecursiveAttention(window=5)
        loss = sum(attention(*qkv, 0.5, sinks).square().sum() for qkv in zip(*inputs))
        gradients.append(torch.autograd.grad(loss, [*inputs, sinks]))
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mimo", pytest.param("deepseek_v3", marks=pytest.mark.extended)])
def test_a_run_starts_from_the_layer_learns_and_resumes_to_the_same_weights(tmp_path, family):
    make_mtp_model(tmp_path / "model", family, mixing=0.02)
    model = str(tmp_path / "model")
    settings = {"head_type": "mtp", "max_steps": 16, "train.learning_rate": 0.01, "data.cache_dir": str(tmp_path)}
    run = train(**quick_recipe(model, tmp_path / "whole", **settings))
    assert not run.report.is_failure and run.report.acceptance
    curve, own, tuned = run.report.learning.points, load_head(model).state_dict(), weights(tmp_path / "whole")
    assert curve[-1].training > curve[0].training + 0.2
    assert {name for name in own if own[name].equal(tuned[name])} <= {"layer.mlp.gate.e_score_correction_bias"}
    assert torch.cosine_similarity(*(each["layer.self_attn.o_proj.weight"].flatten() for each in (own, tuned)), 0) > 0.5

    train_until(9, **quick_recipe(model, tmp_path / "stopped", **settings))
    train(output=str(tmp_path / "stopped"), resume=True)
    torch.testing.assert_close(weights(tmp_path / "stopped"), tuned, atol=0, rtol=0)


@pytest.mark.extended
@pytest.mark.parametrize("family", SETTINGS)
def test_every_family_is_tuned_warm_started_and_compared_with_its_own_layer(tmp_path, family):
    make_mtp_model(model := tmp_path / "model", family)
    small = {"num_samples": 8, "max_steps": 2, "data.max_new_tokens": 8, "eval.max_tokens": 2}
    first = train(**quick_recipe(str(model), tmp_path / "first", head_type="mtp", **small))
    warm = {"head.init_from": str(first.head_path), "train.precision": "bfloat16"}
    second = train(**quick_recipe(str(model), tmp_path / "second", **small, **warm))
    comparison = evaluate(model, ["mtp", second.head_path], ["a b"], 4, acceptance_only=True)
    assert not (first.report.is_failure or second.report.is_failure or comparison.is_failure)
