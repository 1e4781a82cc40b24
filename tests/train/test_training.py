"""Whole training runs, started in the ways that users start them."""

import contextlib
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from launching import run_on_two_ranks
from paths import ROOT
from rigs import engine
from tiny import make_target, quick_recipe

from drafthead.base.models.source import ModelSource
from drafthead.base.stats import Stats
from drafthead.heads import UserError, export_head, load_head
from drafthead.serve import SamplingParams
from drafthead.train import recipe, recipe_reader, train
from drafthead.train.data import corpus
from drafthead.train.fitting.loop import Trainer
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe, shipped_recipes
from drafthead.train.run import recipe_to_resume
from drafthead.train.state import run_folder

ADAMW = {"train.optimizer": "adamw", "train.batch_size": 5, "train.save_every": 3}


def weights(run):
    return load_head(Path(run) / "head").state_dict()


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def after_step(monkeypatch, number, action):
    step = Trainer.step

    def hooked(self, index):
        result = step(self, index)
        if index + 1 == number:
            action(self)
        return result

    monkeypatch.setattr(Trainer, "step", hooked)


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa"])
def test_each_head_type_learns_and_exports(trained, tmp_path, kind):
    run = trained(kind)
    losses = [row["train/loss"] for row in metrics(run.head_path.parent) if "train/loss" in row]
    assert losses[-1] < 0.9 * losses[0]
    assert run.report.passed
    files = {"config.json", "model.safetensors", "README.md", "training_facts.json"}
    assert {path.name for path in run.head_path.iterdir()} == files
    assert export_head(run.head_path, "vllm", tmp_path / "out").startswith("vllm serve")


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
        ("", {"train.loss": "mse"}, "train.loss cannot be 'mse': it must be one of ce, lk"),
        ("", {"head.taps": [0, 1, 3]}, "layers are 0 to 2"),
        ("", {"eval.prompts": "absent.jsonl"}, "does not exist"),
    ],
)
def test_bad_recipes_are_refused_before_any_work(target, tmp_path, text, overrides, cause):
    (tmp_path / "recipe.yaml").write_text(f"target: {target}\n{text}")
    with pytest.raises(UserError, match=cause):
        train(tmp_path / "recipe.yaml", output=tmp_path / "run", **overrides)
    assert not (tmp_path / "run").exists()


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


def test_a_run_is_never_overwritten(target, tmp_path):
    settings = quick_recipe(target, tmp_path / "run")
    first = train(**settings)
    written = (first.head_path / "model.safetensors").stat().st_mtime_ns
    with pytest.raises(UserError, match="already holds a run"):
        train(**settings)
    with pytest.raises(UserError, match=r"train\.max_steps changed from 6 to 7"):
        train(**settings | {"max_steps": 7}, resume=True)
    with pytest.raises(UserError, match="not a training run"):
        train(**settings | {"output": tmp_path}, resume=True)
    assert train(**settings, resume=True) == first
    assert (first.head_path / "model.safetensors").stat().st_mtime_ns == written


@pytest.fixture(scope="module")
def resumable(target, tmp_path_factory):
    """Return settings that span several epochs and cache features, and the folder of an uninterrupted run."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    settings = quick_recipe(target, folder, max_steps=14) | {
        "train.save_every": 4,
        "train.log_every": 1,
        "train.feature_cache_gb": 1,
    }
    train(**settings)
    return settings, folder


def assert_resumes(resumable, folder):
    settings, uninterrupted = resumable
    train(**settings | {"output": folder}, resume=True)
    torch.testing.assert_close(weights(folder), weights(uninterrupted), atol=0, rtol=0)
    assert [row.get("train/loss") for row in metrics(folder)] == [
        row.get("train/loss") for row in metrics(uninterrupted)
    ]


def test_resume_after_sigkill_during_a_save(resumable, tmp_path):
    script = f"""
import os, signal
from drafthead.train.state import run_folder
from drafthead.train import train
commit = run_folder.commit
run_folder.commit = lambda path: os.kill(os.getpid(), signal.SIGKILL) if path.name.endswith("8") else commit(path)
train(**{resumable[0] | {"output": str(tmp_path)}!r})
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -signal.SIGKILL
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        ".step-000000008.partial",
        "step-000000004",
    ]
    assert_resumes(resumable, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_save_first(resumable, tmp_path, monkeypatch, number):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved at step 7"):
        after_step(patch, 7, lambda _: os.kill(os.getpid(), number))
        train(**resumable[0] | {"output": tmp_path})
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000007"]
    assert_resumes(resumable, tmp_path)


@pytest.mark.parametrize("fault", ["disk may be full", "not finite"])
def test_faults_leave_the_last_good_checkpoint(resumable, tmp_path, monkeypatch, fault):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def break_things(trainer):
        if fault == "not finite":
            trainer.objective.head.fc.weight.data.fill_(torch.nan)
        else:
            patch.setattr(run_folder, "write_json", no_space)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=fault):
        after_step(patch, 6, break_things)
        train(**resumable[0] | {"output": tmp_path})
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000004"]
    assert_resumes(resumable, tmp_path)


def test_generation_resumes_by_shard(resumable, tmp_path, monkeypatch):
    save, saved = corpus.save_shard, []

    def save_one(shard, examples):
        saved.append(shard.name)
        if len(saved) == 2:
            raise KeyboardInterrupt
        save(shard, examples)

    monkeypatch.setattr(corpus, "save_shard", save_one)
    with pytest.raises(KeyboardInterrupt):
        train(**resumable[0] | {"output": tmp_path})
    assert_resumes(resumable, tmp_path)
    assert saved == ["000000.arrow", "000001.arrow", "000001.arrow", "000002.arrow"]


def test_a_run_resumes_with_its_stored_recipe_after_the_defaults_have_changed(resumable, tmp_path, monkeypatch):
    shipped, folder = tmp_path / "shipped.yaml", tmp_path / "run"
    monkeypatch.setattr(recipe_reader, "shipped_recipes", lambda: {"shipped": shipped})
    shipped.write_text("train: {unroll_steps: 3}")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 5, lambda _: os.kill(os.getpid(), signal.SIGINT))
        train("shipped", **resumable[0] | {"output": folder})

    shipped.write_text("train: {unroll_steps: 2, loss: lk}")
    with changed_default(recipe.TrainRecipe, "learning_rate", 0.5):
        assert load_recipe("shipped", resumable[0]).train.learning_rate == 0.5
        with pytest.raises(UserError, match=r"train\.loss changed from ce to lk"):
            train(shipped, output=folder, resume=True, **{"train.unroll_steps": 3})  # Here it is the user's own file.
        train("shipped", output=folder, resume=True)
    torch.testing.assert_close(weights(folder), weights(resumable[1]), atol=0, rtol=0)


@contextlib.contextmanager
def changed_default(section, name, value):
    def rebuild():
        for model in (section, recipe.Recipe):
            model.model_rebuild(force=True)

    try:
        with mock.patch.object(section.model_fields[name], "default", value):
            rebuild()
            yield
    finally:
        rebuild()


def test_a_run_without_weights_takes_the_defaults_of_a_new_budget_or_kind(target, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus.Corpus, "write", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(target=target, output=tmp_path, seed=5, max_steps=3, num_samples=8, wandb={"mode": "disabled"})
    timed = make_plan(recipe_to_resume(None, {"output": tmp_path, "time": "5m"})).recipe
    assert (timed.seed, timed.train.max_steps, timed.data.num_samples, timed.train.batch_size) == (5, None, None, 8)
    block = recipe_to_resume(None, {"output": tmp_path, "head_type": "dspark"})
    assert (block.seed, block.train.max_steps, block.head.block_size) == (5, 3, 7)


def test_a_second_run_cannot_enter_a_folder_in_use(target, tmp_path):
    settings = quick_recipe(target, tmp_path, num_samples=4, max_steps=1)
    first = run_folder.RunFolder(tmp_path)
    first.claim(load_recipe(None, settings), "key", 1)
    with pytest.raises(UserError, match="another train-head is writing"):
        train(**settings, resume=True)
    first.release()
    assert train(**settings, resume=True).report.passed


def test_a_trained_run_is_exported_without_loading_the_engine(resumable, tmp_path, monkeypatch):
    folder = shutil.copytree(resumable[1], tmp_path / "run", ignore=shutil.ignore_patterns("head", "report.*"))
    monkeypatch.setattr("drafthead.train.teacher.teacher.EngineModel", None)
    train(output=folder, resume=True)
    torch.testing.assert_close(weights(folder), weights(resumable[1]), atol=0, rtol=0)


def test_a_version_1_run_still_resumes(tmp_path, monkeypatch):
    """tests/stored is never regenerated, because it is what users have on disk."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored", tmp_path / "stored"))
    finished = weights("run-v1")
    shutil.rmtree("run-v1/head")
    monkeypatch.setattr(corpus, "save_shard", None)
    assert train("recipe.yaml", resume=True).report.passed
    torch.testing.assert_close(weights("run-v1"), finished, atol=1e-4, rtol=0)


def test_the_best_held_out_step_is_exported(target, tmp_path, monkeypatch):
    accepted, seen = iter([3, 1, 1, 1, 3, 2, 2]), {}
    monkeypatch.setattr(Trainer, "acceptance", lambda _: Stats(Counter({next(accepted): 1}), max_depth=3))
    after_step(monkeypatch, 4, lambda trainer: seen.update(trainer.weights()))
    head = load_head(train(**quick_recipe(target, tmp_path)).head_path)
    torch.testing.assert_close(head.state_dict(), seen, atol=0, rtol=0)
    assert head.config.acceptance_length == 4


def test_every_weight_moves_with_a_16_bit_target(target, tmp_path):
    for name, steps in (("start", 0), ("end", 6)):
        train(**quick_recipe(target, tmp_path / name, max_steps=steps, dtype="bfloat16"))
    start, end = weights(tmp_path / "start"), weights(tmp_path / "end")
    assert [name for name in start if torch.equal(start[name], end[name])] == ["token_ids"]
    assert end["norm.weight"].dtype == torch.float32


def test_a_warm_start_may_keep_its_vocabulary(target, tmp_path):
    first = train(**quick_recipe(target, tmp_path / "first") | {"head.draft_vocab_size": 50})
    warm = {"head.init_from": tmp_path / "published", "head.extend_vocab": False}
    export_head(first.head_path, "speculators", tmp_path / "published")
    tuned = make_target(tmp_path / "tuned", seed=1)
    second = train(**quick_recipe(tuned, tmp_path / "second", max_steps=0) | warm)
    torch.testing.assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"), atol=0, rtol=0)
    assert load_head(second.head_path).config.target == tuned
    with pytest.raises(UserError, match="is eagle3"):
        train(target=tuned, output=tmp_path / "third", head={"type": "medusa", "init_from": first.head_path})


def test_a_lora_adapter_is_a_target(target, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=16, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(ModelSource(target).load_transformers(torch.float32), config)
    model.save_pretrained(tmp_path / "adapter")
    run = train(**quick_recipe(str(tmp_path / "adapter"), tmp_path / "run"))
    expected = model.generate(input_ids=torch.tensor([[5, 6]]), max_new_tokens=12, do_sample=False)[0, 2:].tolist()
    params = SamplingParams(temperature=0, max_tokens=12)
    assert engine(None, run.head_path, num_speculative_tokens=2).generate([5, 6], params)[0].token_ids == expected
    assert engine(target).generate([5, 6], params)[0].token_ids != expected


def test_wandb_gets_one_offline_run_across_a_resume(target, tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("NETRC", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = quick_recipe(target, tmp_path / "run") | {
        "wandb.mode": "auto",
        "wandb.artifact": True,
        "train.log_every": 1,
    }
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 3, lambda _: os.kill(os.getpid(), signal.SIGINT))
        train(**settings)
    train(**settings, resume=True)
    files = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{json.loads((tmp_path / 'run/run.json').read_text())['id']}.wandb"}
    logged = b"".join(file.read_bytes() for file in files)
    keys = [
        "unroll_steps",
        "train/loss",
        "train/accuracy_2",
        "train/tokens_per_second",
        "heldout/acceptance_length",
        "eval/passed",
        "eval/prompts",
    ]
    assert all(key.encode() in logged for key in [*keys, "model.safetensors"])
    assert "less than the current step" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "mode",
    [
        {},
        {"deepspeed.stage": 2, "train.gradient_accumulation_steps": 2},
        {"deepspeed.stage": 3, "train.shard_target": True},
    ],
    ids=["ddp", "zero2", "zero3"],
)
def test_two_ranks_match_one(target, tmp_path, mode):
    """Each rank is stopped and resumed once, and reports which examples it loaded."""
    (tmp_path / "a.txt").write_text("\n".join(f"prompt {'x' * index}" for index in range(23)))
    settings = quick_recipe(target, tmp_path / "two", data=str(tmp_path / "a.txt")) | ADAMW
    train(**settings | {"output": tmp_path / "one"})
    script = f"""
import json, os, signal
from drafthead.train import train
from drafthead.train.data.batches import Batches
load, seen, rank = Batches.load, [], os.environ["RANK"]
def spy(self, indices, step=None):
    if step is not None:  # Held-out rows are loaded without a step, and by every rank.
        seen.append(indices)
    if step == 1 and rank == "1":
        os.kill(os.getpid(), signal.SIGTERM)
    return load(self, indices, step or 0)
Batches.load = spy
try:
    train(**{settings | mode!r})
except KeyboardInterrupt:
    open(f"seen{{rank}}.json", "w").write(json.dumps(seen))
train(**{settings | mode!r}, resume=True)
"""
    run_on_two_ranks(script, tmp_path)
    first, second = (
        {index for batch in json.loads((tmp_path / f"seen{rank}.json").read_text()) for index in batch} for rank in "01"
    )
    assert first and second and not first & second
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=2e-5, rtol=0)
    two, one = (metrics(tmp_path / name)[1] for name in ("two", "one"))  # The first row is step 0 of the curve.
    assert two["train/loss"] == pytest.approx(one["train/loss"], rel=1e-4)
