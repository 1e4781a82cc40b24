"""Where a run's metrics go. No W&B run starts here: stand-ins record how it would be started."""

import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import wandb

from drafthead.heads import UserError
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.tracking import Tracker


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
