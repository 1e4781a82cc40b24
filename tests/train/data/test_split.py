"""A conversation alone decides whether its examples are held out."""

import json

import numpy as np
import pytest
from chat_styles import TEMPLATES, dialogue, make_source
from tiny import quick_recipe

from drafthead.heads import load_head
from drafthead.train import train
from drafthead.train.data.batches import Batches
from drafthead.train.data.examples import PROMPT, REPLY, Encoder, Example
from drafthead.train.data.shards import as_dataset
from drafthead.train.data.split import conversation_hashes, split_by_conversation


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def hashes_of(rows, template=TEMPLATES["chatml"], kind="bytes"):
    """Return the set of hashes of each row's examples."""
    encoder = Encoder(make_source(template, kind), 512)
    by_row = [encoder.with_given_replies(dialogue(row)) for row in rows]
    hashes = iter(conversation_hashes(as_dataset([each for row in by_row for each in row]), encoder).tolist())
    return [{next(hashes) for _ in row} for row in by_row]


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("system", [None, "Be brief.\n\nBe kind."])
@pytest.mark.parametrize("style", TEMPLATES)
def test_the_turns_and_repeats_of_a_conversation_share_a_hash(style, system, kind):
    first, again, longer, other = hashes_of(
        [
            chat("Half of 18?", "9", system=system),
            chat("Half of 18?", "It is nine.", system=system),
            chat("Half of 18?", "<think>\nhm\n</think>\n\n9", "And of 8?", "4", system=system),
            chat("And of 8?", "4", system=system),
        ],
        TEMPLATES[style],
        kind,
    )
    assert len(first) == 1 and first == again == longer != other


def test_a_record_of_a_later_turn_has_its_conversations_hash_whatever_the_date():
    encoder = Encoder(make_source(TEMPLATES["chatml"]), 512)
    *_, whole = encoder.with_given_replies(dialogue(chat("Half of 18?", "9", "And of 8?", "4", system="It is Monday.")))
    last_reply = len(whole.marks) - whole.marks[::-1].index(PROMPT)
    record = Example(whole.tokens, [PROMPT] * last_reply + [REPLY] * (len(whole.tokens) - last_reply))
    assert [set(conversation_hashes(as_dataset([record]), encoder).tolist())] == hashes_of(
        [chat("Half of 18?", "9", system="It is Tuesday.")]
    )


@pytest.mark.parametrize(
    ("row", "template"),
    [
        (lambda n: chat("An example.", "Its answer.", f"Question {n}?", "Yes."), TEMPLATES["chatml"]),
        (lambda n: chat("Sum it up.", "Yes.", system=f"Document {n}"), TEMPLATES["chatml"]),
        (lambda n: {"text": f"This is document {n}."}, TEMPLATES["chatml"]),
        (lambda n: chat(f"Question {n}?", "Yes."), None),
    ],
    ids=["few-shot", "fixed-question", "documents", "no-template"],
)
def test_rows_that_begin_alike_are_told_apart(row, template):
    hashes = hashes_of([row(n % 20) for n in range(40)], template)
    assert hashes[:20] == hashes[20:] and len(set.union(*hashes)) == 20


def test_no_row_changes_sides_as_the_data_grow_or_the_seed_changes():
    hashes = np.array([min(each) for each in hashes_of([chat(f"Question {n}?", "Yes.") for n in range(400)])], "u8")
    dataset = as_dataset([Example([1, 2, 3], [PROMPT, REPLY, REPLY])] * 400)
    small, large = Batches(dataset.take(150), None, 64, 4, 0, hashes[:150]), Batches(dataset, None, 8, 4, 1, hashes)
    assert set(small.training) == {index for index in large.training if index < 150}
    assert len(large.held_out) == 8 and not set(large.held_out) & set(large.training)
    assert 15 < 400 - len(large.training) < 40


@pytest.mark.parametrize("hashes", [[1, 2, 1, 2], [2**63, 2**63 + 1] * 2])
def test_small_data_have_a_conversation_on_each_side(hashes):
    split = split_by_conversation(np.arange(4), np.array(hashes, "u8"), 64)
    assert (split.held_out.tolist(), split.training.tolist()) == ([0, 2], [1, 3])


def test_a_single_repeated_prompt_gives_no_held_out_figure(target, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'prompt': 'Again?'})}\n" * 12)
    run = train(**quick_recipe(target, tmp_path / "run", data=str(tmp_path / "a.jsonl"), max_steps=1))
    head = load_head(run.head_path)
    assert (head.config.acceptance_length, head.facts["Held-out examples"]) == (None, "none")
    assert "those of training text" in str(run.report) and "held-out row" not in str(run.report)
