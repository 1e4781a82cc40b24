"""What the learning curve advises, and that a run too small to tell gets no advice that may be wrong."""

import sys

import pytest
from tiny import quick_recipe

from drafthead.serve.evaluation import CurvePoint
from drafthead.train import cli, train
from drafthead.train.advice import Learning
from drafthead.train.export import _gated
from drafthead.train.recipe import Recipe

OVERFITTING = (1, 1.4, 1.45), (1, 1.6, 2.0)
RISING = (1, 1.3, 1.45), (1, 1.32, 1.5)
LEVEL = (1, 1.44, 1.45), (1, 1.45, 1.5)
WARM = {"head": {"init_from": "runs/a/head"}}
TOO_SMALL = "too small to tell"


def verdict(curve, steps=400, steps_per_epoch=100, held_out_examples=32, margin=0.1, **recipe):
    points = list(map(CurvePoint, (0, steps // 2, steps), *curve))
    return Learning(points, steps_per_epoch, held_out_examples, margin).verdict(Recipe(target="t", **recipe), 500)


@pytest.mark.parametrize(
    ("curve", "run", "words"),
    [
        (OVERFITTING, {}, "train-head --output runs/t-eagle3 --resume --num-samples 1000"),
        (OVERFITTING, {"data": {"path": "log.jsonl"}}, "--data has more rows after the first 500"),
        (OVERFITTING, {"data": {"path": "log.jsonl", "num_samples": 9}}, "--resume --num-samples"),
        (OVERFITTING, {"steps": 4, "steps_per_epoch": 1}, "a new head needs hundreds"),
        (OVERFITTING, {"steps": 4, "steps_per_epoch": 1} | WARM, TOO_SMALL),
        (OVERFITTING, {"held_out_examples": 3}, TOO_SMALL),
        (OVERFITTING, {"margin": 0.5}, TOO_SMALL),
        (OVERFITTING, {"margin": None}, TOO_SMALL),  # Earlier releases did not store it.
        (OVERFITTING, {"steps_per_epoch": 1000, "margin": 0.05}, "More steps"),  # It has not used up its data.
        (RISING, {}, "--resume --max-steps 800"),
        (RISING, {"time": 60}, "--resume --max-steps 800"),
        (RISING, {"margin": 0.4}, TOO_SMALL),
        (LEVEL, {}, "enough"),
        (LEVEL, {"steps": 60, "steps_per_epoch": 20}, TOO_SMALL),
        (((1.5, 2.0, 2.01), (1.9, 2.4, 2.42)), WARM, "enough"),  # The two sets of rows differed from the start.
        (((1, 1, 1), (1, 1, 1.01)), {}, "almost nothing"),
    ],
)
def test_the_curves_advice(curve, run, words):
    assert words in verdict(curve, **run)


@pytest.mark.slow
def test_the_minimum_gain_sets_the_exit_status_of_a_run_and_of_its_resumption(target, tmp_path, monkeypatch):
    report = train(**quick_recipe(target, tmp_path, **{"eval.min_gain": 99})).report
    assert report.verdict.startswith("FAILED: below the minimum gain. The head gives")
    assert report.learning.verdict.startswith("More steps would help: a new head needs hundreds")
    assert report.advice == []
    for override, status in (([], 1), (["eval.min_gain=0"], 0)):
        monkeypatch.setattr(sys, "argv", ["train-head", "--output", str(tmp_path), "--resume", *override])
        assert cli._run(cli.build_parser().parse_command()) == status
    assert not _gated(Recipe(target="t", eval={"min_gain": 0}), report).is_failure
    assert _gated(Recipe(target="t", eval={"min_gain": 0}, data={"path": "one-row.jsonl"}), report).is_failure
