"""Where a run's metrics go, and what W&B gets. W&B is either a stand-in or offline."""

import contextlib
import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import wandb
from paths import STORED

from drafthead.heads import UserError
from drafthead.serve import Report
from drafthead.serve.evaluation.results import Findings
from drafthead.serve.evaluation.tracking import log_in_new_run
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.tracking import Tracker

SECRET = "my-diagnosis-is"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return a function that starts a tracker in an empty home folder, and returns the arguments of wandb.init."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(wandb, "init", mock.Mock())

    def start(**settings):
        wandb.teardown()  # W&B reads its settings only once per process
        tracker_for(tmp_path / "run", **settings)
        return wandb.init.call_args.kwargs

    yield start
    wandb.teardown()


@pytest.fixture
def logged_in(monkeypatch):
    monkeypatch.setattr(wandb, "login", mock.create_autospec(wandb.login, return_value=True))


def write_settings(path, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[default]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items()))


def tracker_for(folder, **settings):
    recipe = load_recipe(None, {"target": "x", "output": folder} | settings)
    return Tracker(SimpleNamespace(is_main_process=True), recipe, "id")


@pytest.mark.parametrize("mode", ["offline", "disabled"])
@pytest.mark.parametrize("file", ["wandb/settings", ".wandb/settings", "home/.config/wandb/settings"])
def test_a_settings_file_keeps_a_logged_in_users_run_local(start, logged_in, tmp_path, file, mode):
    write_settings(tmp_path / file, mode=mode)
    assert start()["mode"] == mode


@pytest.mark.parametrize(("variable", "file"), [("WANDB_DIR", "wandb/settings"), ("WANDB_CONFIG_DIR", "settings")])
def test_moved_settings_files_are_found(start, logged_in, tmp_path, monkeypatch, variable, file):
    monkeypatch.setenv(variable, str(tmp_path / "moved"))
    write_settings(tmp_path / "moved" / file, mode="offline")
    assert start()["mode"] == "offline"


def test_going_online_is_left_to_wandb(start, logged_in, tmp_path, monkeypatch):
    arguments = start()
    assert ("mode" in arguments, arguments["resume"]) == (False, "allow")
    wandb.login.assert_called_once_with(prompt=False, verify=False)
    write_settings(tmp_path / "wandb/settings", mode="offline")
    monkeypatch.setenv("WANDB_MODE", "online")
    assert "mode" not in start()
    assert start(**{"wandb.mode": "offline"})["mode"] == "offline"


def test_without_a_login_for_the_configured_server_nothing_is_sent(start, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text(f"machine other.invalid login user password {'0' * 40}\n")
    write_settings(tmp_path / "wandb/settings", base_url="https://wandb.invalid")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    assert start()["mode"] == "offline"
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


def test_damaged_metrics_are_dropped_and_the_rest_kept(tmp_path, caplog):
    tracker = tracker_for(tmp_path, **{"wandb.mode": "disabled"})
    lines = [b'\0\0{"step": 1}', b"\xff\xfe}", b'{"loss": 1}', b"[1]", b'{"step": "2"}', b'{"step": 2}', b'{"step": 3}']
    tracker.file.write_bytes(b"\n".join([*lines, b'{"step": 4, "lo']))
    tracker.rewind(2)
    assert [json.loads(line) for line in tracker.file.read_text().splitlines()] == [{"step": 1}, {"step": 2}]
    assert "5 damaged lines" in caplog.text


def test_metrics_that_cannot_be_written_say_how_to_go_on(tmp_path):
    tracker = tracker_for(tmp_path / "gone", **{"wandb.mode": "disabled"})
    with pytest.raises(UserError, match=r"metrics\.jsonl could not be written.*--resume"):
        tracker.log(1, {})


@pytest.mark.parametrize(("error", "exit_code"), [(None, 0), (UserError("diverged"), 1), (KeyboardInterrupt(), 255)])
def test_a_run_ends_as_the_training_did(start, tmp_path, error, exit_code):
    with contextlib.suppress(UserError, KeyboardInterrupt), tracker_for(tmp_path):
        if error:
            raise error
    wandb.init.return_value.finish.assert_called_once_with(exit_code=exit_code)


def test_a_failed_evaluation_fails_the_run(start, tmp_path):
    with tracker_for(tmp_path) as tracker:
        tracker.log_report(1, replace(private_report(), findings=Findings(problems=["nothing was compared."])))
    wandb.init.return_value.finish.assert_called_once_with(exit_code=1)


def private_report():
    report = Report.load(STORED / "99caffd/report.json")
    labels = {"id": SECRET, "category": SECRET, "question": SECRET}
    replies = [replace(reply, pieces=[SECRET], **labels) for reply in report.replies]
    prompts = [replace(prompt, **labels) for prompt in report.acceptance.prompts]
    return replace(
        report,
        setup=replace(report.setup, prompt_source=SECRET),
        performance=replace(report.performance, replies=replies),
        acceptance=replace(report.acceptance, prompts=prompts),
    )


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Keep all files of real offline runs in `tmp_path`."""
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["train-head", f"data.self_prompt_openers=[{SECRET}]"])
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.mark.parametrize("text", [False, True])
def test_wandb_gets_text_only_on_request(offline, tmp_path, monkeypatch, text):
    monkeypatch.setenv("WANDB_CONSOLE", "wrap")
    settings = {
        "data": f"{SECRET}.jsonl",
        "data.self_prompt_openers": [SECRET],
        "data.chat_template_kwargs": {SECRET: 1, "system": SECRET},
        "data.endpoint": "http://me:hunter2@127.0.0.1:1",
        "eval.prompts": SECRET,
        "wandb.text": text,
    }
    with tracker_for(tmp_path, **settings) as tracker:
        print(SECRET)
        tracker.log_report(1, private_report())
    log_in_new_run("tests", private_report(), text)
    wandb.teardown()
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert all(name in stored for name in (b"unroll_steps", b"eagle3", b"eval/prompts"))
    assert (SECRET.encode() in stored, b"eval/report" in stored, b"hunter2" in stored) == (text, text, False)
    if text:
        assert [run.stat().st_mode & 0o077 for run in tmp_path.glob("wandb/offline-run-*")] == [0, 0]


def test_the_callers_run_gets_every_step_and_stays_open(offline, tmp_path):
    with wandb.init(config={"train.learning_rate": 0.5}) as mine:
        mine.log({"mine": 1}, step=100)
        for loss in (3.0, 2.0):
            with contextlib.suppress(UserError), tracker_for(tmp_path, **{"train.batch_size": int(loss)}) as tracker:
                tracker.log(1, {"train/loss": loss})
                raise UserError("diverged")
        log_in_new_run("tests", private_report(), with_text=False)
        assert wandb.run is mine
        assert (mine.summary["train/loss"], mine.summary["train/step"]) == (2, 1)
        assert (mine.config["train.learning_rate"], mine.config["drafthead"]["train"]["batch_size"]) == (0.5, 2)
