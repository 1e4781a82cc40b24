"""What a run takes from the engine and from an earlier head, and what it tells the user."""

import io
import json
import logging.handlers
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from tiny import VOCAB, make_head, quick_recipe, random_prompts

from drafthead.base.models.source import ModelSource
from drafthead.heads import load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.serve import Engine, SamplingParams
from drafthead.serve.drafting.feature_keeper import FeatureKeeper
from drafthead.serve.evaluation.report import CurvePoint
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.train import progress, recipe, train
from drafthead.train.data.shards import open_corpus
from drafthead.train.fitting.curve import learning_curve
from drafthead.train.fitting.vocabulary import TokenCounts, with_more_tokens
from drafthead.train.planning.dry_run import describe
from drafthead.train.planning.plan import Plan
from drafthead.train.recipe import load_recipe
from drafthead.train.teacher import features
from drafthead.train.teacher.features import EngineFeatures, FeatureFile
from drafthead.train.teacher.transformers_model import Teacher


def test_features_kept_while_writing_are_those_of_prefill_and_of_transformers(target, tmp_path):
    """With drafts, chunks, a shared prefix and preemption."""
    options = EngineOptions(num_speculative_tokens=3, block_size=4, kv_cache_tokens=80, max_num_batched_tokens=7)
    models = Models(target, None, None, options)
    kept = EngineFeatures(models.target, [0, 2], FeatureFile(tmp_path, 2**30))
    fresh = EngineFeatures(models.target, [0, 2], FeatureFile(tmp_path, 0))
    writer = Engine.keeping_features(models, options, kept.taps, kept.kept.put)
    prompts = [[9] * 13 + prompt for prompt in random_prompts(6, 1, 6)]
    outputs = writer.generate(prompts, SamplingParams(temperature=0, max_tokens=30))
    assert min(writer.stats.preemptions, writer.stats.cached_tokens, writer.stats.accepted_tokens) > 0
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, outputs)]
    assert all(text in kept.kept and text not in fresh.kept for text in texts)
    torch.testing.assert_close(kept.of(texts), fresh.of(texts), atol=0, rtol=0)

    teacher = Teacher.load(ModelSource(target), torch.float32, torch.device("cpu"))
    for ours, theirs in zip(kept.of(texts[:1]), teacher.features(torch.tensor(texts[:1]), [0, 2])):
        torch.testing.assert_close(ours[:, :-1], theirs[:, :-1], atol=1e-4, rtol=1e-4)
    assert kept.agree_with(teacher, texts[0])
    teacher.model.model.norm.weight.data *= 1.1
    assert not kept.agree_with(teacher, texts[0])


def test_a_run_reads_no_text_twice_and_a_full_disk_changes_no_weight(target, tmp_path):
    with mock.patch.object(features, "run_from_start", wraps=features.run_from_start) as prefill:
        kept = train(**quick_recipe(target, tmp_path / "kept"))
    assert prefill.call_count == 1  # the comparison with transformers
    with mock.patch.object(features.os, "pwrite", side_effect=OSError("No space left on device")):
        full = train(**quick_recipe(target, tmp_path / "full"))
    torch.testing.assert_close(*(load_head(each.head_path).state_dict() for each in (full, kept)), atol=0, rtol=0)


def test_given_replies_are_prefilled_once_and_their_system_prompt_is_shared(target, tmp_path):
    rows = [{"system": "s" * 100, "prompt": f"q{index}", "completion": f"a{index}"} for index in range(12)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = quick_recipe(target, tmp_path / "kept", data=str(tmp_path / "a.jsonl")) | {"data.regenerate": False}
    with (
        mock.patch.object(features, "run_from_start", wraps=features.run_from_start) as alone,
        mock.patch.object(FeatureKeeper, "prefill", autospec=True, side_effect=FeatureKeeper.prefill) as together,
    ):
        kept = train(**settings)
    assert alone.call_count == 1  # the comparison with transformers
    assert 12 * 10 < sum(len(call.args[1].tokens) for call in together.call_args_list) < 12 * 50
    again = train(**settings | {"output": tmp_path / "again", "train.feature_cache_gb": 0})
    torch.testing.assert_close(*(load_head(each.head_path).state_dict() for each in (again, kept)), atol=0, rtol=0)


def test_bfloat16_matmuls_train_nearly_the_same_head(target, tmp_path):
    def losses(precision):
        train(**quick_recipe(target, tmp_path / precision, **{"train.precision": precision, "train.log_every": 1}))
        rows = map(json.loads, (tmp_path / precision / "metrics.jsonl").read_text().splitlines())
        return [row["train/loss"] for row in rows if "train/loss" in row]

    narrow, wide = losses("bfloat16"), losses("float32")
    assert narrow != wide
    assert narrow == pytest.approx(wide, rel=0.01)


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
    """A warm start on the user's own rows, and what it logged."""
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


def test_a_warm_start_extends_its_vocabulary_as_the_dry_run_said(refreshed):
    settings, result, log = refreshed
    head, (folder,) = load_head(result.head_path), (result.head_path.parent / "data").iterdir()
    assert TokenCounts.in_dataset(open_corpus(folder), VOCAB).coverage(head.token_ids) == 1
    covered, added = re.search(r"The 20 draft tokens .* cover (\S+) .* With (\d+) more, they cover 100", log).groups()
    assert len(head.token_ids) == 20 + int(added)
    printed = describe(Plan(load_recipe(None, settings)))
    assert f"Its 20 draft tokens cover {covered}" in printed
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
    assert "12 of 4 examples" in card
    assert "mine.jsonl" not in card and str(result.head_path.parents[1]) not in card


@pytest.mark.parametrize(
    ("held_out", "training", "advice"),
    [
        ((1, 1.4, 1.45), (1, 1.6, 2.0), "More data"),
        ((1, 1.3, 1.45), (1, 1.32, 1.5), "More steps"),
        ((1, 1.44, 1.45), (1, 1.45, 1.5), "enough"),
        ((1.5, 2.0, 2.01), (1.9, 2.4, 2.42), "enough"),  # the two sets of rows differed from the start
        ((1, 1, 1), (1, 1, 1.01), "More steps"),
    ],
)
def test_the_curves_advice(held_out, training, advice):
    assert advice in learning_curve(list(map(CurvePoint, (0, 50, 100), held_out, training))).verdict


def test_a_run_resumes_with_the_shipped_recipe_and_the_defaults_that_it_started_with(target, tmp_path, monkeypatch):
    shipped = tmp_path / "shipped.yaml"
    monkeypatch.setattr(recipe, "shipped_recipes", lambda: {"shipped": shipped})
    save_head(make_head(draft_vocab_size=20), tmp_path / "old")
    settings = quick_recipe(target, tmp_path / "run", **{"head.init_from": str(tmp_path / "old")})
    shipped.write_text("train: {unroll_steps: 2}")
    first = train("shipped", **settings | {"head.extend_vocab": False})
    saved = json.loads((tmp_path / "run/run.json").read_text())
    del saved["settings"]["head.extend_vocab"]  # as the first release wrote it
    (tmp_path / "run/run.json").write_text(json.dumps(saved))
    (tmp_path / "run/report.json").unlink()
    shipped.write_text("train: {unroll_steps: 3, loss: lk}")
    assert len(load_head(train("shipped", resume=True, **settings).head_path).token_ids) == 20
    assert train("shipped", resume=True, **settings).head_path == first.head_path


@pytest.mark.parametrize("is_terminal", [False, True])
def test_one_display_covers_all_stages(monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("COLUMNS", "120")
    with progress.showing_progress(progress.time.monotonic()):
        for label in ("Writing", "Training"):
            progress.expect(600, 3000)
            with progress.stage(label, 1000, "step") as shown:
                shown.update()
    text = screen.getvalue()
    assert "Training: 0/1000 steps (about 60 minutes to go)" in text
    assert (text.count("\n"), "\r" in text) == ((0, True) if is_terminal else (2, False))
