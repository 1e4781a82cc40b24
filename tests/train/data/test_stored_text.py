"""Replies are generated once, by any number of jobs, and heads train on the stored text."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from launching import run_on_two_ranks
from paths import STORED
from tiny import EOS, make_target, make_tokenizer, quick_recipe
from training_runs import train_until, weights

from drafthead.base.data.rows import Dropped
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError, load_head
from drafthead.serve.evaluation import load_prompts
from drafthead.train import generate, train
from drafthead.train.data import claims
from drafthead.train.data.corpus import Corpus
from drafthead.train.data.examples import REPLY
from drafthead.train.data.generation import ReplyStream
from drafthead.train.data.shards import Selection, open_corpus
from drafthead.train.data.split import QuestionReader
from drafthead.train.fitting.vocabulary import TokenCounts
from drafthead.train.generation_stage import plan_generation
from drafthead.train.planning.dry_run import describe
from drafthead.train.planning.hardware import Hardware
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.teacher.engine_model import EngineGenerator


class StandIn(ReplyStream):
    """Finishes one reply at a time, which depends on the prompt and, when sampling, on the seed."""

    def __init__(self, before_each=lambda stream: None):
        self.asked, self.waiting, self.widths, self.before_each = [], [], [], before_each

    def add(self, order, own, on_reply):
        self.asked.append(order)
        self.waiting.append((order, on_reply))

    def advance(self):
        self.before_each(self)
        self.widths.append(len(self.waiting))
        order, on_reply = self.waiting.pop(0)
        number = sum(order.prompt) + (order.seed if order.temperature else 0)
        on_reply([40 + number % 50, 40 + number // 50 % 50, EOS])


@pytest.fixture(scope="module")
def source(target):
    return ModelSource(target)


@pytest.fixture
def corpus_with(source, tmp_path):
    """Return a function that makes a corpus in one shared cache. Its rows are 1,500 prompts."""
    (tmp_path / "a.txt").write_text("".join(f"Prompt {number}\n" for number in range(1500)))
    base = {"data": tmp_path / "a.txt", "data.cache_dir": tmp_path / "cache", "data.shard_size": 1024}

    def make(samples, generator="engine", source=source, **changes):
        settings = quick_recipe(source.name, tmp_path / "run", num_samples=samples) | base | changes
        return Corpus(load_recipe(None, settings), source, 64, generator)

    return make


def complete(corpus, stream=None):
    """Finish the text, and return it with what was generated for it."""
    stream = stream or StandIn()
    corpus.write(corpus.missing(), lambda: stream)
    corpus.write_manifest()
    return corpus.open().to_list(), stream.asked


@pytest.fixture
def generated(monkeypatch):
    """Return the list of all that the engine is asked to generate."""
    orders, add = [], EngineGenerator.add
    monkeypatch.setattr(
        EngineGenerator, "add", lambda self, order, *args: (orders.append(order), add(self, order, *args))
    )
    return orders


@pytest.mark.slow
def test_500_more_samples_cost_500_replies(corpus_with):
    first, _ = complete(corpus_with(1000))
    larger = corpus_with(1500)
    assert "holds 1000 samples with the same settings" in larger.notes_on_stored_text()[0]
    text, asked = complete(larger)
    assert (len(asked), len(text), text[:1000]) == (500, 1500, first)


def test_only_what_decides_a_reply_has_it_generated_again(corpus_with, tmp_path):
    text, _ = complete(corpus_with(12))
    for same in ({"seed": 1}, {"data.shard_size": 5}, {"data.endpoint": "http://127.0.0.1:1"}, {"generator": "other"}):
        corpus = corpus_with(12, **same)
        assert (corpus.stored_samples(), "differs" in str(corpus.notes_on_stored_text())) == (12, False)
        assert complete(corpus) == (text, [])
    (tmp_path / "b.txt").write_text("New\nPrompt 7\nPrompt 2\n")
    assert len(complete(corpus_with(3, data=tmp_path / "b.txt"))[1]) == 1

    tuned = ModelSource(make_target(tmp_path / "tuned", seed=1))
    for change, named in (
        ({"data.temperature": 0.5}, "data.temperature (0.0 there, 0.5 here), so"),
        ({"data.temperature": 0.5, "seed": 3}, "seed (0 there, 3 here), so"),
        ({"data.max_new_tokens": 9}, "data.max_new_tokens (16 there, 9 here), so"),
        ({"source": tuned}, "the target's weights"),
    ):
        corpus = corpus_with(12, **change)
        assert f"differs in {named}" in corpus.notes_on_stored_text()[0]
        assert (corpus.stored_samples(), len(complete(corpus)[1])) == (0, 12)


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_later_turns_and_rows_with_requests_are_found_again(corpus_with, tmp_path, temperature):
    rows = [{"turns": ["a", "b"]}, {"prompt": "c", "max_tokens": 30, "temperature": 1}, {"turns": ["d", "e"]}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    settings = {"data": tmp_path / "a.json", "data.temperature": temperature, "data.max_new_tokens": 3}
    assert len(complete(corpus_with(2, **settings))[1]) == 3
    text, asked = complete(corpus_with(3, **settings))
    assert len(asked) == 2
    assert text == complete(corpus_with(3, **settings, **{"data.cache_dir": tmp_path / "alone"}))[0]
    assert len(complete(corpus_with(2, **settings, seed=1))[1]) == (3 if temperature else 1)


def test_the_targets_own_prompts_are_kept_and_its_batch_stays_full(corpus_with):
    settings, stream = {"data": None, "data.shard_size": 8, "data.max_num_seqs": 6}, StandIn()
    complete(corpus_with(30, **settings), stream)
    assert stream.widths[:48] == [6] * 48  # It narrows only for the last six samples.
    assert [order.kind for order in complete(corpus_with(31, **settings))[1]] == ["prompts", "replies"]
    warmer = complete(corpus_with(30, **settings, **{"data.temperature": 1}))[1]
    assert [order.kind for order in warmer] == ["replies"] * 30


@pytest.mark.parametrize("is_local", [True, False], ids=["on this machine", "on another"])
def test_three_jobs_of_which_one_dies_give_the_text_of_one(corpus_with, tmp_path, monkeypatch, is_local):
    """The job that dies leaves its files as they are. All three generate from one shard at the same time."""
    settings, together = {"data.max_num_seqs": 4, "data.temperature": 1}, threading.Barrier(3, timeout=60)
    expected, _ = complete(corpus_with(80, **settings, **{"data.cache_dir": tmp_path / "alone"}))
    leave = claims.RowClaims.__exit__

    def leave_everything(self, error, *_):
        leave(self)
        if error:
            (self._jobs / self._name).touch()
            os.utime(self._jobs / self._name, None if is_local else (0, 0))

    def meet(stream):
        if not stream.widths:
            together.wait()
        if stream is streams[0] and len(stream.widths) == 6:
            raise SystemExit

    def job(corpus, stream):
        with contextlib.suppress(SystemExit):
            corpus.write([0], lambda: stream)

    monkeypatch.setattr(claims.RowClaims, "__exit__", leave_everything)
    monkeypatch.setattr(claims, "SILENT_SECONDS", 3600)
    if not is_local:
        monkeypatch.setattr(claims.RowClaims, "_has_lost_its_lock", lambda *_: False)
    streams = [StandIn(meet) for _ in range(3)]
    jobs = [threading.Thread(target=job, args=[corpus_with(80, **settings), each], daemon=True) for each in streams]
    for thread in jobs:
        thread.start()
    for thread in jobs:
        thread.join(60)
    assert complete(corpus_with(80, **settings)) == (expected, [])
    assert sum(len(stream.asked) for stream in streams) == 80 + 4


KILLED_JOB = """
import json, os, signal, sys
from drafthead.train import generate
from drafthead.train.teacher.engine_model import EngineGenerator

add, orders = EngineGenerator.add, []

def counted(self, order, *args):
    orders.append(order)
    print("order", flush=True)
    if len(orders) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    add(self, order, *args)

EngineGenerator.add = counted
generate(**json.loads(sys.argv[1]))
"""


@pytest.mark.extended
def test_three_processes_of_which_one_is_killed_give_the_text_of_one(target, tmp_path):
    settings = quick_recipe(target, tmp_path / "text", num_samples=400, **{"data.max_num_seqs": 8})
    commands = [[sys.executable, "-c", KILLED_JOB, json.dumps(settings), fatal] for fatal in ("25", "0", "0")]
    jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    orders = [job.communicate(timeout=500)[0].count("order") for job in jobs]
    assert [job.returncode for job in jobs] == [-signal.SIGKILL, 0, 0]
    assert 800 <= sum(orders) <= 800 + 8
    alone = generate(**settings | {"output": tmp_path / "alone"})
    assert rows_of(tmp_path / "text") == rows_of(alone)


EACH_RANK = """
import json, os
from drafthead.train import generate
from drafthead.train.teacher.engine_model import EngineGenerator

add = EngineGenerator.add
EngineGenerator.add = lambda *args: (open(f"rank-{os.environ['RANK']}", "a").write("."), add(*args))
for settings in json.load(open("settings.json")):
    generate(**settings)
"""


@pytest.mark.extended
def test_ranks_divide_the_rows_of_one_shard_unless_they_share_a_target(target, tmp_path):
    rows = [{"prompt": "a", "stop": ["b"]}, {"turns": ["c", "d"]}, {"prompt": "e"}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    whole = quick_recipe(target, tmp_path / "whole", num_samples=64, **{"data.shard_size": 1024})
    split = quick_recipe(target, tmp_path / "split", data=str(tmp_path / "a.json"))
    sharding = {"deepspeed.stage": 3, "train.shard_target": True}
    (tmp_path / "settings.json").write_text(json.dumps([whole, split | sharding]))
    run_on_two_ranks(EACH_RANK, tmp_path)
    assert sum(len((tmp_path / f"rank-{rank}").read_text()) for rank in (0, 1)) == 2 * 64
    for settings in (whole, split):
        assert rows_of(settings["output"]) == rows_of(generate(**settings | {"output": settings["output"] + "-alone"}))


def test_the_journal_of_an_earlier_release_is_used(corpus_with):
    corpus = corpus_with(2)
    prompt = corpus.encoder.turns(next(corpus.dialogues(Dropped()))).prompt()
    key = hashlib.sha256(json.dumps([prompt, 0, 16, 0.0]).encode()).hexdigest()[:32]
    corpus.folder.mkdir(parents=True)
    (corpus.folder / "000000.journal").write_text("\n" + json.dumps([key, [77, EOS]]))
    text, asked = complete(corpus)
    assert (text[0]["tokens"], len(asked)) == ([*prompt, 77, EOS], 1)


def rows_of(text):
    return datasets.load_from_disk(text)["train"].to_list()


@pytest.fixture(scope="module")
def text(target, tmp_path_factory):
    """Return a folder from --generate-only, with 20 samples."""
    return generate(**quick_recipe(target, tmp_path_factory.mktemp("text"), num_samples=20))


def test_datasets_opens_the_version_that_was_finished_last(target, text, tmp_path, generated):
    folder, before = shutil.copytree(text, tmp_path / "text"), rows_of(text)
    settings = quick_recipe(target, folder, num_samples=25)
    shown = "20 of 25 samples exist already, and 5 are left to generate"
    assert shown in describe(plan_generation(load_recipe(None, settings)))
    assert shown in describe(plan_generation(load_recipe(None, settings), Hardware.parse("8x80GB")))
    generate(**settings)
    rows = datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "datasets")).to_list()
    assert (len(generated), len(rows), rows[:20]) == (2 * 5, 25, before)
    assert rows == rows_of(folder)


def test_stored_text_trains_the_head_that_a_whole_run_does(target, text, tmp_path, generated, monkeypatch):
    def run(name, **settings):
        return train(**quick_recipe(target, tmp_path / name, num_samples=18, max_steps=2) | settings)

    run("whole")
    generated.clear()
    monkeypatch.setattr(QuestionReader, "with_hashes", None)  # The split needs only what the shards hold.
    result = run("stored", data=text)
    torch.testing.assert_close(weights(tmp_path / "stored"), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert (generated, result.report.passed) == ([], True)
    assert load_head(result.head_path).facts["Text"] == "prompts and replies that the target generated"


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["eagle", "medusa", "dflash", "dspark"])
def test_every_kind_of_head_trains_on_stored_text(target, text, tmp_path, generated, kind):
    settings = quick_recipe(target, tmp_path, data=text, head_type=kind, num_samples=None, max_steps=None, time=3)
    train(**settings)
    assert (load_head(tmp_path / "head").config.head_type, generated) == (kind, [])


def test_a_run_keeps_its_samples_while_the_text_grows_and_is_then_extended(target, text, tmp_path):
    folder = shutil.copytree(text, tmp_path / "text")
    (first_version,) = folder.glob("*/manifest.json")
    train_until(1, **quick_recipe(target, tmp_path / "run", data=folder, num_samples=None, max_steps=2))
    generate(**quick_recipe(target, folder, num_samples=40, **{"data.shard_size": 16}))
    shutil.rmtree(first_version.parent)
    reports = [train(output=tmp_path / "run", resume=True).report for _ in range(2)]
    assert [report.learning.points[-1].step for report in reports] == [2, 4]


def test_text_of_another_tokenizer_is_refused_and_other_weights_are_named(target, text, tmp_path):
    def notes(model, **settings):
        return make_plan(load_recipe(None, {"target": model, "data": text} | settings)).corpus.notes_on_stored_text()

    assert notes(target) == []
    assert "quantization none, not int8" in notes(target, quantization="int8")[0]
    assert f"generated by other weights ({target})" in notes(make_target(tmp_path / "tuned", seed=1))[0]
    with pytest.raises(UserError, match="has another tokenizer"):
        notes(make_target(tmp_path / "other", tokenizer=make_tokenizer(reverse=True)))


def test_stored_text_is_cut_to_a_lower_limit_and_a_selection_is_counted(text):
    (folder,) = (path.parent for path in text.glob("*/manifest.json"))
    rows = open_corpus(folder).to_list()
    limit = sorted(row["marks"].index(REPLY) for row in rows)[-1]
    cut = open_corpus(folder, 19, limit)
    assert 0 < len(cut) < 20
    assert cut["tokens"] == [row["tokens"][:limit] for row in rows[:19] if REPLY in row["marks"][:limit]]
    counts = TokenCounts.in_dataset(Selection(open_corpus(folder), np.array([1, 8, 19])), 1000)
    tokens = [token for index in (1, 8, 19) for token in rows[index]["tokens"]]
    assert (counts.in_replies + counts.elsewhere).tolist() == np.bincount(tokens, minlength=1000).tolist()


def test_mistakes_name_their_cause(target, text, corpus_with, tmp_path):
    for change, cause in (
        ({"output": None}, "Add --output"),
        ({"output": tmp_path}, "something other than generated text"),
        ({"time": "5m", "max_steps": None}, "no --time"),
        ({"data": text}, "already holds generated text"),
    ):
        with pytest.raises(UserError, match=cause):
            generate(**quick_recipe(target, tmp_path / "new") | change)
    with pytest.raises(UserError, match="only train-head --data reads"):
        load_prompts(text)
    with pytest.raises(SystemExit):
        complete(corpus_with(4), StandIn(sys.exit))
    from_cache = load_recipe(None, {"target": target, "data": tmp_path / "cache"})
    with pytest.raises(UserError, match="is not finished"):
        make_plan(from_cache)
    complete(corpus_with(4))
    assert make_plan(from_cache).corpus.size == 4
    complete(corpus_with(5))
    with pytest.raises(UserError, match="several versions"):
        make_plan(from_cache)


def test_text_from_the_users_prompts_is_private_from_its_start(target, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("one\ntwo")
    folder, modes, add = tmp_path / "text", set(), EngineGenerator.add
    monkeypatch.setattr(EngineGenerator, "add", lambda *args: (modes.add(folder.stat().st_mode & 0o777), add(*args)))
    previous = os.umask(0o022)
    try:
        generate(**quick_recipe(target, folder, data=tmp_path / "a.txt"))
    finally:
        os.umask(previous)
    assert modes == {0o700} and not any(path.stat().st_mode & 0o077 for path in folder.rglob("*"))


@pytest.mark.parametrize(("recipe", "run"), [("99caffd/plain.yaml", "run-plain"), ("recipe.yaml", "run-v1")])
def test_text_of_earlier_releases_grows_and_trains(tmp_path, monkeypatch, generated, caplog, recipe, run):
    recipe = shutil.copytree(STORED, tmp_path / "stored") / recipe
    monkeypatch.chdir(recipe.parent)
    caplog.set_level(logging.INFO, "drafthead")
    stored = make_plan(load_recipe(recipe, {"data": run, "output": "new"})).corpus.open()
    generate(recipe, output=Path(run, "data"), num_samples=11, **{"data.shard_size": 4})
    assert len(generated) == 2 * 3 and "generated 3 prompts and 3 replies, and reused 8" in caplog.text
    assert [row["tokens"] for row in rows_of(f"{run}/data")[:8]] == stored["tokens"]
