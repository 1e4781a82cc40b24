"""The default size of a run, for a target of the demo's shape that has no weights."""

import shutil

import pytest
from transformers import LlamaConfig

from drafthead.train.planning.hardware import Hardware
from drafthead.train.planning.operations import head_operations
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe


@pytest.fixture(scope="module")
def plan_for(target, tmp_path_factory):
    folder = shutil.copytree(target, tmp_path_factory.mktemp("sizing") / "target")
    LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9,
        num_key_value_heads=3, architectures=["LlamaForCausalLM"],
    ).save_pretrained(folder)  # fmt: skip

    def plan(hardware=None, **settings):
        recipe = load_recipe(None, {"target": str(folder), "output": str(folder.parent / "run"), **settings})
        return make_plan(recipe, hardware and Hardware.parse(hardware))

    return plan


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa", "dflash", "dspark"])
def test_a_short_budget_makes_every_kind_of_step_far_cheaper(plan_for, kind):
    compact, full = (plan_for(head_type=kind, time="4m", size=size) for size in ("auto", "full"))
    work = [
        plan.recipe.train.batch_size * head_operations(plan.head_config, plan.recipe.train, 128)
        for plan in (compact, full)
    ]
    assert work[0] < work[1] / 8


@pytest.mark.parametrize(
    ("hardware", "time", "layers"), [(None, None, 1), ("80GB", None, 5), ("80GB", "2h", 5), ("80GB", "5m", 1)]
)
def test_the_device_and_the_budget_choose_the_shape(plan_for, hardware, time, layers):
    assert len(plan_for(hardware, head_type="dflash", time=time).head_config.layer_types) == layers


def test_keys_that_are_set_are_kept(plan_for):
    config = plan_for(head_type="dflash", time="4m", head={"num_layers": 4, "draft_vocab_size": None}).head_config
    assert (len(config.layer_types), len(config.taps), config.draft_vocab_size, config.block_size) == (4, 4, None, 4)


def test_a_short_run_generates_in_8_bits_for_the_target_as_it_is(plan_for):
    narrow, quantized = plan_for(time="4m"), plan_for(time="4m", quantization="q8_0")
    assert (narrow.recipe.data.quantization, narrow.source.rounding) == ("q8_0", None)
    assert narrow.corpus.key == quantized.corpus.key != plan_for(time="4m", data={"quantization": None}).corpus.key
    assert plan_for().recipe.data.quantization is None
