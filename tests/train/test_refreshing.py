"""What a run takes from an earlier head, and what it tells the user."""

import io
import json
import logging.handlers
import re
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from tiny import VOCAB, make_head, quick_recipe

from drafthead.heads import load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.train import progress, recipe_reader, train
from drafthead.train.data.shards import open_corpus
from drafthead.train.fitting.vocabulary import TokenCounts, with_more_tokens
from drafthead.train.planning.dry_run import describe
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe


@pytest.mark.slow
def test_bfloat16_matmuls_train_nearly_the_same_head(target, tmp_path):
    def losses(precision):
        train(**quick_recipe(target, tmp_path / precision, **{"train.precision": precision, "train.log_every": 1}))
        rows = map(json.loads, (tmp_path / precision / "metrics.jsonl").read_text().splitlines())
        return [row["train/loss"] for row in rows if "train/loss" in row]

    reduced, full = losses("bfloat16"), losses("float32")
    assert reduced != full
    assert reduced == pytest.approx(full, rel=0.01)


def test_counts_give_coverage_and_the_missing_tokens():
    counts = TokenCounts.of([(np.array([1, 4, 4, 2, 5, 5, 5, 3]), np.array([1, 2, 2, 2, 2, 2, 2, 0]))], 7)
    assert counts.coverage(torch.tensor([1, 4])) == 2 / 6
    assert counts.missing_from(torch.tensor([1, 4])).tolist() == [5, 2]
    assert counts.commonest(4).tolist() == [1, 2, 4, 5]


@pytest.mark.parametrize(
    ("kind", "settings"), [("eagle3", {}), ("medusa", {"shared_lm_head": False}), ("dspark", {"draft_vocab_size": 101})]
)
def test_more_tokens_keep_the_trained_rows(kind, settings):
    head, target_rows = make_head(kind, **settings), torch.randn(VOCAB, 40)
    head.output_layer(0).weight.copy_(2 * target_rows[head.token_ids] + 1)
    new_ids = torch.tensor([token for token in range(VOCAB) if token not in head.token_ids][::-9])
    wider = with_more_tokens(head, new_ids, target_rows)
    assert wider.token_ids.tolist() == sorted([*head.token_ids.tolist(), *new_ids.tolist()])
    old_rows = torch.searchsorted(wider.token_ids, head.token_ids)
    for name, before in head.state_dict().items():
        after = wider.state_dict()[name]
        assert torch.equal(after if after.shape == before.shape else after[old_rows], before)
    torch.testing.assert_close(wider.output_layer(0).weight, 2 * target_rows[wider.token_ids] + 1)


@pytest.fixture(scope="module")
def refreshed(target, tmp_path_factory):
    """Return the settings, the result and the log of a warm start on the user's own rows."""
    folder, log = tmp_path_factory.mktemp("refreshed"), logging.handlers.BufferingHandler(100)
    save_head(make_head("medusa", draft_vocab_size=20), folder / "old")
    rows = [{"prompt": f"question {index}", "completion": f"answer {index * 7919}"} for index in range(40)]
    (folder / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = quick_recipe(target, folder / "run", data=str(folder / "mine.jsonl"), num_samples=40, max_steps=12)
    settings |= {"head.init_from": str(folder / "old"), "data.regenerate": False}
    logger = logging.getLogger("drafthead.train.fitting.new_head")
    with mock.patch.object(logger, "handlers", [log]), mock.patch.object(logger, "isEnabledFor", lambda _: True):
        result = train(**settings)
    return settings, result, "\n".join(record.getMessage() for record in log.buffer)


def test_a_warm_start_resumes_with_the_kind_of_the_head_that_it_started_from(refreshed):
    settings, result, _ = refreshed
    assert train(output=settings["output"], resume=True).head_path == result.head_path


def test_a_warm_start_extends_its_vocabulary_as_the_dry_run_said(refreshed):
    settings, result, log = refreshed
    head, (folder,) = load_head(result.head_path), (result.head_path.parent / "data").iterdir()
    assert TokenCounts.in_dataset(open_corpus(folder), VOCAB).coverage(head.token_ids) == 1
    added = re.search(r"The 20 draft tokens .* cover \S+ .* With (\d+) more, they cover 100", log)[1]
    assert len(head.token_ids) == 20 + int(added)
    printed = describe(make_plan(load_recipe(None, settings)))
    covered = TokenCounts.in_dataset(open_corpus(folder), VOCAB).coverage(
        load_head(settings["head.init_from"]).token_ids
    )
    assert f"Its 20 draft tokens cover {covered:.1%}" in printed
    shown = yaml.safe_load(printed.partition("One example")[0])["head"]
    assert (shown["type"], shown["draft_vocab_size"]) == ("medusa", 20)


def test_the_report_is_on_held_out_rows_and_has_a_curve(refreshed):
    _, result, _ = refreshed
    report = result.report
    assert report.prompt_source == "1 held-out row of mine.jsonl"
    assert ["question" in prompt.question for prompt in report.acceptance.prompts] == [True]
    assert [point.step for point in report.learning.points] == [0, 2, 4, 6, 8, 10, 12]
    assert report.learning.verdict in str(report)
    card = (result.head_path / "README.md").read_text()
    assert "12, with 4 examples each" in card
    assert "mine.jsonl" not in card and str(result.head_path.parents[1]) not in card


@pytest.mark.slow
def test_a_run_resumes_with_the_shipped_recipe_and_the_defaults_that_it_started_with(target, tmp_path, monkeypatch):
    shipped = tmp_path / "shipped.yaml"
    monkeypatch.setattr(recipe_reader, "shipped_recipes", lambda: {"shipped": shipped})
    save_head(make_head(draft_vocab_size=20), tmp_path / "old")
    settings = quick_recipe(target, tmp_path / "run", **{"head.init_from": str(tmp_path / "old")})
    shipped.write_text("train: {unroll_steps: 2}")
    first = train("shipped", **settings | {"head.extend_vocab": False})
    saved = json.loads((tmp_path / "run/run.json").read_text())
    del saved["settings"]["head.extend_vocab"]  # The first release did not store this key.
    (tmp_path / "run/run.json").write_text(json.dumps(saved))
    (tmp_path / "run/report.json").unlink()
    shipped.write_text("train: {unroll_steps: 3, loss: lk}")
    assert len(load_head(train("shipped", resume=True, **settings).head_path).token_ids) == 20
    assert train("shipped", resume=True, **settings).head_path == first.head_path


def test_training_without_an_estimate_predicts_its_end_from_its_own_rate():
    with (
        progress.showing_progress(time.monotonic()),
        progress.stage("Training", 1000, "step", 500, "training") as shown,
    ):
        assert str(shown).endswith("Training: 500/1000 steps")
        shown.update(progress.MIN_STEPS_FOR_RATE)
        assert str(shown).endswith("to go)")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_one_display_covers_all_stages(monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("COLUMNS", "120")
    with progress.showing_progress(time.monotonic()):
        progress.expect({"text": 1200, "training": 600, "evaluation": 3000})
        for phase in ("text", "training"):
            with progress.stage(phase.title(), 1000, "step", phase=phase) as shown:
                shown.update()
    text = screen.getvalue()
    assert "Text: 0/1000 steps (about 80 minutes to go)" in text
    assert "Training: 0/1000 steps (about 60 minutes to go)" in text
    assert (text.count("\n"), "\r" in text) == ((0, True) if is_terminal else (2, False))
