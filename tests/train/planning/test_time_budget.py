"""Runs that are timed, on a fake clock that only steps, replies and the evaluation advance."""

import json
import os
import re
import shutil
import signal
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tiny import make_head, quick_recipe

from drafthead.heads import UserError, load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.train import export, progress, run, train
from drafthead.train.fitting import loop
from drafthead.train.fitting.loop import Trainer
from drafthead.train.planning import schedule, timing
from drafthead.train.planning.dry_run import describe
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.teacher.engine_model import EngineGenerator

BUDGET = 600


@pytest.fixture
def clock(monkeypatch):
    """A step takes `step_seconds(step)`, a reply `reply_seconds`, and the evaluation all the time that it is given."""
    clock = SimpleNamespace(now=1.0, step_seconds=lambda step: 10.0, reply_seconds=1.0, replies=0)
    time = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    for module in (schedule, timing, progress, export, loop, run):
        monkeypatch.setattr(module, "time", time)
    update, generate, evaluate = Trainer.update, EngineGenerator.add, export.evaluate

    def slow_update(self, indices, rate_share, step=0):
        lengths = self.batches.lengths
        clock.now += clock.step_seconds(step) * lengths[indices].sum() / (4 * lengths.mean())
        return update(self, indices, rate_share, step)

    def slow_generate(self, *args):
        clock.now += clock.reply_seconds
        clock.replies += 1
        generate(self, *args)

    def slow_evaluate(*args, time_limit, **options):
        clock.evaluation_began = clock.now
        clock.now += time_limit or 0
        return evaluate(*args, **options)

    monkeypatch.setattr(Trainer, "update", slow_update)
    monkeypatch.setattr(EngineGenerator, "add", slow_generate)
    monkeypatch.setattr(export, "evaluate", slow_evaluate)
    monkeypatch.setattr(timing.TargetTimes, "evaluation", lambda _, prompts: 60.0 * prompts)
    return clock


def timed(target, folder, **more):
    return quick_recipe(target, folder, num_samples=None, max_steps=None, time="10m") | more


def stored_plan(folder):
    return json.loads((folder / "plan.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("later_step", [10.0, 20.0, 6.0])
def test_training_ends_when_the_evaluation_is_due(target, tmp_path, clock, later_step):
    clock.step_seconds = lambda step: 10.0 if step < 14 else later_step
    result = train(**timed(target, tmp_path))
    plan = stored_plan(tmp_path)
    assert clock.evaluation_began == pytest.approx(BUDGET - 40, abs=0.05 * BUDGET)
    assert clock.now == pytest.approx(BUDGET, abs=2)
    # Each sample takes a prompt and a reply, and a quarter of a step in each of two epochs.
    assert plan["num_samples"] == pytest.approx(548 / (2 + 2 * 10 / 4 * (1 + loop.CURVE_SHARE)), abs=2)
    assert clock.replies == 2 * plan["num_samples"]  # The timed samples are not generated again.
    assert (len(plan["steps"]) == 3) == (later_step == 10)  # The total changes again only if the speed does.
    assert result.report.learning.points[-1].step == plan["steps"][-1][1]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [None, 90], ids=["self-prompted", "a small file"])
def test_slow_generation_leaves_the_steps_most_of_the_time(target, tmp_path, clock, caplog, rows):
    (tmp_path / "rows.txt").write_text("\n".join(f"row {number}" for number in range(rows or 0)))
    clock.reply_seconds, clock.step_seconds = 10.0, lambda step: 20.0
    with caplog.at_level("INFO", "drafthead"):
        train(**timed(target, tmp_path / "run", data=rows and str(tmp_path / "rows.txt")))
    spent = json.loads((tmp_path / "run/time.json").read_text())
    assert spent["total_seconds"] == pytest.approx(BUDGET, abs=2)
    assert spent["seconds"]["text"] == clock.replies * 10 > 0.2 * BUDGET
    assert spent["seconds"]["optimizer_steps"] > 0.5 * BUDGET
    assert re.search(r"Time spent: .* optimizer steps [56]\d%", caplog.text)


def test_an_evaluation_that_would_crowd_out_training_is_left_to_eval_head(target, tmp_path, clock, monkeypatch):
    monkeypatch.setattr(timing.TargetTimes, "shortest_evaluation", 0.5 * BUDGET)
    monkeypatch.setattr(export, "evaluate", None)
    clock.reply_seconds, clock.step_seconds = 20.0, lambda step: 60.0
    report = train(**timed(target, tmp_path)).report
    assert clock.now == pytest.approx(BUDGET, rel=0.08)
    assert "eval-head" in str(report) and "has not been run in the engine" in report.verdict


def test_replies_that_an_interrupted_timing_made_are_kept_and_do_not_seem_free(target, tmp_path, clock, monkeypatch):
    clock.reply_seconds, clock.step_seconds = 10.0, lambda step: 60.0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=r"replies so far are kept.*--resume"):
        patch.setattr(schedule, "time_target", mock.Mock(side_effect=KeyboardInterrupt))
        train(**timed(target, tmp_path))
    resumed_at = clock.now
    train(**timed(target, tmp_path), resume=True)
    assert clock.replies == 2 * stored_plan(tmp_path)["num_samples"]
    assert clock.now - resumed_at == pytest.approx(BUDGET, abs=2)


def test_a_run_too_small_for_an_estimate_still_counts_its_evaluation(target, tmp_path, clock, monkeypatch, capsys):
    monkeypatch.setattr(export, "evaluate", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt, match="The head is saved"):
        train(**quick_recipe(target, tmp_path, num_samples=4, max_steps=1))
    assert "Evaluating (about 60 seconds to go)" in capsys.readouterr().err


def test_the_time_per_sample_is_that_of_full_batches(monkeypatch):
    """A round costs 1 s and 0.1 s per reply, and a sample costs 2 s besides."""
    now = SimpleNamespace(monotonic=lambda: now.seconds, seconds=0.0)
    monkeypatch.setattr(timing, "time", now)

    def generate(prompts, seeds, limits, **_):
        now.seconds += limits[0] * (1 + 0.1 * len(prompts))

    def seconds_each(lengths):
        return 2 + (max(lengths) + 0.1 * sum(lengths)) / len(lengths)

    lengths = [10, 20, 30, 100]
    converted = timing._seconds_in_full_batches(generate, [lengths], seconds_each(lengths), 4, 64)
    assert converted == pytest.approx(seconds_each(lengths * 16))


def test_the_estimate_follows_each_stage_as_it_goes(monkeypatch):
    def seconds_left(stage, elapsed):
        monkeypatch.setattr(stage, "_time", lambda: stage.start_t + elapsed)
        return stage._seconds_left(stage.clock)

    with progress.showing_progress(0):
        progress.expect({"text": 100, "training": 1000, "evaluation": 10})
        with progress.stage("Generating", 8, "text", phase="text") as shown:
            shown.update(4)  # Short prompts come first, so their count says little.
            assert seconds_left(shown, 10) == 1100
            assert seconds_left(shown, 100) == 1010
            shown.has_reached(0.5)
            assert seconds_left(shown, 100) == 1110
        with progress.stage("Training", 1000, "step", phase="training") as shown:
            shown.n = 20
            assert seconds_left(shown, 40) == pytest.approx(2 * 980, rel=0.1)


@pytest.mark.slow
def test_a_resumed_run_follows_the_plan_whatever_its_speed(target, tmp_path, clock):
    def step_seconds(step):
        if step == 21:
            shutil.copytree(tmp_path / "whole", tmp_path / "cut")
        return 10.0

    clock.step_seconds = step_seconds
    whole = train(**timed(target, tmp_path / "whole", **{"train.save_every": 5}))
    clock.step_seconds, clock.replies = lambda step: 100.0, 0
    cut = train(**timed(target, tmp_path / "cut", **{"train.save_every": 5}), resume=True)
    assert (clock.replies, stored_plan(tmp_path / "cut")) == (0, stored_plan(tmp_path / "whole"))
    torch.testing.assert_close(*(load_head(each.head_path).state_dict() for each in (cut, whole)), atol=0, rtol=0)
    assert cut.report.learning.points == whole.report.learning.points
    with pytest.raises(UserError, match="time changed"):
        train(**timed(target, tmp_path / "cut", time="11m"), resume=True)
    steps = cut.report.learning.points[-1].step + 1  # What the budget chose stays, although the budget itself goes.
    assert train(output=tmp_path / "cut", resume=True, max_steps=steps).report.learning.points[-1].step == steps
    assert clock.replies == 0


@pytest.mark.slow
def test_a_run_stopped_before_its_steps_were_timed_plans_them_when_it_resumes(target, tmp_path, clock):
    (tmp_path / "few.txt").write_text("one\ntwo\nthree\nfour\nfive")
    settings = timed(target, tmp_path / "run", data=str(tmp_path / "few.txt"))
    clock.step_seconds = lambda step: (step == 2 and os.kill(os.getpid(), signal.SIGINT)) or 25.0
    with pytest.raises(KeyboardInterrupt):
        train(**settings)
    assert train(**settings, resume=True).report.learning.points[-1].step == pytest.approx(3 + 538 / 25, abs=2)


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("20m", 1200), ("2h", 7200), ("1h 30M", 5400), (45, 45)])
def test_times_are_read_as_people_write_them(text, seconds):
    recipe = load_recipe("demo", {"time": text})
    assert (recipe.time, recipe.data.num_samples) == (seconds, None)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({"time": "20"}, "with a unit"), ({"time": "0s"}, "time cannot be"), ({"time": "1m", "max_steps": 3}, "Drop one")],
)
def test_bad_times_are_refused(overrides, cause):
    with pytest.raises(UserError, match=cause):
        load_recipe("demo", overrides)


def test_a_dry_run_counts_the_work_and_leaves_the_timing_to_the_run(target):
    def described(**overrides):
        return describe(make_plan(load_recipe(None, {"target": target} | overrides)))

    assert "1024 samples and train for about 192 steps" in described(num_samples=1024)
    assert "--time 20m" in described(num_samples=10 * 2**20)
    assert "about 20 minutes" in described(time="20m")


@pytest.mark.slow
@pytest.mark.parametrize("shard_target", [False, True], ids=["engine", "transformers"])
def test_a_run_measures_its_estimate_without_changing_the_head(
    target, tmp_path, clock, monkeypatch, caplog, shard_target
):
    settings = {"num_samples": 16, "data.shard_size": 16, "train.shard_target": shard_target}
    unmeasured = train(**quick_recipe(target, tmp_path / "unmeasured", **settings))
    monkeypatch.setattr(schedule, "MIN_SAMPLES_TO_ESTIMATE", 16)
    clock.step_seconds, clock.replies = lambda step: 600.0, 0
    with caplog.at_level("INFO", "drafthead"):
        measured = train(**quick_recipe(target, tmp_path / "measured", **settings))
    minutes = re.search(r"Expected time: .* for 16 samples, (\d+) minutes for about 6 steps", caplog.text)[1]
    assert int(minutes) == pytest.approx(60, abs=3)
    assert "--time 20m" in caplog.text
    assert clock.replies == (0 if shard_target else 2 * 16)
    heads = (load_head(each.head_path).state_dict() for each in (measured, unmeasured))
    torch.testing.assert_close(*heads, atol=0, rtol=0)


@pytest.mark.slow
def test_a_block_head_warm_starts_on_a_budget_and_resumes_with_the_same_anchors(target, tmp_path, clock):
    save_head(make_head("dspark", draft_vocab_size=20), tmp_path / "old")
    (tmp_path / "few.txt").write_text("one\ntwo\nthree\nfour\nfive")
    more = {"head.init_from": str(tmp_path / "old"), "train.num_anchors": 3, "train.save_every": 10}
    more |= {"data": str(tmp_path / "few.txt")}

    def step_seconds(step):
        if step == 11:
            shutil.copytree(tmp_path / "whole", tmp_path / "cut")
        return 35.0

    clock.step_seconds = step_seconds
    whole = load_head(train(**timed(target, tmp_path / "whole", **more)).head_path)
    clock.step_seconds = lambda step: 1.0
    cut = load_head(train(**timed(target, tmp_path / "cut", **more), resume=True).head_path)
    assert whole.config.head_type == "dspark" and len(whole.token_ids) > 20
    torch.testing.assert_close(cut.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_short_budget_fills_in_only_the_keys_that_nobody_set(target):
    def settings(**overrides):
        train = make_plan(load_recipe(None, {"target": target} | overrides)).recipe.train
        return train.batch_size, train.muon_learning_rate

    assert settings() == settings(time="2h") == (16, 0.003)
    assert settings(time="5m") == (8, 0.004)
    assert settings(time="5m", train={"batch_size": 16}) == (16, 0.004)


def test_only_a_short_budget_shortens_the_texts(target):
    def reply_limit(**overrides):
        return make_plan(load_recipe(None, {"target": target} | overrides)).recipe.data.max_new_tokens

    assert (reply_limit(time="5m"), reply_limit(time="2h"), reply_limit(size="compact")) == (112, 512, 512)


@pytest.mark.parametrize(("step_seconds", "warns"), [(40.0, True), (2.0, False)])
def test_a_shape_that_leaves_few_steps_is_named_before_any_training(
    target, tmp_path, clock, monkeypatch, caplog, step_seconds, warns
):
    clock.step_seconds = lambda step: step_seconds
    monkeypatch.setattr(run, "generate_text", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(**timed(target, tmp_path, head_type="dflash", num_samples=8), **{"head.num_layers": 2})
    advice = re.search(r"only about 1\d steps.* --time 16\dm or more, or leave out head.num_layers", caplog.text)
    assert bool(advice) == ("leaves only about" in caplog.text) == warns
