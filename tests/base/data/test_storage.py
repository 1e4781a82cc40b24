"""Every kind of storage gives the same rows, and only the rows that were asked for are read."""

import gzip
import json

import datasets
import pytest
from chat_styles import TEMPLATES, make_source

from drafthead.base.data.conversations import read_dialogues
from drafthead.base.data.rows import Dropped
from drafthead.heads import UserError
from drafthead.serve.evaluation.prompts import load_prompts
from drafthead.train.data.examples import Encoder

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: one/a*}
  - {split: test, path: [one/b*]}
- config_name: de
  data_files: two/**
---
"""
SHARDS = [f"data/{split}-00000-of-00001-0a1b.jsonl" for split in ("test_sft", "train_gen", "train_sft")]


def prompts(path, **options):
    return [dialogue.messages[0]["content"] for _, dialogue in read_dialogues(path, Dropped(), **options)]


def fill(folder, names):
    """Create the files, each with its own name as its only prompt."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(CARD if name == "README.md" else json.dumps({"prompt": name}))


def tool_row(name, properties, arguments, required=()):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}],
    }


def test_rows_with_tools_give_the_same_tokens_from_every_format(tmp_path):
    nullable = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    rows = [
        tool_row("tide", {"port": {"type": "string"}, "n": {"type": "number"}}, {"port": "Oban", "n": 2}),
        tool_row("add", {"n": {"type": "number", "default": 1}, "unit": nullable}, {"n": 2.5, "unit": None}, ["unit"]),
        tool_row("now", {}, {}) | {"chat_template_kwargs": {"mood": "calm"}},
    ]
    rows[0]["chat_template_kwargs"], rows[1]["chat_template_kwargs"] = {"tone": "dry"}, {}
    calls = "{{ m.tool_calls | tojson if m.tool_calls is defined }}<|end|>"
    source = make_source(
        "{{ tools | tojson if tools }}{{ mood }}{{ tone }}" + TEMPLATES["chatml"].replace("<|end|>", calls)
    )
    expected = [
        source.tokenizer.apply_chat_template(
            row["messages"], tools=row["tools"], return_dict=False, **row["chat_template_kwargs"]
        )[:-1]
        for row in rows
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.json").write_text(json.dumps(rows))
    table = datasets.Dataset.from_list(rows)
    assert table[0]["tools"] != rows[0]["tools"]  # Arrow has padded them.
    table.to_parquet(tmp_path / "a[1].parquet")
    table.to_json(tmp_path / "exported.jsonl")
    table.with_format("numpy").save_to_disk(tmp_path / "saved")
    for path in tmp_path.iterdir():
        found = [Encoder(source, 999).with_given_replies(row)[0].tokens for _, row in read_dialogues(path, Dropped())]
        assert found == expected, path.name


def test_an_empty_cell_of_pandas_is_no_text(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"instruction": "a", "input": float("nan")}))
    assert prompts(tmp_path / "a.jsonl") == ["a"]


@pytest.mark.parametrize(
    ("names", "options", "chosen"),
    [
        (["test.jsonl", "train.jsonl", "my_train2.jsonl"], {}, ["my_train2.jsonl", "train.jsonl"]),
        (["dev.jsonl", "train.jsonl"], {"split": "validation"}, ["dev.jsonl"]),
        (["test/part-00000-of-00001.json", "train/a.json"], {"split": "test"}, ["test/part-00000-of-00001.json"]),
        (["a.jsonl", "latest.jsonl", "test.jsonl"], {}, ["a.jsonl", "latest.jsonl"]),
        (["test.jsonl"], {}, ["test.jsonl"]),
        (["Train.JSONL", "TEST.jsonl", "test/notes.py"], {}, ["Train.JSONL"]),
        (["train/a.jsonl", "test.jsonl"], {"split": "test"}, ["test.jsonl"]),
        ([f"en/{name[5:]}" for name in SHARDS], {"subset": "en", "split": "train_sft"}, [f"en/{SHARDS[2][5:]}"]),
        (SHARDS, {"split": "train_sft"}, SHARDS[2:]),
        (["red.jsonl", "blue.jsonl"], {"split": "red+blue"}, ["red.jsonl", "blue.jsonl"]),
        (["a.jsonl", "b.jsonl", "c.jsonl", "d.jsonl"], {"split": "train[1:-50%]"}, ["b.jsonl"]),
        (["en/train.jsonl", "de/train.jsonl", "de/test.jsonl"], {"subset": "de"}, ["de/train.jsonl"]),
        (["README.md", "one/a.json", "one/b.json", "two/c.json"], {"subset": "en", "split": "test"}, ["one/b.json"]),
        (["README.md", "one/a.json", "two/x/c.json"], {"subset": "de"}, ["two/x/c.json"]),
        (["a.json", "dataset_info.json", "LICENSE.txt", ".cache/b.json", "r/run.json", "r/c.json"], {}, ["a.json"]),
    ],
)
def test_a_folder_gives_the_files_asked_for(tmp_path, names, options, chosen):
    fill(tmp_path / "data [v2]", names)
    assert prompts(tmp_path / "data [v2]", **options) == chosen


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (SHARDS, {}, "no split train, only test_sft, train_gen, train_sft"),
        (["train.jsonl"], {"split": "test"}, "no split test, only train"),
        (["a.jsonl"], {"split": "test"}, "has no splits"),
        (["a.jsonl"], {"split": "train[x]"}, "is not a split"),
        (["a.jsonl"], {"subset": "en"}, "no subset en"),
        (["README.md", "one/a.json", "two/c.json"], {}, "has the subsets en, de"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(tmp_path, names, options, cause):
    fill(tmp_path / "data", names)
    with pytest.raises(UserError, match=cause):
        prompts(tmp_path / "data", **options)


def test_a_file_is_the_split_that_its_name_says(tmp_path):
    fill(tmp_path, ["test.jsonl"])
    assert prompts(tmp_path / "test.jsonl") == prompts(tmp_path / "test.jsonl", split="test") == ["test.jsonl"]
    with pytest.raises(UserError, match="none named dev"):
        prompts(tmp_path / "test.jsonl", split="dev")


def test_saved_splits_of_any_name_and_unused_columns(tmp_path):
    def table(prompt):
        return datasets.Dataset.from_list([{"prompt": prompt, "audio": b"\0" * 600_000}])

    datasets.DatasetDict({name: table(name) for name in ("train_sft", "train_gen")}).save_to_disk(tmp_path / "saved")
    table("a").to_parquet(tmp_path / "a.parquet")
    assert prompts(tmp_path / "saved", split="train_gen") == ["train_gen"]
    assert prompts(tmp_path / "a.parquet") == ["a"]
    with pytest.raises(UserError, match="no split train, only train_gen, train_sft"):
        prompts(tmp_path / "saved")


def test_reading_stops_at_the_last_prompt_asked_for(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"prompt": ""}\n{"prompt": "a"}\nnot JSON')
    assert [row.messages[0]["content"] for row in load_prompts(tmp_path / "a.jsonl", num_prompts=1)] == ["a"]
    asked, rows = [], iter([{"prompt": "a"}] * 5)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **options: asked.append(options) or rows)
    assert len(load_prompts("someone/logs", num_prompts=2, split="test")) == 2
    assert (asked, len(list(rows))) == ([{"split": "test", "streaming": True}], 3)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:12] + b"\xff" * 20 + data[32:], lambda data: data[:-9], lambda data: data[:-8] + bytes(8)],
    ids=["stream", "cut", "checksum"],
)
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.gz"])
def test_a_damaged_gzip_file_gets_a_plain_error(tmp_path, name, damage):
    text = "\n".join(json.dumps({"prompt": f"row {number}"}) for number in range(99))
    (tmp_path / name).write_bytes(damage(gzip.compress(text.encode())))
    with pytest.raises(UserError, match=f"{name} is cut short or damaged"):
        prompts(tmp_path / name)
