"""What release 99caffd stored still opens. That release wrote stored/99caffd, which is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from paths import STORED
from tiny import quick_recipe

from drafthead.base.files import remove
from drafthead.heads import load_head
from drafthead.serve import Engine, Report, SamplingParams
from drafthead.train import train
from drafthead.train.data import corpus
from drafthead.train.run import recipe_to_resume

REPLIES = [json.loads(line) for line in (STORED / "99caffd/replies.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(STORED / "target", tmp_path / "target")
    monkeypatch.chdir(shutil.copytree(STORED / "99caffd", tmp_path / "99caffd"))


def tokens_for(reply, engine):
    return engine.generate(reply["prompt"], SamplingParams(**reply["params"]))[0].token_ids


@pytest.mark.parametrize("reply", REPLIES, ids=lambda reply: f"{reply['options']}-{reply['params']['temperature']}")
def test_a_program_gets_the_same_tokens(reply):
    assert tokens_for(reply, Engine("../target", device="cpu", **reply["options"])) == reply["token_ids"]


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa", "dflash", "dspark"])
def test_every_kind_of_head_passes_its_self_check_and_drafts(kind, caplog):
    engine = Engine(head=f"heads/{kind}", device="cpu", lookup=False, num_speculative_tokens=3)
    assert tokens_for(REPLIES[0], engine) == REPLIES[0]["token_ids"]
    assert (engine.head_config.head_type, engine.stats.drafts > 0) == (kind, True)
    assert "other weights" not in caplog.text


def test_an_interrupted_run_ends_with_the_weights_of_an_uninterrupted_one(monkeypatch):
    monkeypatch.setattr(corpus, "save_shard", None)  # The run must find its stored text.
    run = train("plain.yaml", resume=True)
    assert run.report.passed
    resumed, uninterrupted = (load_head(path).state_dict() for path in (run.head_path, "heads/eagle3"))
    torch.testing.assert_close(resumed, uninterrupted, atol=1e-4, rtol=0)


def test_an_interrupted_timed_run_finishes_its_plan(monkeypatch):
    monkeypatch.setattr(corpus, "save_shard", None)
    report = train("timed.yaml", resume=True).report
    assert report.passed
    assert report.learning.points[-1].step == 54


def test_records_train_a_head():
    run = train(**quick_recipe("../target", "from-records", data="records", num_samples=None, **{"data.holdout": 1}))
    facts = load_head(run.head_path).facts
    assert (facts["Examples"].split(",")[0], facts["Held-out examples"]) == ("3", "1")


def test_a_report_opens():
    report = Report.load("report.json")
    assert (report.passed, report.identical, report.learning.points[-1].step) == (True, 1, 4)
    report.save_json(Path("again.json"))
    assert Report.load("again.json") == report


@pytest.mark.parametrize(("stored", "resumed"), [(128, None), (8, 8)])
def test_a_timed_run_stopped_in_its_first_batch_still_lets_the_time_choose_the_samples(stored, resumed):
    """That release stored the size of the first batch, 128, as data.num_samples until it had timed that batch."""
    for name in ("plan.json", "checkpoints", "data", "metrics.jsonl"):
        remove(Path("run-timed", name))
    run = json.loads(Path("run-timed/run.json").read_text())
    run["settings"]["data.num_samples"] = stored
    Path("run-timed/run.json").write_text(json.dumps(run))
    assert recipe_to_resume(None, {"output": "run-timed"}).data.num_samples == resumed
