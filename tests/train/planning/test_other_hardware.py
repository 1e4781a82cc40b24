"""--dry-run --hardware, on folders that hold a config and a tokenizer but no weights."""

import re
import sys
from unittest import mock

import pytest
import torch
from step_memory import LLAMA_8B
from tiny import make_tokenizer, quick_recipe
from transformers import AutoConfig

from drafthead.base.errors import UserError
from drafthead.base.models.source import ModelSource
from drafthead.train import cli, generate, train
from drafthead.train.fitting.loop import Trainer
from drafthead.train.generation_stage import plan_generation
from drafthead.train.planning.dry_run import describe
from drafthead.train.planning.hardware import Hardware
from drafthead.train.planning.idle_ranks import idle_rank_warnings
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe import TrainRecipe
from drafthead.train.recipe_reader import load_recipe

LLAMA_70B = AutoConfig.for_model(
    "llama", hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64,
    num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192,
)  # fmt: skip


@pytest.fixture
def planned(tmp_path):
    def plan(config, hardware, recipe=None, **settings):
        config.save_pretrained(tmp_path / "target")
        make_tokenizer().save_pretrained(tmp_path / "target")
        settings |= {"target": str(tmp_path / "target"), "output": str(tmp_path / "run")}
        return make_plan(load_recipe(recipe, settings), Hardware.parse(hardware))

    return plan


def step_seconds(text):
    return float(re.search(r"\(([\d.]+) s each\)", text)[1])


@pytest.mark.parametrize(
    ("text", "count", "name", "gigabytes"),
    [
        ("16x80GB", 16, "H100", 80),
        ("24gb", 1, "A10", 24),
        (" 2 x 46 GiB", 2, "L40S", 46),
        ("8xa100", 8, "A100", 80),
        ("4xA100-40GB", 4, "A100", 40),
        ("8xMI300X", 8, "MI300X", 192),
    ],
)
def test_hardware_is_described_by_memory_or_by_name(text, count, name, gigabytes):
    hardware = Hardware.parse(text)
    assert (hardware.count, hardware.card.name, hardware.card.gigabytes) == (count, name, gigabytes)
    assert 0.9 * gigabytes < hardware.free_when_idle / 2**30 < gigabytes


@pytest.mark.parametrize(
    "text", ["", "16", "16x", "16x80", "x80GB", "0x80GB", "8x0GB", "-1x80GB", "1.5x80GB", "8x80MB", "cpu", "2x8x80GB"]
)
def test_a_bad_description_is_refused_with_an_example(text):
    with pytest.raises(UserError, match=r"--hardware .*16x80GB"):
        Hardware.parse(text)


def test_the_command_plans_without_touching_the_weights_and_only_in_a_dry_run(target, tmp_path, monkeypatch, capsys):
    command = ["train-head", "--target", target, "--output", str(tmp_path / "run"), "--hardware", "32x80GB"]
    monkeypatch.setattr(ModelSource, "_tensors", property(lambda _: pytest.fail("the weights were opened")))
    monkeypatch.setattr(sys, "argv", command)
    with pytest.raises(UserError, match="add --dry-run"):
        cli._run(mock.Mock())
    monkeypatch.setattr(sys, "argv", [*command, "--dry-run"])
    assert cli._run(mock.Mock()) == 0
    printed = capsys.readouterr().out
    assert "a projection, not a measurement" in printed
    assert "16 of the 32 ranks get no example" in printed
    assert not (tmp_path / "run").exists()


def test_the_plan_has_the_defaults_of_a_gpu(planned):
    plan = planned(LLAMA_8B, "1x80GB", time="5m")
    assert (plan.dtype, plan.sharding, plan.recipe.data.max_new_tokens) == (torch.bfloat16, None, 512)


def test_a_step_is_cut_for_the_memory_and_timed_for_the_card(planned, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(f"question {number}" for number in range(40)))
    settings = {"data": str(tmp_path / "a.txt"), "train.batch_size": 32, "train.gradient_accumulation_steps": 8}
    small, large, many = (describe(planned(LLAMA_8B, each, **settings)) for each in ("24GB", "H100", "16x80GB"))
    assert "in low-memory mode. A step has 32 examples, or up to 32 per rank, in 32 micro-batches of up to 1." in small
    assert "in 8 micro-batches of up to 4." in large
    assert "warning" not in large
    assert "in 2 micro-batches of up to 1." in many
    assert "no example in 6 of its micro-batches" in many
    assert step_seconds(small) > 5 * step_seconds(large) > 15 * step_seconds(many)
    # The target's 7e9 weights take 2 operations per token, and the head adds less than as much again.
    teacher_seconds = 32 * int(re.search(r"An example has (\d+) tokens", large)[1]) * 14e9 / (0.35 * 989e12)
    assert teacher_seconds < step_seconds(large) < 2 * teacher_seconds


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["16x80GB", "2x48GB", "2x8GB"])
def test_what_is_suggested_for_a_run_that_does_not_fit_does_fit(planned, hardware):
    text = describe(planned(LLAMA_70B, hardware))
    assert f"does not fit on {hardware}" in text
    assert "Projected time" not in text
    suggestions = re.findall(r"It fits (?:in \S+ GiB|(?:as it is )?on (\w+))(?: if you add: (.*)|\.)", text)
    assert suggestions
    for other, words in suggestions:
        settings = {key: cli._parse_value(value) for key, value in re.findall(r"(\S+)=(\S+)", words)}
        assert "The run fits" in describe(planned(LLAMA_70B, other or hardware, **settings))


def test_ranks_are_idle_if_the_batch_or_the_samples_are_too_few():
    assert idle_rank_warnings(TrainRecipe(batch_size=16), 16, 1000) == []
    assert "Set train.batch_size=16" in idle_rank_warnings(TrainRecipe(batch_size=8), 16, 1000)[0]
    assert "7 of the 16 ranks" in idle_rank_warnings(TrainRecipe(batch_size=16), 16, 10)[0]


def test_a_real_run_warns_of_empty_micro_batches_and_leaves_them_out(target, tmp_path, monkeypatch, caplog):
    def stop(trainer, *_):
        assert trainer.accelerator.gradient_accumulation_steps == 4
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "fit", stop)
    with pytest.raises(KeyboardInterrupt):
        train(**quick_recipe(target, tmp_path, num_samples=6, **{"train.gradient_accumulation_steps": 6}))
    assert "no example in 2 of its micro-batches" in caplog.text


def test_only_the_text_that_is_missing_is_projected(target, tmp_path):
    settings = {"target": target, "data.max_new_tokens": 4, "data.self_prompt_tokens": 4}
    text, gpus = generate(output=str(tmp_path / "text"), num_samples=4, **settings), Hardware.parse("8x80GB")
    more = load_recipe(None, settings | {"output": str(text), "num_samples": 10})
    generating = describe(plan_generation(more, gpus), generate_only=True)
    assert "generating 6 samples" in generating
    assert "more jobs than the 6 samples" in generating
    assert "training for" not in generating
    training = load_recipe(None, {"target": target, "data": str(text), "output": str(tmp_path / "run")})
    assert "none, since the replies exist" in describe(make_plan(training, gpus))
