"""The warning about a head with low acceptance, and the advice that comes with it."""

import shlex
import subprocess

import pytest
from http_rigs import (
    MODEL,
)
from rigs import engine
from tiny import make_head, random_prompts

from drafthead.serve import SamplingParams
from drafthead.serve.http.metrics import Metrics, RetrainingAdvice
from drafthead.train import cli as train_cli


@pytest.mark.slow
@pytest.mark.parametrize(("recorded", "warns"), [(2.5, True), (1.0, False)])
def test_low_acceptance_is_reported(target, caplog, recorded, warns):
    useless = engine(target, make_head(acceptance_length=recorded), num_speculative_tokens=1)
    metrics = Metrics(useless, MODEL, 1000)
    useless.generate(["a"] * 20, SamplingParams(max_tokens=30, ignore_eos=True))
    metrics.refresh()
    assert ("first drafts were accepted" in caplog.text) == warns


@pytest.mark.slow
def test_lookup_does_not_hide_a_useless_head(target, caplog):
    useless = engine(target, make_head(acceptance_length=1.25), num_speculative_tokens=1, lookup=True)
    metrics = Metrics(useless, MODEL, 1000)
    useless.generate(random_prompts(60, 1, 1), SamplingParams(temperature=0, max_tokens=80, ignore_eos=True))
    metrics.refresh()
    assert useless.stats.acceptance_by_position[0] > 0.1  # This is half of the 20% that 1.25 implies.
    assert "first drafts were accepted" in caplog.text


def test_the_advice_warm_starts_on_the_records_and_keeps_the_old_head(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("my head", "my records", "another terminal"):
        (tmp_path / name).mkdir()
    (weights := tmp_path / "my head/model.safetensors").write_text("old")
    command = str(RetrainingAdvice("org/model", "~/my head", "my records", is_watched=True)).splitlines()[1]
    training, copying = command.split(" && ", 1)
    args = train_cli.build_parser().parse_intermixed_args(shlex.split(training)[1:])
    assert (args.target, args.data) == ("org/model", str(tmp_path / "my records"))
    assert args.words == [f"head.init_from={weights.parent}"]
    run = tmp_path / "another terminal" / args.output
    (run / "head").mkdir(parents=True)
    (run / "head/model.safetensors").write_text("new")
    subprocess.run(copying, shell=True, check=True, cwd=tmp_path / "another terminal")
    assert (weights.read_text(), (run / "previous-head/model.safetensors").read_text()) == ("new", "old")


def test_the_advice_neither_writes_through_links_nor_starts_from_a_misread_head(tmp_path):
    overridden = str(RetrainingAdvice("org/model", str(tmp_path), is_watched=True, is_overridden=True))
    assert "init_from" not in overridden and "cp -R" not in overridden and "without --taps" in overridden
    (tmp_path / "blob").write_text("")
    (tmp_path / "model.safetensors").symlink_to("blob")
    assert "cp -R" not in str(RetrainingAdvice("org/model", str(tmp_path), is_watched=True))
