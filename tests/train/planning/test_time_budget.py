"""Runs with --time, on a clock that only steps and replies advance."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from tiny import make_head, quick_recipe

from drafthead.heads import UserError, load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.train import export as ending
from drafthead.train import run, train
from drafthead.train.data.journal import Journal
from drafthead.train.durations import in_words
from drafthead.train.fitting import loop
from drafthead.train.fitting.loop import Trainer
from drafthead.train.planning import schedule as budget
from drafthead.train.planning.dry_run import describe
from drafthead.train.planning.plan import Plan
from drafthead.train.recipe import load_recipe

BUDGET, A_REPLY = 600, 1.0


@pytest.fixture
def clock(monkeypatch):
    """A step takes `a_step(step)` seconds. The evaluation takes what it is allowed."""
    clock = SimpleNamespace(now=1.0, a_step=lambda step: 10.0, replies=0)
    time = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    for module in (budget, ending, loop, run):
        monkeypatch.setattr(module, "time", time)
    update, record, evaluate = Trainer.update, Journal._record, ending.evaluate

    def slow_update(self, indices, rate_share, step):
        clock.now += clock.a_step(step) * self.batches.lengths[indices].sum() / (4 * self.batches.lengths.mean())
        return update(self, indices, rate_share, step)

    def slow_record(*args):
        clock.now, clock.replies = clock.now + A_REPLY, clock.replies + 1
        record(*args)

    def slow_evaluate(*args, time_limit, **options):
        clock.now += time_limit
        return evaluate(*args, **options)

    monkeypatch.setattr(Trainer, "update", slow_update)
    monkeypatch.setattr(Journal, "_record", slow_record)
    monkeypatch.setattr(ending, "evaluate", slow_evaluate)
    timetable = Plan.timetable
    guess = {"samples": 20, "steps": 100, "training": 500.0, "evaluation": 60.0}  # half the true time a step
    monkeypatch.setattr(Plan, "timetable", lambda *args: timetable(*args)._replace(**guess))
    return clock


def timed(target, folder, **more):
    return quick_recipe(target, folder, num_samples=None, max_steps=None, time="10m") | more


def stored_plan(folder):
    return json.loads((folder / "plan.json").read_text())


@pytest.mark.parametrize("later_step", [10.0, 20.0, 6.0])
def test_training_ends_when_the_evaluation_is_due(target, tmp_path, clock, later_step):
    clock.a_step = lambda step: 10.0 if step < 14 else later_step
    ended = []
    evaluate = ending.evaluate
    ending.evaluate = lambda *args, **options: ended.append(clock.now) or evaluate(*args, **options)
    result = train(**timed(target, tmp_path))
    plan = stored_plan(tmp_path)
    assert ended[0] == pytest.approx(BUDGET - 60, abs=0.05 * BUDGET)
    assert clock.now == pytest.approx(BUDGET, abs=2)
    assert plan["num_samples"] == int(538 / (2 * A_REPLY + 3 * 5 / 4))  # a prompt and a reply, and three epochs
    assert clock.replies == 2 * plan["num_samples"]  # the pilot's are not written again
    assert (len(plan["steps"]) == 2) == (later_step == 10)
    assert result.report.learning.points[-1].step == plan["steps"][-1][1]


def test_a_resumed_run_follows_the_plan_whatever_its_speed(target, tmp_path, clock):
    def a_step(step):
        if step == 21:
            shutil.copytree(tmp_path / "whole", tmp_path / "cut")
        return 10.0

    clock.a_step = a_step
    whole = train(**timed(target, tmp_path / "whole", **{"train.save_every": 5}))
    clock.a_step, clock.replies = lambda step: 100.0, 0
    cut = train(**timed(target, tmp_path / "cut", **{"train.save_every": 5}), resume=True)
    assert (clock.replies, stored_plan(tmp_path / "cut")) == (0, stored_plan(tmp_path / "whole"))
    torch.testing.assert_close(*(load_head(each.head_path).state_dict() for each in (cut, whole)), atol=0, rtol=0)
    assert cut.report.learning == whole.report.learning
    with pytest.raises(UserError, match="time changed"):
        train(**timed(target, tmp_path / "cut", time="11m"), resume=True)


def test_a_run_stopped_before_its_steps_were_timed_plans_them_when_it_resumes(target, tmp_path, clock):
    (tmp_path / "few.txt").write_text("one\ntwo\nthree\nfour\nfive")
    settings = timed(target, tmp_path / "run", data=str(tmp_path / "few.txt"))
    clock.a_step = lambda step: (step == 2 and os.kill(os.getpid(), signal.SIGINT)) or 25.0
    with pytest.raises(KeyboardInterrupt):
        train(**settings)
    assert train(**settings, resume=True).report.learning.points[-1].step == pytest.approx(3 + 500 / 25, abs=2)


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


def test_a_dry_run_says_how_long_and_a_budget_fills_its_time(target):
    def plan(**overrides):
        return Plan(load_recipe(None, {"target": target} | overrides))

    small, large = plan(num_samples=1024).timetable(), plan(num_samples=10 * 2**20).timetable()
    assert large.steps == 10 * 1024 * small.steps
    assert large.training >= 10 * 1024 * small.training
    assert f"Expected time: about {in_words(large.seconds)}" in (text := describe(plan(num_samples=10 * 2**20)))
    assert "--time 20m" in text
    timetable = plan(time="20m").timetable()
    assert timetable.seconds == pytest.approx(1200, rel=0.01)
    assert timetable.steps * 8 / timetable.samples == pytest.approx(3, rel=0.05)


def test_a_block_head_warm_starts_on_a_budget_and_resumes_with_the_same_anchors(target, tmp_path, clock):
    save_head(make_head("dspark", draft_vocab_size=20), tmp_path / "old")
    (tmp_path / "few.txt").write_text("one\ntwo\nthree\nfour\nfive")
    more = {"head.init_from": str(tmp_path / "old"), "train.num_anchors": 3, "train.save_every": 10}
    more |= {"data": str(tmp_path / "few.txt")}

    def a_step(step):
        if step == 11:
            shutil.copytree(tmp_path / "whole", tmp_path / "cut")
        return 35.0

    clock.a_step = a_step
    whole = load_head(train(**timed(target, tmp_path / "whole", **more)).head_path)
    clock.a_step = lambda step: 1.0
    cut = load_head(train(**timed(target, tmp_path / "cut", **more), resume=True).head_path)
    assert whole.config.head_type == "dspark" and len(whole.token_ids) > 20
    torch.testing.assert_close(cut.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_short_budget_fills_in_only_the_keys_that_nobody_set(target):
    def settings(**overrides):
        train = Plan(load_recipe(None, {"target": target} | overrides)).recipe.train
        return train.batch_size, train.muon_learning_rate

    assert settings() == settings(time="2h") == (16, 0.003)
    assert settings(time="5m") == (8, 0.008)
    assert settings(time="5m", train={"batch_size": 16}) == (16, 0.008)
