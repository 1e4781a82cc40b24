"""What commands say on a machine that lacks something."""

import logging
import sys
from pathlib import Path

import pytest

import drafthead.serve
from drafthead.base.errors import UserError, run_command


@pytest.fixture
def error_of(capsys, monkeypatch):
    monkeypatch.setattr(logging, "getLogger", lambda name=None: logging.Logger("unused"))  # commands configure theirs

    def run(command):
        with pytest.raises(SystemExit, match="2"):
            run_command(command)
        return capsys.readouterr().err

    return run


def test_windows_is_sent_to_wsl(error_of, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert "WSL" in error_of(lambda: 0)
        with pytest.raises(UserError, match="WSL"):
            _ = drafthead.serve.Engine


def test_a_path_in_a_home_folder_that_does_not_exist(error_of):
    assert "no such home folder" in error_of(Path("~no-such-user/model").expanduser)
