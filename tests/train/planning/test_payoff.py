"""train-head's warning that a head cannot pay."""

import functools
import json
import random

import pytest
from tiny import quick_recipe
from work_clock import use_work_clock

from drafthead.serve.options import EngineOptions
from drafthead.train import run, train
from drafthead.train.planning import payoff

WARNING = "a head is unlikely to pay"


class Reached(Exception):
    """The run got as far as this test needs."""


def text(length, seed):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz0123456789", k=length))


@pytest.fixture
def run_until(target, tmp_path, monkeypatch, caplog):
    """Return a function that runs on these pairs of prompt and reply until a step begins, and returns the log."""
    use_work_clock(monkeypatch)
    monkeypatch.setattr(payoff, "SWEEPS", 1)
    monkeypatch.setattr(payoff, "EngineOptions", functools.partial(EngineOptions, enforce_eager=True))

    def reached(*_):
        raise Reached

    def start(step, pairs, **settings):
        data = tmp_path / "rows.jsonl"
        roles = ("user", "assistant")
        rows = [{"messages": [{"role": role, "content": said} for role, said in zip(roles, pair)]} for pair in pairs]
        data.write_text("\n".join(map(json.dumps, rows)))
        monkeypatch.setattr(run, step, reached)
        settings = {"data": str(data), "num_samples": len(pairs), "data.regenerate": False} | settings
        with pytest.raises(Reached):
            train(**quick_recipe(target, tmp_path / "run", **settings))
        return caplog.text

    return start


@pytest.mark.slow
def test_long_prompts_with_short_answers_are_warned_of_before_the_text_is_made(run_until):
    log = run_until("generate_text", [(text(200, row), "ab"[row % 2]) for row in range(64)])
    assert WARNING in log
    assert "Do not speculate" in log
    assert "rows.jsonl --forecast" in log


def test_replies_that_lookup_drafts_are_warned_of_before_training(run_until):
    log = run_until("starting_head", [(text(8, row), text(60, -1)) for row in range(8)])
    assert "Use lookup alone" in log


@pytest.mark.parametrize(
    ("prompt_length", "settings"),
    [(40, {}), (200, {"data.regenerate": True, "data.max_new_tokens": 2})],
    ids=["chat", "replies that the recipe cuts off"],
)
def test_other_traffic_gets_no_warning_and_times_nothing(run_until, monkeypatch, prompt_length, settings):
    monkeypatch.delattr(payoff, "Forecaster")
    pairs = [(text(prompt_length, row), text(40, 100 + row)) for row in range(8)]
    assert WARNING not in run_until("starting_head", pairs, **settings)
