"""With --record, finished requests are saved privately, within a size limit, and without delaying any reply."""

import asyncio
import json
import os
import resource
import shutil
import threading

import pytest
from http_rigs import (
    record_line,
)
from paths import STORED
from tiny import make_target, make_tokenizer

from drafthead.base.data.records import read_records, segments
from drafthead.base.data.rows import Dropped
from drafthead.base.data.turns import Turns
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError
from drafthead.serve import SamplingParams
from drafthead.serve.evaluation.prompts import load_prompts
from drafthead.serve.http import cli
from drafthead.serve.http.recorder import LIMIT_FILE, Recorder, RecordStore
from drafthead.serve.http.worker import Job
from drafthead.serve.request import Delta, Request


@pytest.fixture(scope="module")
def source(target):
    return ModelSource(target)


@pytest.fixture(scope="module")
def other_source(tmp_path_factory):
    return ModelSource(make_target(tmp_path_factory.mktemp("other"), tokenizer=make_tokenizer(reverse=True)))


def times(folder):
    return sorted(record.time for _, record in read_records(folder, Dropped()))


def last_delta(tokens=(7, 2), reason="stop"):
    request = Request((5, 6), SamplingParams(), 9, 0, frozenset())
    return Delta(request, tokens, "", (), (), None, (), reason, None, len(tokens), 0, 0.0)


def test_the_server_records_finished_replies_for_its_owner_alone(target, tmp_path):
    folder = tmp_path / "new/records"
    arguments = ["--target", target, "--record", str(folder), "--device", "cpu", "--kernels", "reference"]
    worker = cli.start_worker(cli.parse_command(arguments))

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
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert len(segments(folder)) == 1


@pytest.mark.slow
def test_servers_share_one_cap_and_the_oldest_records_go(source, tmp_path):
    stores = [RecordStore(tmp_path, 8000, source) for _ in range(2)]
    (tmp_path / "notes.txt").write_text("")
    for number in range(300):
        store = stores[number % 2]
        store.append(record_line(number))
        for segment in segments(tmp_path):  # The file system's clock is too coarse for this pace, so set the time.
            if segment.stat().st_mtime > number:
                os.utime(segment, (number, number))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 8000
    kept = times(tmp_path)
    assert kept[-90:] == list(range(210, 300)) and kept[0] > 150
    assert (tmp_path / "notes.txt").exists()
    with pytest.raises(UserError, match="larger than --record-max-size"):
        stores[0].append(record_line(300, prompt_tokens=3000))
    assert times(tmp_path) == kept
    shutil.rmtree(tmp_path)
    stores[0].append(record_line(301))
    assert times(tmp_path) == [301]


def test_a_server_without_a_limit_deletes_nothing_that_a_larger_limit_kept(source, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("drafthead.serve.http.recorder.DEFAULT_MAX_BYTES", 4096)
    already_running, larger = RecordStore(tmp_path, None, source), RecordStore(tmp_path, 10**5, source)
    for number in range(100):
        larger.append(record_line(number))
    already_running.append(record_line(100))
    RecordStore(tmp_path, None, source).append(record_line(101))
    assert times(tmp_path) == list(range(102))

    (tmp_path / LIMIT_FILE).unlink()  # Earlier releases did not save the limit.
    for use in (lambda: RecordStore(tmp_path, None, source), lambda: already_running.append(record_line(102))):
        with pytest.raises(UserError, match="such as --record-max-size 1G"):
            use()
    smaller = RecordStore(tmp_path, 4096, source)
    assert times(tmp_path) == list(range(102)) and "oldest records will be deleted" in caplog.text
    smaller.append(record_line(102))
    assert times(tmp_path)[0] > 0


def test_a_full_disk_or_a_kill_spares_earlier_records(source, tmp_path):
    store = RecordStore(tmp_path, 10**6, source)
    store.append(record_line(0))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(record_line(0)) + 10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            store.append(record_line(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    [first] = segments(tmp_path)
    assert first.read_bytes() == record_line(0)
    first.write_bytes(record_line(0) + b"\0\0\n" + record_line(2) + record_line(3)[:20])
    store.append(record_line(4))
    RecordStore(tmp_path, 10**6, source).append(record_line(5))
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


def test_other_files_other_models_and_newer_formats_are_refused(source, other_source, tmp_path):
    folder = tmp_path / "records"
    store = RecordStore(folder, 10**6, source)
    store.append(record_line(0))
    for place, cause in ((folder, "replies of another model"), (tmp_path, "files that are not records")):
        with pytest.raises(UserError, match=cause):
            RecordStore(place, 10**6, other_source)
    assert list(tmp_path.iterdir()) == [folder]
    with pytest.raises(UserError, match="another tokenizer"):
        Turns(other_source.tokenizer, load_prompts(folder)[0]).prompt()
    with pytest.raises(UserError, match="no column, split or subset"):
        load_prompts(folder, split="test")
    header = folder / "records.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        load_prompts(folder)


def test_records_of_format_1_still_open():
    dialogues = load_prompts(STORED / "records-v1")
    assert [(each.token_ids, each.reply_ids) for each in dialogues] == [([8], [9, 10]), ([5, 6, 7], [40, 2])]
    assert Turns(ModelSource(STORED / "target").tokenizer, dialogues[0]).prompt() == [8]
