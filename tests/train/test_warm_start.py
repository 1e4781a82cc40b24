"""A warm start never ends worse than it began, and needs its starting folder only once."""

import shutil
from collections import Counter

import pytest
import torch
from tiny import make_head, quick_recipe
from training_runs import train_until, weights

from drafthead.base.stats import HeldOutStats
from drafthead.heads import UserError, load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.train import export, train
from drafthead.train.fitting.loop import Trainer


def warm_recipe(target, folder, start, **more):
    return quick_recipe(target, folder, **{"head.init_from": str(start), "max_steps": 2, "num_samples": 8} | more)


@pytest.mark.slow
def test_training_that_only_harms_keeps_the_starting_weights_across_a_resume(target, trained, tmp_path):
    start = trained().head_path
    harmful = {"train.learning_rate": 5.0, "data.max_new_tokens": 48}
    train_until(1, **warm_recipe(target, tmp_path, start, **harmful))
    report = train(output=tmp_path, resume=True).report
    torch.testing.assert_close(weights(tmp_path), load_head(start).state_dict(), atol=0, rtol=0)
    assert report.learning.points[-1].held_out < report.learning.points[0].held_out
    assert "training did not improve on" in str(report) and "no step was better" in report.learning.verdict


def test_new_draft_tokens_are_dropped_if_the_head_was_better_without_them(target, tmp_path, monkeypatch):
    save_head(make_head(draft_vocab_size=20), tmp_path / "start")
    monkeypatch.setattr(Trainer, "acceptance", lambda _: HeldOutStats(Counter({1: 1}), max_depth=3))
    monkeypatch.setattr(export, "measure_acceptance", lambda *_: HeldOutStats(Counter({2: 1}), max_depth=3))
    head = load_head(train(**warm_recipe(target, tmp_path / "run", tmp_path / "start")).head_path)
    torch.testing.assert_close(head.state_dict(), load_head(tmp_path / "start").state_dict(), atol=0, rtol=0)
    assert head.config.acceptance_length == 3


@pytest.mark.slow
def test_a_run_resumes_after_its_starting_folder_has_changed(target, tmp_path):
    live, stopped = tmp_path / "live", tmp_path / "stopped"
    save_head(make_head(draft_vocab_size=20), live)
    original = shutil.copytree(live, tmp_path / "original")
    train(**warm_recipe(target, tmp_path / "whole", live))
    train_until(1, **warm_recipe(target, stopped, live))
    save_head(make_head("medusa"), live)

    shutil.rmtree(stopped / "start")  # Earlier releases kept no copy.
    with pytest.raises(UserError, match=f"head.init_from .* checkpoint is sound: copy that head to {stopped}/start"):
        train(output=stopped, resume=True)
    shutil.copytree(original, stopped / "start")
    train(output=stopped, resume=True)
    torch.testing.assert_close(weights(stopped), weights(tmp_path / "whole"), atol=0, rtol=0)

    shutil.rmtree(live)
    (tmp_path / "whole/report.json").unlink()
    assert train(output=tmp_path / "whole", resume=True).report.passed
