"""Runs that stop, for any reason, and go on."""

import contextlib
import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from paths import ROOT
from tiny import quick_recipe
from training_runs import after_step, metrics, train_until, weights

from drafthead.heads import UserError
from drafthead.train import recipe, recipe_reader, train
from drafthead.train.data import corpus
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.run import recipe_to_resume
from drafthead.train.state import run_folder


@pytest.mark.slow
def test_a_run_is_never_overwritten(target, tmp_path):
    settings = quick_recipe(target, tmp_path / "run")
    first = train(**settings)
    written = (first.head_path / "model.safetensors").stat().st_mtime_ns
    with pytest.raises(UserError, match="already holds a run"):
        train(**settings)
    with pytest.raises(UserError, match=r"train\.max_steps changed from 6 to 5.* a --max-steps above 6"):
        train(**settings | {"max_steps": 5}, resume=True)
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_save_first(resumable, tmp_path, monkeypatch, number):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved at step 7"):
        after_step(patch, 7, lambda _: os.kill(os.getpid(), number))
        train(**resumable[0] | {"output": tmp_path})
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000007"]
    assert_resumes(resumable, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "saved_step"), [("score", 6), ("draft", 3)], ids=["a step", "a measurement"])
def test_a_signal_does_not_wait_for_work_that_can_be_done_again(resumable, tmp_path, monkeypatch, method, saved_step):
    def interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)
        pytest.fail("the work went on")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"saved at step {saved_step}"):
        after_step(patch, saved_step, lambda trainer: patch.setattr(trainer.objective, method, interrupt))
        train(**resumable[0] | {"output": tmp_path})
    resumed = train(**resumable[0] | {"output": tmp_path}, resume=True)
    torch.testing.assert_close(weights(tmp_path), weights(resumable[1]), atol=0, rtol=0)
    assert resumed.report.learning.points == train(**resumable[0], resume=True).report.learning.points


@pytest.mark.slow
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
    first.claim(load_recipe(None, settings), "key")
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


def test_a_run_resumes_from_another_working_folder(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(target, "model")
    Path("a.txt").write_text("one\ntwo\nthree")
    train_until(1, **quick_recipe("model", "run", data="a.txt", max_steps=2))
    monkeypatch.chdir("run")
    assert train(output=".", resume=True).report.passed


def test_the_advice_after_a_divergence_works(resumable, tmp_path, monkeypatch):
    settings = resumable[0] | {"output": tmp_path / "run", "max_steps": 5}
    with monkeypatch.context() as patch, pytest.raises(UserError, match="another --output with: ") as raised:
        after_step(patch, 4, lambda trainer: trainer.objective.head.fc.weight.data.fill_(torch.nan))
        train(**settings)
    advised = dict(word.split("=") for word in shlex.split(str(raised.value).partition("with: ")[2]))
    monkeypatch.setattr(corpus, "save_shard", None)  # The text is not generated again.
    train(**settings | advised | {"output": tmp_path / "again"})
    first_step = metrics(tmp_path / "again")[1]
    assert (first_step["train/learning_rate"], first_step["train/muon_learning_rate"]) == (0.00033, 0.001)


def test_a_refused_resume_offers_the_head_only_if_there_is_one(resumable, tmp_path):
    folder = shutil.copytree(resumable[1], tmp_path / "run")
    with pytest.raises(UserError, match=f"seed changed .* head.init_from={folder}/head"):
        train(output=folder, resume=True, seed=1)
    shutil.rmtree(folder / "head")
    with pytest.raises(UserError, match="seed changed") as raised:
        train(output=folder, resume=True, seed=1)
    assert "init_from" not in str(raised.value)


def test_an_error_that_leaves_a_run_behind_says_to_resume(target, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus.Corpus, "write", mock.Mock(side_effect=UserError("the server is down. Start it.")))
    with pytest.raises(UserError, match=r"Start it\.\n.* add --resume"):
        train(**quick_recipe(target, tmp_path))


def test_a_stored_run_may_hold_a_key_of_another_kind(resumable, tmp_path):
    folder = shutil.copytree(resumable[1], tmp_path / "run")
    stored = json.loads((folder / "run.json").read_text())
    stored["settings"]["head.block_size"] = 2
    (folder / "run.json").write_text(json.dumps(stored))
    assert train(output=folder, resume=True, **{"head.block_size": 2}).report.passed


def test_a_signal_that_also_ends_wandb_still_saves(resumable, tmp_path, monkeypatch):
    def signal_every_process(_):
        wandb_run.log.side_effect = wandb_run.finish.side_effect = ConnectionResetError
        os.kill(os.getpid(), signal.SIGTERM)

    wandb_run = mock.Mock()
    monkeypatch.setattr("drafthead.train.tracking.start_wandb_run", lambda *_, **__: wandb_run)
    after_step(monkeypatch, 1, signal_every_process)
    with pytest.raises(KeyboardInterrupt, match="saved at step 1"):
        train(**resumable[0] | {"output": tmp_path, "wandb.mode": "offline"})
