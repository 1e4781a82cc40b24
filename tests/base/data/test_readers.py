"""Users' files are read in every supported shape, and the right tokens are marked for training."""

import gzip
import json

import datasets
import pytest
from chat_styles import dialogue
from tiny import CHATML, make_target, make_tokenizer

from drafthead.base.data.chat import encode_chat
from drafthead.base.data.conversations import read_dialogues
from drafthead.base.data.rows import Dropped
from drafthead.base.data.text_files import MAX_ROW_CHARS
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError
from drafthead.train import train
from drafthead.train.data.examples import REPLY, Encoder
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe

QUESTION, ANSWER = 'Café, "naïve"; 你好?', "Yes"
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
CELL = '"Café, ""naïve""; 你好?"'
ROW = json.dumps({"prompt": QUESTION, "completion": ANSWER}, ensure_ascii=False)


def read(path, **options):
    return [dialogue.messages for _, dialogue in read_dialogues(path, Dropped(), **options)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {
            "Messages": [
                {"Role": "User", "Content": [{"type": "text", "text": QUESTION}]},
                {"role": "ASSISTANT", "content": ANSWER},
            ]
        },
        {"messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
        {"instruction": QUESTION, "input": "", "output": ANSWER},
        {"instruction": QUESTION, "instances": [{"input": "", "output": ANSWER}]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {" Question ": QUESTION, "answer": ANSWER, "messages": None},
        CHAT,
    ],
)
def test_every_shape_gives_the_same_messages(row):
    assert dialogue(row).messages == CHAT


@pytest.mark.parametrize(
    ("stored", "tool_choice", "effort"),
    [("none", "none", "none"), (" None", "none", "none"), (None, "auto", None), (3, "auto", None)],
)
def test_a_row_may_set_a_tool_choice_and_a_reasoning_effort(stored, tool_choice, effort):
    read_row = dialogue({"messages": CHAT, "tools": [{"name": "f"}], "tool_choice": stored, "reasoning_effort": stored})
    assert (read_row.tool_choice, read_row.reasoning_effort) == (tool_choice, effort)


def test_open_turns_and_inputs():
    assert dialogue({"turns": ["a", "b"]}).messages == [
        {"role": "user", "content": "a"},
        None,
        {"role": "user", "content": "b"},
        None,
    ]
    assert dialogue({"instruction": "a", "input": "b"}).messages[0]["content"] == "a\n\nb"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f"{ROW}\n{ROW}\n".encode()),
        ("a.JSONL", f"\r\n{ROW}\r\n \r\n{ROW}".encode("utf-8-sig")),
        ("a.jsonl", f"{ROW}\r\n{ROW}\r\n".encode("utf-16")),
        ("a.jsonl", f"{ROW}\n{ROW}\n".encode("utf-16-be")),
        ("a.jsonl.gz", gzip.compress(f"{ROW}\n{ROW}\n".encode(), mtime=0)),
        ("a.json", json.dumps([json.loads(ROW)] * 2, indent=2).encode()),
        ("a.json", f"{ROW}\n{ROW}\n".encode()),
        ("a.csv", f"prompt,completion\n{CELL},Yes\n{CELL},Yes\n".encode()),
        (
            "a.csv",
            f"Our logs, May\r\n\r\nid;Prompt;COMPLETION\r\n1;{CELL};Yes\r\n;;\r\n2;{CELL};Yes\r\n".encode("utf-8-sig"),
        ),
        ("a.tsv", f"prompt\tcompletion\n{CELL}\tYes\n{CELL}\tYes\n".encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == read(tmp_path) == [CHAT, CHAT]


@pytest.mark.parametrize(
    "text",
    [
        '{\n  "prompt": "a\\tb"\n}\n',  # as jq prints rows
        '{"prompt": "a\\tb"},\n',
        '{"prompt": "a\tb"}\n',
        '[{"prompt": "a\\tb", "score": NaN}]',  # as Python writes it
        '[{"prompt": "a\\tb"},]',
        '[{"prompt": "cut \\ud83d"}, {"prompt": "a\\tb"}]',  # Only the first row is lost.
    ],
)
def test_json_that_is_not_quite_standard_is_read(tmp_path, text):
    (tmp_path / "a.jsonl").write_text(text)
    assert read(tmp_path / "a.jsonl") == [[{"role": "user", "content": "a\tb"}, None]]


def test_datasets_formats(tmp_path):
    data = datasets.Dataset.from_list([{"messages": CHAT}] * 2)
    data.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict({"test": data.select([0]), "train": data}).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "saved") == [CHAT, CHAT]
    assert read(tmp_path / "saved", split="test") == [CHAT]


def test_a_hub_name_goes_to_datasets(monkeypatch):
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *args, split: asked.append((*args, split)) or [{"messages": CHAT}]
    )
    assert read("someone/logs", split="dev", subset="en") == [CHAT]
    assert asked == [("someone/logs", "en", "dev")]


def test_text_files_named_columns_and_long_arrays(tmp_path):
    (tmp_path / "a.txt").write_text("one\n\n two \n")
    (tmp_path / "a.csv").write_text("Ask\none\ntwo\n")
    assert (
        read(tmp_path / "a.txt")
        == read(tmp_path / "a.csv", column="ask")
        == [[{"role": "user", "content": x}, None] for x in ("one", "two")]
    )
    (tmp_path / "a.json").write_text(
        json.dumps([{"prompt": f"{index} " + "x" * 9000} for index in range(700)], indent=1)
    )
    assert [int(messages[0]["content"].split()[0]) for messages in read(tmp_path / "a.json")] == list(range(700))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", f'{ROW}\n\n{{"prompt": "cut\n{ROW}\n'.encode(), "line 3: the row is not valid JSON"),
        ("a.json", f"[{ROW},\n{ROW}".encode(), "line 2: the file ends"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2: the text is not UTF-8"),
        ("a.jsonl", b'{"ask": "a"}', "line 1: no column is named.*has ask"),
        ("a.jsonl", b'{"prompt": "' + b"x" * 3 * MAX_ROW_CHARS + b'"}', "line 1: the row is longer"),
        ("a.txt", b"a\n" + b"x" * 3 * MAX_ROW_CHARS, "line 2: the row is longer"),
        ("a.csv", b"prompt\nfine\none, two\n", "line 3: the row has more cells"),
        ("a.csv", b'prompt\n"never closed\nmore\n', "line 2: the row is not valid CSV"),
        ("a.csv", b"ask\na\n", "line 1: no header"),
        ("a.parquet", b"junk", "cannot be read"),
        ("a.xlsx", b"junk", "not a kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_line_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(tmp_path / name)


def test_dropped_rows_are_counted_before_the_model_loads(target, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelSource, "load_transformers", None)
    rows = [
        {"prompt": " "},
        {"prompt": "a"},
        {"prompt": "b"},
        {"messages": [{"role": "wizard"}]},
        {"prompt": "x" * 300, "completion": "y"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(UserError, match="nothing to learn") as error:
        train(target=target, data=tmp_path / "a.jsonl", output=tmp_path / "run", **{"data.regenerate": False})
    for count in (
        "2 with no reply (first: ",
        "1 with no prompt",
        "1 with the unknown role 'wizard'",
        "1 with a prompt that fills",
    ):
        assert count in str(error.value)
    assert not (tmp_path / "run").exists()


def test_the_cache_key_covers_what_affects_the_replies(target, tmp_path):
    def key(**overrides):
        return make_plan(load_recipe(None, {"target": target, "data": tmp_path / "a.txt"} | overrides)).corpus.key

    (tmp_path / "a.txt").write_text("one\ntwo\n")
    changes = [
        {},
        {"seed": 1},
        {"data.quantization": "q8_0"},
        {"num_samples": 1},
        {"data.temperature": 1},
        {"data.max_new_tokens": 9},
    ]
    changes += [
        {"target": make_target(tmp_path / "tuned", seed=1)},
        {"target": make_target(tmp_path / "t", tokenizer=make_tokenizer(f"!{CHATML}"))},
    ]
    keys = [key(**change) for change in changes]
    assert key(head_type="medusa", max_steps=1, dtype="bfloat16") == keys[0]
    (tmp_path / "a.txt").write_text("one\nthree\n")
    assert len({*keys, key()}) == len(changes) + 1


LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}<|end_header|>\n\n"
    "{{ m.content | trim }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant<|end_header|>\n\n{% endif %}"
)
# Only the last turn keeps its thinking, as in Qwen3. The second template also opens the thinking for the model.
THINKING = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
OPENS_THINKING = THINKING.replace("assistant\n", "assistant\n<think>")


@pytest.mark.parametrize(
    ("template", "supervised"),
    [
        (CHATML, ["<think>hm</think>A<|im_end|><think>so</think>B<|im_end|>"]),
        (LLAMA3, ["<think>hm</think>A<|im_end|><think>so</think>B<|im_end|>"]),
        (THINKING, ["<think>hm</think>A<|im_end|>", "<think>so</think>B<|im_end|>"]),
        (OPENS_THINKING, ["hm</think>A<|im_end|>", "so</think>B<|im_end|>"]),
    ],
    ids=["chatml", "llama3", "thinking", "opens-thinking"],
)
def test_masks_come_from_the_template(tmp_path, template, supervised):
    source = ModelSource(make_target(tmp_path, tokenizer=make_tokenizer(template)))
    turns = zip(
        ["system", "user", "assistant", "user", "assistant"],
        ["Be brief", "A?", "<think>hm</think>A", "B?", "<think>so</think>B"],
    )
    messages = [{"role": role, "content": content} for role, content in turns]
    examples = Encoder(source, 256).with_given_replies(dialogue(messages))
    assert [
        source.tokenizer.decode([t for t, mark in zip(x.tokens, x.marks) if mark == REPLY]) for x in examples
    ] == supervised
    served = encode_chat(source.tokenizer, messages[:4])
    assert examples[-1].tokens[: len(served)] == served
    assert examples[-1].marks[len(served) - 1] != examples[-1].marks[len(served)] == REPLY
    assert examples[-1].tokens.count(0) == (template == LLAMA3)


def test_tools_and_regenerated_turns(tmp_path):
    template = "{{ tools | tojson if tools }}" + CHATML.replace(
        "m.content", "m.tool_calls | tojson if m.tool_calls else m.content"
    )
    source = ModelSource(make_target(tmp_path, tokenizer=make_tokenizer(template)))
    encoder, decode = Encoder(source, 512), source.tokenizer.decode
    call = [{"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}, {"role": "tool", "content": "42"}]
    (example,) = encoder.with_given_replies(dialogue({"messages": [CHAT[0], *call, CHAT[1]], "tools": [{"name": "f"}]}))
    assert decode(example.tokens).startswith('[{"type": "function", "function": {"name": "f", ')
    assert (
        decode([t for t, mark in zip(example.tokens, example.marks) if mark == REPLY])
        == '[{"id": "", "type": "function", "function": {"name": "f", "arguments": {}}}]<|im_end|>Yes<|im_end|>'
    )
    new = source.tokenizer.encode("New<|im_end|>")
    (example,) = encoder.with_fixed_reply(dialogue(CHAT + CHAT), new)
    assert decode(example.tokens).count("New") == 2
    assert ANSWER not in decode(example.tokens)
