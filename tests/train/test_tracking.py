"""Where metrics go. W&B itself never starts here: a stand-in records what it would be given."""

import json
import os
from types import SimpleNamespace

import pytest

from drafthead.base.wandb_login import wandb_arguments
from drafthead.heads import UserError
from drafthead.train.recipe import load_recipe
from drafthead.train.tracking import Tracker


@pytest.fixture
def logged_in(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password made-up\n")
    monkeypatch.chdir(tmp_path)


def write_settings(path, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("[default]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items()))


def tracker_for(folder, **settings):
    """A tracker, and the arguments of the W&B runs that it starts."""
    started = []
    accelerator = SimpleNamespace(
        is_main_process=True, init_trackers=lambda _, __, options: started.append(options["wandb"])
    )
    return Tracker(accelerator, load_recipe(None, {"target": "x", "output": folder} | settings), "id"), started


@pytest.mark.parametrize("mode", ["offline", "disabled"])
@pytest.mark.parametrize("file", ["wandb/settings", ".wandb/settings", "home/.config/wandb/settings"])
def test_a_settings_file_keeps_a_logged_in_users_run_local(logged_in, tmp_path, file, mode):
    write_settings(tmp_path / file, mode=mode)
    (arguments,) = tracker_for(tmp_path / "run")[1]
    assert arguments["mode"] == mode


@pytest.mark.parametrize(("variable", "file"), [("WANDB_DIR", "wandb/settings"), ("WANDB_CONFIG_DIR", "settings")])
def test_moved_settings_files_are_found(logged_in, tmp_path, monkeypatch, variable, file):
    monkeypatch.setenv(variable, str(tmp_path / "moved"))
    write_settings(tmp_path / "moved" / file, mode="offline")
    assert wandb_arguments()["mode"] == "offline"


def test_going_online_is_left_to_wandb(logged_in, tmp_path, monkeypatch):
    (arguments,) = tracker_for(tmp_path / "run")[1]
    assert ("mode" in arguments, arguments["resume"]) == (False, "allow")
    write_settings(tmp_path / "wandb/settings", mode="offline")
    monkeypatch.setenv("WANDB_MODE", "online")
    assert "mode" not in wandb_arguments()
    assert wandb_arguments("offline")["mode"] == "offline"


def test_a_login_for_another_server_does_not_count(logged_in, tmp_path, monkeypatch):
    write_settings(tmp_path / "wandb/settings", base_url="https://wandb.invalid")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    assert wandb_arguments()["mode"] == "offline"
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


def test_damaged_metrics_are_dropped_and_the_rest_kept(tmp_path, caplog):
    tracker, _ = tracker_for(tmp_path, **{"wandb.mode": "disabled"})
    lines = [b'\0\0{"step": 1}', b"\xff\xfe}", b'{"loss": 1}', b"[1]", b'{"step": "2"}', b'{"step": 2}', b'{"step": 3}']
    tracker.file.write_bytes(b"\n".join([*lines, b'{"step": 4, "lo']))
    tracker.rewind(2)
    assert [json.loads(line) for line in tracker.file.read_text().splitlines()] == [{"step": 1}, {"step": 2}]
    assert "5 damaged lines" in caplog.text


def test_metrics_that_cannot_be_written_say_how_to_go_on(tmp_path):
    tracker, _ = tracker_for(tmp_path / "gone", **{"wandb.mode": "disabled"})
    with pytest.raises(UserError, match=r"metrics\.jsonl could not be written.*--resume"):
        tracker.log(1, {})
