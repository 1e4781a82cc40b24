"""Generating the training text, and continuing with text that is already stored."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from paths import STORED
from rigs import scheduler_of
from safetensors.torch import load_file, save_file
from tiny import CHATML, make_target, make_tokenizer, quick_recipe

from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError, load_head
from drafthead.serve import evaluate
from drafthead.serve.evaluation.cli import build_parser
from drafthead.train import train
from drafthead.train.data.row_digest import RowDigest
from drafthead.train.data.shards import open_corpus
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.run import recipe_to_resume
from drafthead.train.state.run_folder import RunFolder
from drafthead.train.teacher.engine_model import EngineModel
from drafthead.train.teacher.transformers_model import TeacherModel

CPU = torch.device("cpu")
KWARGS = "data.chat_template_kwargs"


def corpus_of(recipe=None, **settings):
    return make_plan(load_recipe(recipe, settings)).corpus


def counting_generator(asked, stop_after=None):
    """Return a generator factory. Each reply is a token that depends on the prompt and the seed."""

    def generate(prompts, seeds, limits, *, temperature, tick, keep, own):
        for index, (prompt, seed) in enumerate(zip(prompts, seeds)):
            if len(asked) == stop_after:
                raise KeyboardInterrupt
            asked.append(prompt)
            keep(index, [40 + (sum(prompt) + seed) % 50, 2])

    return lambda: generate


def written(corpus, start_generator):
    corpus.write(corpus.missing(), start_generator)
    corpus.write_manifest()
    return open_corpus(corpus.folder).to_list()


def test_an_interrupted_shard_keeps_its_replies(target, tmp_path):
    uninterrupted, asked = [], []
    expected = written(
        corpus_of(**quick_recipe(target, tmp_path / "a", num_samples=8)), counting_generator(uninterrupted)
    )
    corpus = corpus_of(**quick_recipe(target, tmp_path / "b", num_samples=8))
    for stop_after in (1, 11):  # It stops once among the prompts, and once among the replies.
        with pytest.raises(KeyboardInterrupt):
            written(corpus, counting_generator(asked, stop_after))
        with max(corpus.folder.rglob("*.journal")).open("ab") as journal:
            journal.write(b'\n["cut sho')
    assert written(corpus, counting_generator(asked)) == expected
    assert sorted(asked) == sorted(uninterrupted)
    assert sorted(path.name for path in corpus.folder.iterdir()) == ["000000.arrow", "manifest.json"]


def test_a_shard_that_another_run_finished_first_is_kept(target, tmp_path):
    first, second = (
        corpus_of(**quick_recipe(target, tmp_path / name, num_samples=8) | {"data.cache_dir": tmp_path / "cache"})
        for name in "ab"
    )
    missing = second.missing()
    written(first, counting_generator([]))
    inode = first.shard(0).stat().st_ino
    second.write(missing, counting_generator([]))
    assert [(path.name, path.stat().st_ino) for path in first.folder.glob("0*")] == [("000000.arrow", inode)]


def make_generator(kind, target):
    if kind == "engine":
        return EngineModel(load_recipe(None, {"target": target}), CPU, 128).generator()
    return TeacherModel.load(ModelSource(target), torch.float32, CPU).generator(ModelSource(target))


def test_the_engine_keeps_pages_only_for_later_turns_of_a_sample(target):
    generator = EngineModel(load_recipe(None, {"target": target, "data.max_num_seqs": 1}), CPU, 128).generator()
    for seed in (0, 1, 2, 2):
        generator([[seed + 5] * 40], [seed], [3], temperature=0, tick=lambda: None)
    assert (len(scheduler_of(generator.engine).pool.cached), generator.engine.stats.cached_tokens) == (2, 32)


@pytest.mark.parametrize("kind", ["engine", "transformers"])
def test_the_generation_config_does_not_shape_the_text(target, tmp_path, kind):
    habits = {
        "eos_token_id": 2, "do_sample": True, "min_p": 0.9, "top_k": 1, "num_beams": 3, "no_repeat_ngram_size": 1,
        "repetition_penalty": 2.0, "suppress_tokens": list(range(3, 130)),
    }  # fmt: skip
    plain, opinionated = make_generator(kind, target), make_generator(kind, make_target(tmp_path, generation=habits))
    for temperature in (0, 1):
        asked, kept = ([[5, 6, 7], [8]], [1, 2], [12, 12]), {}
        replies = opinionated(*asked, temperature=temperature, tick=lambda: None, keep=kept.__setitem__)
        assert replies == plain(*asked, temperature=temperature, tick=lambda: None) == [kept[0], kept[1]]


@pytest.mark.parametrize("kind", ["engine", "transformers"])
def test_a_failed_generation_is_not_stored(tmp_path, kind):
    broken = make_target(tmp_path / "target")
    weights = load_file(f"{broken}/model.safetensors")
    weights["model.norm.weight"] = torch.full_like(weights["model.norm.weight"], torch.nan)
    save_file(weights, f"{broken}/model.safetensors", {"format": "pt"})
    corpus = corpus_of(**quick_recipe(broken, tmp_path / "run"))
    with pytest.raises(UserError, match=r"could not generate a reply.*NaN"):
        written(corpus, lambda: make_generator(kind, broken))
    assert (list(corpus.folder.rglob("*.arrow")), corpus.stored_samples()) == ([], 0)


def test_template_options_in_a_recipe(tmp_path):
    def options(**overrides):
        return load_recipe(tmp_path / "r.yaml", overrides).data.chat_template_kwargs

    (tmp_path / "r.yaml").write_text("target: x\ndata:\n  chat_template_kwargs: {day: 2025-01-31, style: {long: 1}}")
    saved = {"day": "2025-01-31", "style": {"long": 1}}
    assert options() == saved
    assert options(**{f"{KWARGS}.enable_thinking": "false"}) == saved | {"enable_thinking": False}
    assert options(**{KWARGS: '{"effort": "low"}'}) == saved | {"effort": "low"}
    assert options(**{f"{KWARGS}.day": None, f"{KWARGS}.style.dry": True}) == {"style": {"long": 1, "dry": True}}
    assert options(data={"chat_template_kwargs": None}) == {}
    for key, value, cause in ((f"{KWARGS}.tokenize", True, "cannot set tokenize"), (KWARGS, "off", "must be like")):
        with pytest.raises(UserError, match=cause):
            options(**{key: value})


@pytest.mark.slow
def test_template_options_reach_training_and_evaluation(tmp_path, monkeypatch):
    target = make_target(tmp_path / "target", tokenizer=make_tokenizer("{{ mood }}" + CHATML))
    rows = [{"prompt": "a"}, {"prompt": "b", "chat_template_kwargs": {"mood": "own"}}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    run = train(
        **quick_recipe(target, tmp_path / "run", data=tmp_path / "a.json", max_steps=0), **{KWARGS: {"mood": "run"}}
    )
    tokenizer = ModelSource(target).tokenizer
    (folder,) = (tmp_path / "run/data").iterdir()
    assert [tokenizer.decode(row["tokens"][:3]) for row in open_corpus(folder)] == ["run", "own"]

    moods, render = [], type(tokenizer).apply_chat_template
    monkeypatch.setattr(
        type(tokenizer), "apply_chat_template", lambda *args, **kw: moods.append(kw.get("mood")) or render(*args, **kw)
    )
    flag = build_parser().parse_args(["--chat-template-kwargs", '{"mood": "flag"}']).chat_template_kwargs
    for given, expected in ((None, "run"), (flag, "flag")):
        moods.clear()
        evaluate(head=run.head_path, prompts=tmp_path / "a.json", max_tokens=1, chat_template_kwargs=given)
        assert [mood for mood, _ in itertools.groupby(moods)][-2:] == [expected, "own"]


def claim(recipe=None, **settings):
    """Claim the run's folder as a resumed run does, and return its corpus."""
    corpus = make_plan(recipe_to_resume(recipe, settings)).corpus if recipe else corpus_of(**settings)
    folder = RunFolder(corpus.recipe.folder)
    try:
        folder.claim(corpus.recipe, corpus.key, text_rules=corpus.text_rules)
    finally:
        folder.release()
    return corpus


@pytest.mark.parametrize("regenerate", [True, False])
def test_resuming_compares_what_matters(target, tmp_path, regenerate):
    copy = shutil.copytree(target, tmp_path / "copy")
    (tmp_path / "a.csv").write_text("prompt,completion\nHi,Hello\n")
    (tmp_path / "a.json").write_text('{"ask": "Hi", "answer": "Hello"}')
    base = {"target": copy, "output": tmp_path / "run", "data": tmp_path / "a.csv", "data.regenerate": regenerate}
    claim(**base, max_steps=2)
    (tmp_path / "run/head").mkdir()
    for same in (
        {"target": f"{copy}/"},
        {"target": target},
        {"dtype": "float32", "train.optimizer": "muon", "train.epochs": 9, "trust_remote_code": True},
        {"data": tmp_path / "a.json", "data.column": "ask", "num_samples": 5},
        {},
    ):
        claim(**base | same, max_steps=2)
    for change in ({"dtype": "bfloat16"}, {"seed": 1}, {KWARGS: {"mood": "calm"}}):
        with pytest.raises(UserError, match=f"{next(iter(change))} changed"):
            claim(**base | change, max_steps=2)
    make_target(copy, seed=1)
    with pytest.raises(UserError, match="the target's weights or config changed"):
        claim(**base, max_steps=2)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """tests/stored is never regenerated, because it is what users have on disk."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def test_plain_replies_in_a_stored_cache_serve_a_new_run(stored):
    corpus = corpus_of("recipe.yaml", output="new", **{"data.cache_dir": "run-v1/data"})
    assert (corpus.key, corpus.missing()) == ("11549f2dca27a938", [])


def test_a_stored_run_resumes_though_it_now_has_more_stop_tokens(stored, monkeypatch):
    monkeypatch.setattr(ModelSource, "eos_token_ids", frozenset([1, 2]))
    assert corpus_of("recipe.yaml", output="new").key != "11549f2dca27a938"
    for _ in range(2):
        assert claim("recipe.yaml", target="./target/").key == "11549f2dca27a938"


def test_a_run_of_the_first_release_continues_with_its_own_text(stored, monkeypatch):
    """Its folder has a test split, tool calls and reasoning, all of which a new run reads in another way."""
    finished = load_head("run-v1-chats/head").state_dict()
    shutil.rmtree("run-v1-chats/head")
    new = corpus_of("recipe-chats.yaml", output="new", **{"data.cache_dir": "run-v1-chats/data"})
    assert (new.size, new.missing()) == (3, [0, 1])
    with pytest.raises(UserError, match=r"data\.split changed"):
        claim("recipe-chats.yaml", **{"data.split": "test"})
    monkeypatch.setattr("drafthead.train.data.corpus.save_shard", None)
    train("recipe-chats.yaml", resume=True)
    torch.testing.assert_close(load_head("run-v1-chats/head").state_dict(), finished, atol=1e-4, rtol=0)
    assert claim("recipe-chats.yaml").size == 4
    shutil.rmtree("chats")  # The stored text is all that the run needs.
    assert claim("recipe-chats.yaml").size == 4
    Path("other.jsonl").write_text('{"prompt": "Other", "completion": "rows"}')
    with pytest.raises(UserError, match="the data or the target's weights changed"):
        claim("recipe-chats.yaml", data="other.jsonl")


def test_a_run_of_the_first_release_notices_another_target(stored):
    weights = load_file("target/model.safetensors")
    save_file({name: tensor + 1 for name, tensor in weights.items()}, "target/model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="changed"):
        claim("recipe.yaml")


@pytest.mark.parametrize("has_tools", [False, True])
def test_text_with_an_older_rendering_serves_only_its_own_run(target, tmp_path, monkeypatch, has_tools):
    def write_rows(question):
        tools = {"tools": [{"type": "function", "function": {"name": "f"}}]} if has_tools else {}
        (tmp_path / "a.json").write_text(json.dumps({"messages": [{"role": "user", "content": question}], **tools}))

    write_rows("Hi")
    settings = quick_recipe(target, tmp_path / "old", data=tmp_path / "a.json") | {"data.cache_dir": tmp_path / "cache"}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("drafthead.train.data.corpus.TEXT_RULES", 2)
        earlier_release.setattr(RowDigest, "rendering", property(lambda _: None, lambda *_: None), raising=False)
        old = claim(**settings)
        written(old, counting_generator([]))
    (tmp_path / "old/head").mkdir()

    moved = shutil.copy(tmp_path / "a.json", tmp_path / "moved.json")
    for data in (tmp_path / "a.json", moved, moved):
        resumed = claim(**settings | {"data": data})
        assert (resumed.key, resumed.missing()) == (old.key, [])
    new_settings = settings | {"output": tmp_path / "new"}
    new = claim(**new_settings)
    assert new.missing() == ([0] if has_tools else [])

    written(new, counting_generator([]))
    (tmp_path / "new/head").mkdir()
    write_rows("Other")
    with pytest.raises(UserError, match="the data or the target's weights changed"):
        claim(**new_settings)


def test_a_released_run_resumes_though_some_of_its_rows_are_now_dropped(target, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("Hi\nredacted-by-litellm\n")
    settings = quick_recipe(target, tmp_path / "old", data=tmp_path / "a.txt") | {"data.cache_dir": tmp_path / "cache"}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("drafthead.train.data.corpus.TEXT_RULES", 2)
        earlier_release.setattr("drafthead.base.data.conversations.find_placeholder", lambda _: None)
        old = claim(**settings)
        written(old, counting_generator([]))
    (tmp_path / "old/head").mkdir()
    resumed, new = claim(**settings), claim(**settings | {"output": tmp_path / "new"})
    assert (resumed.key, resumed.size, resumed.missing()) == (old.key, 2, [])
    assert (new.size, new.missing()) == (1, [0])


def test_text_begun_by_the_first_release_is_finished_in_place(stored):
    (folder,) = Path("run-v1-chats/data").iterdir()
    for name in ("head", "checkpoints"):
        shutil.rmtree(f"run-v1-chats/{name}")
    for name in ("000001.arrow", "manifest.json"):
        (folder / name).unlink()
    corpus = claim("recipe-chats.yaml")
    assert (corpus.folder, corpus.missing()) == (folder, [1])
    first_shard = (folder / "000000.arrow").read_bytes()
    assert len(written(corpus, None)) == 3  # The second shard has the rows as they are read today.
    assert (folder / "000000.arrow").read_bytes() == first_shard
