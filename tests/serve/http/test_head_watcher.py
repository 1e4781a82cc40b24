"""With --watch, a changed head is loaded once its files are complete, and a broken one is never used."""

import shutil
from unittest import mock

import pytest
from rigs import engine
from tiny import make_head, random_prompts

from drafthead.heads import UserError
from drafthead.heads.formats import checkpoint
from drafthead.heads.formats.checkpoint import save_head
from drafthead.serve import SamplingParams
from drafthead.serve.http.head_watcher import HeadWatcher
from drafthead.serve.http.metrics import Metrics
from drafthead.serve.options import EngineOptions


@pytest.mark.slow
def test_a_head_is_swapped_in_once_its_files_are_complete_and_stop_changing(target, tmp_path, caplog):
    for version in (1, 2, 3):
        save_head(make_head(seed=version, acceptance_length=2.0 + version), tmp_path / f"v{version}")
    link = tmp_path / "head"
    link.symlink_to("v1")
    watcher, served = HeadWatcher(str(link), EngineOptions()), engine(target, link, num_speculative_tokens=1)
    metrics = Metrics(served, "tiny", 1000)

    def polled(count):
        for _ in range(count):
            watcher.poll(mock.Mock(swap_in=lambda head, _: served.load_head(head)))
        return served.head_config.acceptance_length - 2

    weights = (tmp_path / "v2/model.safetensors").read_bytes()
    (link / "model.safetensors").write_bytes(weights[:1000])  # This is what a stalled cp leaves.
    assert polled(5) == 1 and caplog.text.count("the old head stays") == 1
    shutil.copytree(tmp_path / "v2", link, dirs_exist_ok=True)
    assert (polled(1), polled(1)) == (1, 2)

    params = SamplingParams(max_tokens=30, ignore_eos=True)
    served.generate(random_prompts(20, 1, 1), params)
    link.unlink()
    link.symlink_to("v3")
    assert polled(2) == 3
    metrics.refresh()
    assert "first drafts were accepted" not in caplog.text  # Those rounds belong to the previous head.
    served.generate(random_prompts(20, 1, 1), params)
    metrics.refresh()
    assert "acceptance length (5.00)" in caplog.text

    with pytest.raises(UserError, match="--watch needs a head in a folder"):
        HeadWatcher("org/head-on-the-hub", EngineOptions())


@pytest.mark.parametrize("error", [None, UserError("it is cut short")])
def test_a_head_that_changes_while_it_is_read_is_dropped_and_read_again(tmp_path, monkeypatch, caplog, error):
    watcher, swapped = HeadWatcher(str(tmp_path), EngineOptions(rope_theta=500)), []
    save_head(make_head(acceptance_length=2.0), tmp_path)

    def read_during_a_copy(folder, **overrides):
        monkeypatch.undo()
        head = checkpoint.load_head(folder, **overrides)
        save_head(make_head(acceptance_length=3.0), folder)
        if error:
            raise error
        return head

    monkeypatch.setattr(checkpoint, "load_head", read_during_a_copy)
    for _ in range(5):
        watcher.poll(mock.Mock(swap_in=lambda head, _: swapped.append(head)))
    assert [(head.config.acceptance_length, head.config.rope_parameters["rope_theta"]) for head in swapped] == [
        (3, 500)
    ]
    assert "did not load" not in caplog.text
