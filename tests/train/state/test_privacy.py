"""Whatever a run derives from the user's text is for its owner alone."""

import os
from pathlib import Path

import pytest
from tiny import quick_recipe
from training_runs import after_step

from drafthead.heads import UserError
from drafthead.train import train
from drafthead.train.data import corpus
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.state.privacy import is_private, make_private_folder


@pytest.fixture(autouse=True)
def permissive_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def open_to_others(*folders):
    return [path for folder in folders for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


def test_a_run_on_the_users_text_is_private_from_its_start(target, tmp_path, monkeypatch):
    run, cache, modes = tmp_path / "run", tmp_path / "shared-cache", []
    run.mkdir()
    (tmp_path / "log.txt").write_text("one\ntwo\nthree")

    def look(*_):
        modes.extend(folder.stat().st_mode & 0o777 for folder in (run, *cache.iterdir()))

    save = corpus.save_shard
    monkeypatch.setattr(corpus, "save_shard", lambda *args: (look(), save(*args)))
    after_step(monkeypatch, 1, look)
    train(**quick_recipe(target, run, data=str(tmp_path / "log.txt"), max_steps=1, **{"data.cache_dir": str(cache)}))
    assert modes == [0o700] * 4
    assert (run / "head/model.safetensors").exists()
    assert open_to_others(run, *cache.iterdir()) == []


def test_which_runs_are_private(tmp_path):
    def private(**settings):
        return is_private(load_recipe(None, {"target": "x"} | settings))

    (tmp_path / "open").mkdir()
    (tmp_path / "closed").mkdir(0o700)
    assert private(data="records") and private(eval={"prompts": "mine.txt"})
    assert private(head={"init_from": tmp_path / "closed"})
    assert not private() and not private(head={"init_from": tmp_path / "open"})


def test_another_users_empty_folder_is_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (tmp_path / "volume").mkdir()
    monkeypatch.setattr(Path, "chmod", refuse)
    with pytest.raises(UserError, match=r"such as .*volume/run"):
        make_private_folder(tmp_path / "volume")
    make_private_folder(tmp_path / "volume/run")
    assert open_to_others(tmp_path / "volume/run") == []
