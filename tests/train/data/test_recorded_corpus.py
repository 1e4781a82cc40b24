"""Training on the folder that `serve-head --record` writes."""

import pytest
from http_rigs import record_line
from tiny import make_target, make_tokenizer, quick_recipe

from drafthead.base.data.records import segments
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError
from drafthead.serve.http.recorder import RecordStore
from drafthead.train.data.corpus import Corpus
from drafthead.train.data.examples import REPLY
from drafthead.train.data.shards import open_corpus
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.state.run_folder import RunFolder


@pytest.fixture(scope="module")
def source(target):
    return ModelSource(target)


def corpus_of(source, folder, output, **settings):
    recipe = load_recipe(None, quick_recipe(source.name, output, data=str(folder), num_samples=None) | settings)
    return Corpus(recipe, source, 32, "engine")


def test_an_empty_folder_and_another_tokenizer_are_refused(source, tmp_path):
    folder = tmp_path / "records"
    store = RecordStore(folder, 10**6, source)
    with pytest.raises(UserError, match="no records yet"):
        corpus_of(source, folder, tmp_path / "run")
    store.append(record_line(0))
    other_source = ModelSource(make_target(tmp_path / "other", tokenizer=make_tokenizer(reverse=True)))
    with pytest.raises(UserError, match="another tokenizer"):
        corpus_of(other_source, folder, tmp_path / "run")


def test_training_takes_the_newest_records_and_resumes_with_them(source, tmp_path):
    folder, run = tmp_path / "records", tmp_path / "run"
    stores = [RecordStore(folder, 10**6, source) for _ in range(2)]
    for number in range(12):
        stores[number % 2].append(record_line(number, prompt_tokens={11: 31, 10: 30}.get(number, 3)))
    corpus = corpus_of(source, folder, run, num_samples=9)
    assert not corpus.generates and dict(corpus.dropped) == {"with a prompt that fills data.max_length (32)": 1}
    run_folder = RunFolder(run)
    run_folder.claim(corpus.recipe, corpus.key)
    run_folder.release()

    for segment in segments(folder):  # A server deletes them between the check and the writing.
        segment.unlink()
    stores[0].append(record_line(50))
    corpus.write(corpus.missing(), start_generator=None)
    corpus.write_manifest()
    rows = open_corpus(corpus.folder).to_list()
    replies = [[token for token, mark in zip(row["tokens"], row["marks"]) if mark == REPLY] for row in rows]
    assert replies == [[30, 30], *([20 + number, 30, 31, 2] for number in range(9, 1, -1))]
    assert corpus.folder.stat().st_mode & 0o777 == 0o700

    assert corpus_of(source, folder, run, num_samples=9).key == corpus.key
    assert corpus_of(source, folder, run, num_samples=8).key != corpus.key
    larger = corpus_of(source, folder, run, num_samples=12)
    assert (larger.size, larger.earlier_size(run_folder.stored_run())) == (10, (9, 9))
    RecordStore(tmp_path / "others", 10**6, source).append(record_line(50))
    assert corpus_of(source, tmp_path / "others", run, num_samples=9).key != corpus.key

    later_rank = corpus_of(source, folder, tmp_path / "new-run")
    assert later_rank.size == 1 and later_rank.key != corpus.key
    sent = []
    corpus.agree(lambda action: sent.append(action()) or sent[0])
    later_rank.agree(lambda _: sent[0])
    assert (later_rank.size, later_rank.key) == (9, corpus.key)
