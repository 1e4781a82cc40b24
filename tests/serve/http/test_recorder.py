"""--record and --watch, and training on what was recorded."""

import asyncio
import json
import os
import resource
import shlex
import shutil
import threading

import pytest
from paths import STORED
from rigs import engine
from tiny import make_head, make_target, make_tokenizer, quick_recipe, random_prompts

from drafthead.base.data.dropped import Dropped
from drafthead.base.data.records import Record, read_records, segments
from drafthead.base.data.turns import Turns
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError
from drafthead.heads.formats.checkpoint import save_head
from drafthead.serve import SamplingParams
from drafthead.serve.evaluation.prompts import load_prompts
from drafthead.serve.http import cli
from drafthead.serve.http.advice import RefreshAdvice
from drafthead.serve.http.head_watcher import HeadWatcher
from drafthead.serve.http.metrics import Metrics
from drafthead.serve.http.recorder import Recorder, RecordStore
from drafthead.serve.http.worker import Job
from drafthead.serve.options import EngineOptions
from drafthead.serve.request import Delta, Request
from drafthead.train import cli as train_cli
from drafthead.train.data.corpus import Corpus
from drafthead.train.data.examples import REPLY
from drafthead.train.data.shards import open_corpus
from drafthead.train.recipe import load_recipe
from drafthead.train.state.run_folder import RunFolder


@pytest.fixture(scope="module")
def source(target):
    return ModelSource(target)


@pytest.fixture(scope="module")
def other_source(tmp_path_factory):
    return ModelSource(make_target(tmp_path_factory.mktemp("other"), tokenizer=make_tokenizer(reverse=True)))


def line(number, prompt_tokens=3):
    return Record(f"r{number}", number, [10] * prompt_tokens + [20 + number % 200, 30, 31, 2], prompt_tokens).to_line()


def times(folder):
    return sorted(record.time for _, record in read_records(folder, Dropped()))


def last_delta(tokens=(7, 2), reason="stop"):
    request = Request((5, 6), SamplingParams(), 9, 0, frozenset())
    return Delta(request, tokens, "", (), (), None, (), reason, None, len(tokens), 0, 0.0)


def test_the_server_records_finished_replies_for_its_owner_alone(target, tmp_path):
    folder = tmp_path / "new/records"
    args = cli.build_parser().parse_args(["--target", target, "--record", str(folder)])
    names = {"target": target, "head": None, "draft_model": None}
    worker = cli._start_worker(args, names, EngineOptions(device="cpu", kernels="reference"), {})

    async def reply(prompt, max_tokens, hang_up=False):
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        job, tokens = Job([worker.engine.intake.new_request(prompt, params)], streaming=True), []
        with worker.running(job):
            async for _, delta in job.deltas():
                tokens += delta.token_ids
                if hang_up:
                    break
        return tokens

    try:
        asyncio.run(reply([9, 9], 250, hang_up=True))
        replies = [asyncio.run(reply(prompt, 6)) for prompt in ([5, 6, 7], [8])]
    finally:
        worker.stop()
    recorded = [(dialogue.token_ids, dialogue.reply_ids) for dialogue in load_prompts(folder)]
    assert recorded == [([8], replies[1]), ([5, 6, 7], replies[0])]
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]


def test_servers_share_one_cap_and_the_oldest_records_go(source, tmp_path):
    stores = [RecordStore(tmp_path, 8000, source) for _ in range(2)]
    (tmp_path / "notes.txt").write_text("")
    for number in range(300):
        store = stores[number % 2]
        store.append(line(number))
        os.utime(store._segment, (number, number))  # the file system's clock is too coarse for this pace
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 8000
    kept = times(tmp_path)
    assert kept[-90:] == list(range(210, 300)) and kept[0] > 150
    assert (tmp_path / "notes.txt").exists()
    with pytest.raises(UserError, match="larger than --record-max-size"):
        stores[0].append(line(300, prompt_tokens=3000))
    assert times(tmp_path) == kept
    shutil.rmtree(tmp_path)
    stores[0].append(line(301))
    assert times(tmp_path) == [301]


def test_a_full_disk_or_a_kill_spares_earlier_records(source, tmp_path):
    store = RecordStore(tmp_path, 10**6, source)
    store.append(line(0))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(line(0)) + 10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            store.append(line(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    [first] = segments(tmp_path)
    assert first.read_bytes() == line(0)
    first.write_bytes(line(0) + b"\0\0\n" + line(2) + line(3)[:20])
    store.append(line(4))
    RecordStore(tmp_path, 10**6, source).append(line(5))
    dropped = Dropped()
    assert sorted(record.time for _, record in read_records(tmp_path, dropped)) == [0, 2, 4, 5]
    assert dict(dropped) == {"that are damaged": 1}


def test_a_stuck_or_failing_disk_costs_only_records(source, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("drafthead.serve.http.recorder.MAX_QUEUED_TOKENS", 12)
    store, began, unstuck = RecordStore(tmp_path, 10**6, source), threading.Event(), threading.Event()

    def fail_slowly(lines):
        del store.append
        began.set()
        unstuck.wait()
        raise OSError("No space left on device")

    store.append = fail_slowly
    recorder = Recorder(store)
    recorder.observe(last_delta())
    began.wait()
    for delta in (last_delta(reason="error"), last_delta((), "length"), *(last_delta() for _ in range(5))):
        recorder.observe(delta)
    unstuck.set()
    recorder.close()
    assert (len(times(tmp_path)), recorder.lost) == (2, 4)
    assert caplog.text.count("not recorded") == 1


def corpus_of(source, folder, output, **settings):
    recipe = load_recipe(None, quick_recipe(source.name, output, data=str(folder), num_samples=None) | settings)
    return Corpus(recipe, source, 32, "engine")


def test_what_does_not_belong_together_is_refused(source, other_source, tmp_path):
    folder = tmp_path / "records"
    store = RecordStore(folder, 10**6, source)
    with pytest.raises(UserError, match="no records yet"):
        corpus_of(source, folder, tmp_path / "run")
    store.append(line(0))
    for place, cause in ((folder, "replies of another model"), (tmp_path, "holds other files")):
        with pytest.raises(UserError, match=cause):
            RecordStore(place, 10**6, other_source)
    with pytest.raises(UserError, match="another tokenizer"):
        corpus_of(other_source, folder, tmp_path / "run")
    with pytest.raises(UserError, match="another tokenizer"):
        Turns(other_source.tokenizer, load_prompts(folder)[0]).prompt()
    with pytest.raises(UserError, match="no column, split or subset"):
        load_prompts(folder, split="test")
    header = folder / "records.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        load_prompts(folder)


def test_training_takes_the_newest_records_and_resumes_with_them(source, tmp_path):
    folder, run = tmp_path / "records", tmp_path / "run"
    stores = [RecordStore(folder, 10**6, source) for _ in range(2)]
    for number in range(12):
        stores[number % 2].append(line(number, prompt_tokens={11: 31, 10: 30}.get(number, 3)))
    corpus = corpus_of(source, folder, run, num_samples=9)
    assert not corpus.generates and dict(corpus.dropped) == {"with a prompt that fills data.max_length (32)": 1}
    run_folder = RunFolder(run)
    run_folder.claim(corpus.recipe, corpus.key, 1)
    run_folder.release()

    for segment in segments(folder):  # between the check and the writing
        segment.unlink()
    stores[0].append(line(50))
    corpus.write(corpus.missing(), make_writer=None)
    corpus.write_manifest()
    rows = open_corpus(corpus.folder).to_list()
    replies = [[token for token, mark in zip(row["tokens"], row["marks"]) if mark == REPLY] for row in rows]
    assert replies == [[30, 30], *([20 + number, 30, 31, 2] for number in range(9, 1, -1))]
    assert corpus.folder.stat().st_mode & 0o777 == 0o700

    assert corpus_of(source, folder, run, num_samples=9).key == corpus.key
    assert corpus_of(source, folder, run, num_samples=8).key != corpus.key
    RecordStore(tmp_path / "others", 10**6, source).append(line(50))
    assert corpus_of(source, tmp_path / "others", run, num_samples=9).key != corpus.key

    later_rank = corpus_of(source, folder, tmp_path / "new-run")
    assert later_rank.size == 1 and later_rank.key != corpus.key
    later_rank.agree(lambda _: corpus._recorded)
    assert (later_rank.size, later_rank.key) == (9, corpus.key)


def test_records_of_format_1_still_open():
    dialogues = load_prompts(STORED / "records-v1")
    assert [(each.token_ids, each.reply_ids) for each in dialogues] == [([8], [9, 10]), ([5, 6, 7], [40, 2])]
    assert Turns(ModelSource(STORED / "target").tokenizer, dialogues[0]).prompt() == [8]


def test_the_advice_is_a_command_that_warm_starts_on_the_records():
    command = str(RefreshAdvice("org/model", "my head", "my records", is_watched=True)).splitlines()[1]
    training, copying = map(shlex.split, command.split(" && "))
    args = train_cli.build_parser().parse_intermixed_args(training[1:])
    assert (args.target, args.data, args.words) == ("org/model", "my records", ["head.init_from=my head"])
    assert copying == ["cp", "-R", f"{args.output}/head/.", "my head"]


def test_a_watched_head_is_swapped_once_it_has_settled_and_is_sound(target, tmp_path, caplog):
    for version in (1, 2, 3):
        save_head(make_head(seed=version, acceptance_length=2.0 + version), tmp_path / f"v{version}")
    link = tmp_path / "head"
    link.symlink_to("v1")
    watcher, served = HeadWatcher(str(link)), engine(target, link, num_speculative_tokens=1)
    metrics = Metrics(served, "tiny", 1000)

    def polled(count):
        for _ in range(count):
            watcher.poll(served.load_head)
        return served.head_config.acceptance_length - 2

    weights = (tmp_path / "v2/model.safetensors").read_bytes()
    (link / "model.safetensors").write_bytes(weights[:1000])  # as a cp that stalls
    assert polled(5) == 1 and caplog.text.count("the old head stays") == 1
    shutil.copytree(tmp_path / "v2", link, dirs_exist_ok=True)
    assert (polled(1), polled(1)) == (1, 2)

    params = SamplingParams(max_tokens=30, ignore_eos=True)
    served.generate(random_prompts(20, 1, 1), params)
    link.unlink()
    link.symlink_to("v3")
    assert polled(2) == 3
    metrics.refresh()
    assert "first drafts were accepted" not in caplog.text  # those rounds were the last head's
    served.generate(random_prompts(20, 1, 1), params)
    metrics.refresh()
    assert "acceptance length (5.00)" in caplog.text

    with pytest.raises(UserError, match="--watch needs a head in a folder"):
        HeadWatcher("org/head-on-the-hub")
