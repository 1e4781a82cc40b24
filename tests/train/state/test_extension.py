"""Runs that are given more steps, epochs or samples."""

import json
import shlex
import shutil
import sys
from unittest import mock

import pytest
import torch
from paths import STORED
from tiny import quick_recipe
from training_runs import after_step, metrics, train_until, weights

from drafthead.heads import UserError, load_head
from drafthead.train import cli, train
from drafthead.train.fitting.loop import Trainer
from drafthead.train.fitting.rates import learning_rate_share
from drafthead.train.recipe import Recipe
from drafthead.train.state.extension import Extension, TextGrowth, plan_extension

SETTINGS = {"train.log_every": 1, "train.schedule": "constant", "train.warmup_steps": 1}


@pytest.fixture(scope="module")
def finished(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(**quick_recipe(target, folder, **SETTINGS))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def last_checkpoint(folder):
    """Return the step of the checkpoint, and the number of steps that AdamW's state has seen."""
    (checkpoint,) = (folder / "checkpoints").iterdir()
    state = torch.load(checkpoint / "optimizer.bin")["state"]
    return int(checkpoint.name.removeprefix("step-")), int(state[0]["step"])


def logged(folder, name):
    return [row[name] for row in metrics(folder) if name in row]


def assert_same(one, other):
    torch.testing.assert_close(one, other, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("linear", [0.25, 0.75, 0.5, 0.1]),
        ("cosine", [0.25, 0.8536, 0.5, 0.0245]),
        ("constant", [0.25, 1, 1, 0.5]),
    ],
)
def test_the_schedules(schedule, shares):
    assert [learning_rate_share(step, 100, 4, schedule) for step in (0, 25, 50, 90)] == pytest.approx(shares, abs=1e-4)


@pytest.mark.parametrize(
    ("before", "now", "earlier", "grows", "total"),
    [
        ({"max_steps": 30}, {"max_steps": 40}, None, False, 40),
        ({"max_steps": 50}, {"max_steps": 40}, None, False, None),
        ({"max_steps": 50}, {"max_steps": 40}, Extension(20, 50), False, 40),
        ({"max_steps": 50}, {"max_steps": 30}, Extension(20, 50), False, None),
        ({"max_steps": 30}, {"max_steps": 30}, None, True, 45),
        ({"max_steps": 20}, {"max_steps": 20}, Extension(20, 30), True, 45),
        ({"max_steps": 30}, {"max_steps": 32}, None, True, 32),
        ({}, {"max_steps": 30}, None, False, None),
        ({}, {"epochs": 5}, None, False, 60),
        ({}, {"epochs": 2}, None, False, None),
        ({}, {}, None, True, 42),  # Three epochs would leave only 6 steps, and so miss half the rows.
        ({"max_steps": 30, "epochs": 1}, {"epochs": 2}, None, False, 42),
    ],
)
def test_the_total_of_a_run_that_is_extended_at_step_30(before, now, earlier, grows, total):
    before, now = (Recipe(target="t", train=train) for train in (before, now))
    extension = plan_extension(before.flat(), now.flat(), earlier, 30, TextGrowth(100, 100, 150) if grows else None)
    assert (extension and extension.total_steps(now, steps_per_epoch=12)) == total


def test_the_advised_command_extends_a_run_with_its_optimizer(finished, run, monkeypatch):
    advice = json.loads((finished / "report.json").read_text())["learning"]["verdict"].partition("this run: ")[2]
    monkeypatch.setattr(sys, "argv", shlex.split(advice.replace(str(finished), str(run)).replace("200", "14")))
    assert cli._run(mock.Mock()) == 0
    assert last_checkpoint(run) == (14, 14)
    assert logged(run, "train/learning_rate")[5:8] == pytest.approx([0.001 / 1.2, 0.001, 0.001])
    assert json.loads((run / "report.json").read_text())["learning"]["points"][-1]["step"] == 14
    (kept,) = (run / "earlier").iterdir()
    assert_same(weights(kept), weights(finished))
    assert (kept / "report.json").read_bytes() == (finished / "report.json").read_bytes()


@pytest.mark.slow
def test_more_samples_are_all_trained_on_and_a_stop_keeps_the_finished_head(finished, run, tmp_path, monkeypatch):
    more, unbroken = {"resume": True, "num_samples": 36, "train.epochs": 4}, shutil.copytree(run, tmp_path / "unbroken")
    seen, expected, update = [], set(), Trainer.update

    def watched(self, indices, *arguments):
        seen.append(indices)
        expected.update(self.batches.training.tolist())
        return update(self, indices, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", watched)
        train(output=unbroken, **more)
    first_epoch = [index for batch in seen[: -(-len(expected) // 4)] for index in batch]
    assert sorted(first_epoch) == sorted(expected) and max(expected) > 30
    assert_same(weights(unbroken)["token_ids"], weights(finished)["token_ids"])

    train_until(8, output=run, **more)
    assert_same(weights(run), weights(finished))
    train(output=run, resume=True)
    assert logged(run, "train/loss") == logged(unbroken, "train/loss")
    assert_same(weights(run), weights(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"max_steps": 62}, {"num_samples": 26}], ids=["steps", "samples"])
def test_an_extension_that_is_worse_keeps_the_head(target, tmp_path, monkeypatch, more):
    def ruin(trainer):
        for parameter in trainer.objective.head.parameters():
            parameter.data.zero_()

    after_step(monkeypatch, 60, ruin)  # The checkpoint's own weights are worse than the head too.
    train(**quick_recipe(target, tmp_path, max_steps=60, **{"train.learning_rate": 0.01, "train.unroll_steps": 1}))
    before = weights(tmp_path)
    assert load_head(tmp_path / "head").config.acceptance_length > 1
    report = train(output=tmp_path, resume=True, **more).report
    assert report.findings.warnings[0].startswith("the extension did not improve on step")
    assert_same(weights(tmp_path), before)


def test_rows_that_are_appended_extend_only_a_finished_run_and_leave_its_window(target, tmp_path):
    rows, folder = tmp_path / "rows.txt", tmp_path / "run"
    short = "".join(f"prompt {index}\n" for index in range(6))
    long = "".join(f"{index} {'long ' * 25}\n" for index in range(6))
    rows.write_text(short)
    train_until(1, **quick_recipe(target, folder, data=str(rows), num_samples=None, max_steps=2))
    rows.write_text(short + long)
    with pytest.raises(UserError, match="--num-samples omits them, or extends the run"):
        train(output=folder, resume=True)
    rows.write_text(short)
    window = load_head(train(output=folder, resume=True).head_path).config.sliding_window
    rows.write_text(short + long)
    assert load_head(train(output=folder, resume=True).head_path).config.sliding_window == window == 32
    assert last_checkpoint(folder) == (4, 4)


def test_a_constant_run_that_is_extended_before_its_decay_is_the_longer_run(target, finished, tmp_path):
    train_until(2, **quick_recipe(target, tmp_path, max_steps=4, **SETTINGS))
    train(output=tmp_path, resume=True, max_steps=6)
    assert logged(tmp_path, "train/loss") == logged(finished, "train/loss")


def test_an_extension_that_has_saved_no_step_can_be_undone(finished, run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="last finished head is in"):
        patch.setattr("drafthead.train.run.generate_text", mock.Mock(side_effect=KeyboardInterrupt))
        train(output=run, resume=True, num_samples=60)
    train(output=run, resume=True, num_samples=24)
    assert last_checkpoint(run) == (6, 6)
    assert_same(weights(run), weights(finished))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_steps": 9, "train.batch_size": 2}, "batch_size changed"),
        ({"num_samples": 30, "data.temperature": 1}, "changed from"),
        ({"num_samples": 20}, "num_samples changed"),
        ({"train.schedule": "cosine"}, "schedule changed .* To extend the run"),
        ({"max_steps": 9}, "no longer holds the optimizer's state.* head.init_from="),
    ],
)
def test_a_refused_extension_leaves_the_run_finished(finished, run, change, cause):
    if "optimizer" in cause:
        shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match=cause):
        train(output=run, resume=True, **change)
    assert all((run / name).read_bytes() == (finished / name).read_bytes() for name in ("run.json", "report.json"))


@pytest.mark.slow
def test_a_timed_run_of_an_earlier_release_is_extended_and_keeps_its_held_out_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored") / "99caffd")
    folder, held_out, fit = tmp_path / "stored/99caffd/run-timed", [], Trainer.fit

    def watched(self, *arguments):
        held_out.append([self.batches.dataset[int(index)]["tokens"] for index in self.batches.held_out])
        return fit(self, *arguments)

    monkeypatch.setattr(Trainer, "fit", watched)
    for _ in range(2):  # A job that starts again repeats its command.
        train("timed.yaml", resume=True, num_samples=12)
        assert last_checkpoint(folder) == (58, 58)  # One more pass over 11 examples, 2 at a time.
    train(output=folder, resume=True, max_steps=61)
    assert last_checkpoint(folder) == (61, 61)
    shutil.rmtree(folder)
    shutil.copytree(STORED / "99caffd/run-timed", folder)
    train(output=folder, resume=True, max_steps=56)
    assert held_out[0] == held_out[1] == held_out[2]
