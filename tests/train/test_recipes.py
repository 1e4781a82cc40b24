"""Reading recipes, and refusing those that cannot work."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from paths import ROOT
from tiny import make_head

from drafthead.heads import UserError
from drafthead.heads.formats.checkpoint import save_head
from drafthead.train import train
from drafthead.train.cli import next_command
from drafthead.train.planning import smaller_settings
from drafthead.train.planning.dry_run import describe
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe, shipped_recipes


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_load_and_say_how_to_run_them(name):
    assert load_recipe(name, {}).target
    assert re.search(rf"# Hardware: .+\n# Command: +train-head {name}\n", shipped_recipes()[name].read_text())


@pytest.mark.parametrize("path", sorted((ROOT / "recipes/launch").iterdir()), ids=lambda path: path.stem)
def test_launch_configs_load(path):
    from accelerate.commands.config.config_args import load_config_from_file

    assert load_config_from_file(str(path)).num_processes >= 1
    command = re.search(r"# Hardware: .+\n# Command: .+ RECIPE(.*)", path.read_text())
    stage = load_recipe(
        "qwen3-8b", {key: yaml.safe_load(value) for key, value in re.findall(r"(\S+)=(\S+)", command[1])}
    ).deepspeed.stage
    assert stage == yaml.safe_load(path.read_text()).get("deepspeed_config", {}).get("zero_stage", 0)


@pytest.mark.parametrize(
    ("text", "overrides", "cause"),
    [
        ("train:\n  epoch: 2", {}, "train.epoch is not a recipe key. Did you mean train.epochs"),
        ("", {"loss": "lk"}, "Did you mean train.loss"),
        ("", {"train": {"epochs": 0}}, "train.epochs cannot be 0"),
        ("train:\n  epochs: 2\ntrain:\n  loss: lk", {}, "line 4.*train is given twice"),
        ("train: [", {}, "line 2.*not valid YAML"),
        ("", {"train.optimizer": "muon", "deepspeed.stage": 2}, "whole matrices"),
        ("", {"head_type": "hydra"}, "head.type cannot be 'hydra': it must be one of eagle3, "),
        ("", {"train.loss": "mse"}, "train.loss cannot be 'mse': it must be one of ce, ce_mse, lk"),
        ("", {"head.taps": [0, 1, 3]}, "layers are 0 to 2"),
        ("", {"eval.prompts": "absent.jsonl"}, "does not exist"),
    ],
)
def test_bad_recipes_are_refused_before_any_work(target, tmp_path, text, overrides, cause):
    (tmp_path / "recipe.yaml").write_text(f"target: {target}\n{text}")
    with pytest.raises(UserError, match=cause):
        train(tmp_path / "recipe.yaml", output=tmp_path / "run", **overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_command_line_reports_errors_and_dry_runs(target, tmp_path):
    def run(*args):
        return subprocess.run(
            [sys.executable, "-m", "drafthead.train", *args], cwd=tmp_path, capture_output=True, text=True
        )

    failed = run("demo", "train.epoch=2")
    assert (failed.returncode, failed.stderr) == (
        2,
        "error: train.epoch is not a recipe key. Did you mean train.epochs?\n",
    )
    (tmp_path / "a.csv").write_text("prompt,completion\nHi,Hello\n")
    printed = run(
        "--target", target, "data.regenerate=false", "--data", "a.csv", "train.learning_rate=1e-4", "--dry-run"
    ).stdout
    assert "learning_rate: 0.0001" in printed
    assert "⟦Hello<|im_end|>⟧" in printed
    assert "disk: text" in printed
    assert "1 samples and train for about 3 steps" in printed
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("eagle", "head.num_layers", 2),
        ("eagle3", "train.feature_weight", 0.5),
        ("eagle", "head.draft_vocab_size", 50),
        ("medusa", "head.taps", [1, 2]),
        ("medusa", "train.unroll_steps", 2),
        ("dflash", "head.markov_rank", 8),
    ],
)
def test_a_key_of_another_kind_of_head_is_refused(target, tmp_path, kind, key, value):
    save_head(make_head(kind), tmp_path / "start")
    for head in ({"head_type": kind}, {"head.init_from": str(tmp_path / "start")}):
        with pytest.raises(UserError, match=f"{key} does nothing for a head of type {kind}"):
            train(target=target, output=tmp_path / "run", **head, **{key: value})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("idle", "others"),
    [
        ({"head.num_layers": 5}, {"head_type": "medusa"}),
        ({"head.extend_vocab": False}, {}),
        ({"head.intermediate_size": 8}, {"head.init_from": "start"}),
        ({"head.output_init": "random"}, {"head_type": "dflash"}),
        ({"head.num_layers": 2}, {"head_type": "dflash", "head.layer_types": ["full_attention"]}),
        ({"head.window_from_anchor": True}, {"head_type": "dflash", "head.sliding_window": None}),
        ({"train.confidence_weight": 2}, {"head_type": "dspark", "head.confidence_head": False}),
        ({"train.depth_decay": 0.5}, {"train.unroll_steps": 1}),
        ({"data.column": "ask"}, {}),
        ({"data.self_prompt_tokens": 8}, {"data": "a.csv"}),
        ({"data.temperature": 1}, {"data": "a.csv", "data.regenerate": False}),
        ({"data.endpoint_model": "name"}, {}),
        ({"data.chat_template_kwargs.enable_thnking": False}, {}),
        ({"train.epochs": 2}, {"max_steps": 3}),
        ({"train.epochs": 2}, {"time": "5m", "num_samples": 8}),
        ({"train.weight_decay": 0.1}, {"train.optimizer": "adamw"}),
        ({"wandb.artifact": True}, {"wandb.mode": "disabled"}),
    ],
    ids=lambda settings: ",".join(settings),
)
def test_a_key_that_other_settings_leave_idle_is_named(target, tmp_path, monkeypatch, caplog, idle, others):
    monkeypatch.chdir(tmp_path)
    save_head(make_head(), "start")
    Path("a.csv").write_text("prompt,completion\nHi,Hello\n")
    describe(make_plan(load_recipe(None, {"target": target} | others | idle)))
    assert re.findall(r"warning: (.*) do(?:es)? nothing", caplog.text) == list(idle)


def test_a_shipped_recipe_serves_any_kind_and_a_dry_runs_recipe_loads(target, tmp_path, caplog):
    plan = make_plan(load_recipe("demo", {"target": target, "head_type": "medusa", "max_steps": 2}))
    printed = describe(plan)
    assert "nothing" not in caplog.text
    (tmp_path / "printed.yaml").write_text(printed.partition("One example")[0])
    assert describe(make_plan(load_recipe(tmp_path / "printed.yaml", {}))) == printed


def test_muons_rate_follows_the_learning_rate_unless_it_is_set(target, tmp_path):
    def muon_rate(name=None, **overrides):
        settings = {"target": target, "train": {"learning_rate": 0.0003}} | overrides
        return make_plan(load_recipe(name, settings)).recipe.train.muon_learning_rate

    (tmp_path / "own.yaml").write_text("train: {muon_learning_rate: 0.02}")
    assert muon_rate() == muon_rate(time="5m") == 0.0009
    assert muon_rate("demo") == 0.0004
    assert muon_rate(tmp_path / "own.yaml") == muon_rate(**{"train.muon_learning_rate": 0.02}) == 0.02


def test_the_next_command_loads_the_target_as_training_did():
    settings = {"quantization": "int8", "dtype": "bfloat16", "trust_remote_code": True}
    recipe = load_recipe(None, {"target": "x", "data.chat_template_kwargs.enable_thinking": False} | settings)
    assert next_command(recipe, Path("my run/head"), can_serve=True) == (
        "serve-head 'my run/head' --quantization int8 --dtype bfloat16 --trust-remote-code "
        """--default-chat-template-kwargs '{"enable_thinking": false}'"""
    )


@pytest.mark.parametrize("fault", ["new", "warm", "begun"])
def test_the_advice_on_memory_names_only_keys_that_the_run_can_change(target, tmp_path, monkeypatch, fault):
    expected = {"new": ["data.max_length", "head.intermediate_size"], "warm": ["data.max_length"], "begun": []}[fault]
    save_head(make_head(), tmp_path / "start")
    head = {"head.init_from": str(tmp_path / "start")} if fault == "warm" else {"head_type": "eagle"}
    plan = make_plan(load_recipe(None, {"target": target} | head))
    monkeypatch.setattr(smaller_settings, "SHORTEST_LENGTH", 8)
    # Memory is counted as the number of keys that were left alone, so every key that may change has to.
    monkeypatch.setattr(smaller_settings, "_needed_bytes", lambda _, __, settings: len(expected) - len(settings))
    advice = smaller_settings.ways_to_save_memory(plan, 1, 0, has_weights=fault == "begun")
    assert re.findall(r"(?:head|data)\.\w+", advice) == expected
