"""The training text is what the served model would see and generate."""

import json

import pytest
from chat_styles import END, TEMPLATES, WORDS, dialogue, make_source, reply_spans
from hypothesis import given, settings
from hypothesis import strategies as st

from drafthead.base.data.chat import encode, encode_chat, render_chat
from drafthead.base.data.conversations import to_dialogues
from drafthead.base.data.rows import Dropped, Unusable
from drafthead.heads import UserError
from drafthead.train.data.examples import Encoder

CHATML = TEMPLATES["chatml"]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map("".join).filter(str.strip)
THOUGHT_FIELDS = ["content", "reasoning_content", "reasoning", "thinking"]
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oban"}'}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


TOOL_CHAT = [user("When?"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "14:05"}, assistant("Two")]


def learn(template, row, max_length=999, **template_kwargs):
    """Return the texts that are trained on, and the count of what was left out."""
    source, dropped = make_source(template), Dropped()
    encoder = Encoder(source, max_length, template_kwargs)
    examples = encoder.with_given_replies(dialogue(row), lambda reason: dropped.note(reason, "row"))
    return [source.tokenizer.decode(reply) for _, reply in reply_spans(examples)], dropped


def expected_reply(style, thinks, thought, answer):
    if style == "r1":
        return f"{thought or ''}\n</think>\n\n{answer}"
    if style == "qwen3":
        return f"<think>\n{thought or ''}\n</think>\n\n{answer}" if thinks else answer
    return {"chatml": answer, "mistral": " " + answer.strip()}.get(style, answer.strip())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("style", TEMPLATES)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    system=st.none() | TEXTS,
    turns=st.lists(st.tuples(TEXTS, st.none() | TEXTS.map(str.strip), TEXTS), min_size=1, max_size=3),
    field=st.sampled_from(THOUGHT_FIELDS),
    thinks=st.booleans(),
)
def test_supervised_tokens_are_what_follows_the_served_prompt(style, kind, system, turns, field, thinks):
    source = make_source(TEMPLATES[style], kind)
    tokenizer, reasons = source.tokenizer, style in ("r1", "qwen3")
    messages, expected = [{"role": "system", "content": system}] if system else [], []
    for question, thought, answer in turns:
        thought, answer = (thought, answer.lstrip()) if reasons else (None, answer)
        messages.append(user(question))
        prompt = render_chat(tokenizer, messages, enable_thinking=thinks)
        expected.append((prompt, expected_reply(style, thinks, thought, answer) + END))
        if thought and field == "content":
            messages.append(assistant(f"<think>\n{thought}\n</think>\n\n{answer}"))
        else:
            messages.append(assistant(answer, **({field: thought} if thought else {})))

    examples = Encoder(source, 999, {"enable_thinking": thinks}).with_given_replies(dialogue(messages))
    for (before, reply), (prompt, generated) in zip(reply_spans(examples), expected, strict=True):
        assert before == encode(tokenizer, prompt, add_special_tokens=False)
        assert tokenizer.decode(before + reply) == prompt + generated
        usual = encode(tokenizer, prompt + generated, add_special_tokens=False)
        if usual[: len(before)] == before:
            assert before + reply == usual


def test_a_reply_that_would_merge_with_the_prompt_gets_tokens_of_its_own():
    source = make_source(CHATML, "sentencepiece")
    prompt = encode_chat(source.tokenizer, [user("a")])
    finished = encode_chat(source.tokenizer, [user("a"), assistant("\nthe")], add_generation_prompt=False)
    assert finished[: len(prompt)] != prompt
    ((before, reply),) = reply_spans(Encoder(source, 99).with_given_replies(dialogue([user("a"), assistant("\nthe")])))
    assert (before, "".join(source.tokenizer.convert_ids_to_tokens(reply))) == (prompt, "\nthe" + END)


@pytest.mark.parametrize(
    ("template", "content", "generated"),
    [
        (TEMPLATES["r1"], "so\n</think>\n\nA", "so\n</think>\n\nA"),  # as a server returns it
        (TEMPLATES["r1"].replace("<think>\n", ""), "<think>so</think>A", "<think>so</think>A"),
        (TEMPLATES["r1"].replace("think>", "thought>"), "<thought>\nso</thought>A", "so</thought>A"),
        (CHATML, "Write </think> to stop", "Write </think> to stop"),
    ],
    ids=["already-open", "cuts-only", "other-tags", "mere-mention"],
)
def test_reasoning_in_the_content(template, content, generated):
    assert learn(template, [user("Q"), assistant(content)]) == ([generated + END], {})


@pytest.mark.parametrize(
    ("form", "generated"),
    [
        ("{{ c.function.arguments | tojson }}", '{"port": "Oban"}'),
        ("{% for key, value in c.function.arguments | items %}{{ key }}={{ value }}{% endfor %}", "port=Oban"),
        ("{{ 'json ' + c.function.arguments }}", 'json {"port": "Oban"}'),
    ],
    ids=["dumps", "loops", "joins"],
)
def test_tool_calls_in_every_wire_format(form, generated):
    template = CHATML.replace("<|end|>", "{% for c in m.tool_calls %}" + form + "{% endfor %}<|end|>")
    parsed = {"name": "tide", "arguments": {"port": "Oban"}}
    for call in (
        assistant(None, tool_calls=[CALL]),
        assistant(None, tool_calls=json.dumps([CALL])),
        assistant("", tool_calls=[{"function": parsed}]),
        assistant(None, function_call=CALL["function"]),
        {"from": "function_call", "value": json.dumps(parsed)},
    ):
        assert learn(template, [TOOL_CHAT[0], call, *TOOL_CHAT[2:]]) == ([generated + END, "Two" + END], {})
    assert generated in render_chat(make_source(template).tokenizer, TOOL_CHAT[:3])


def test_arguments_that_are_not_json_are_refused():
    call = assistant(None, tool_calls=[{"function": {"name": "tide", "arguments": '{"port": '}}])
    with pytest.raises(UserError, match="arguments of a tool call are not valid JSON"):
        render_chat(make_source(CHATML.replace("m.content", "m.tool_calls | string")).tokenizer, [user("Q"), call])


@pytest.mark.parametrize("stored", THOUGHT_FIELDS[1:])
@pytest.mark.parametrize("read", [*THOUGHT_FIELDS[1:]])
def test_reasoning_reaches_the_field_that_the_template_reads(stored, read):
    template = CHATML.replace("m.content", f"m.{read} | default('') + m.content")
    assert learn(template, [user("Q"), assistant("A", **{stored: "so "})]) == (["so A" + END], {})


def test_any_field_that_the_template_reads_is_passed_on():
    template = CHATML.replace("m.content", "m.channel | default('') + m.content")
    assert learn(template, [user("Q"), assistant("A", channel="final:")])[0] == ["final:A" + END]


@pytest.mark.parametrize(
    ("template", "row", "learned", "counted"),
    [
        (CHATML, TOOL_CHAT, ["Two"], "1 turns with a tool call that the chat template has no place for"),
        (CHATML, {"prompt": "Q", "answer": "A", "tools": [{"name": "f"}]}, ["A"], "1 lists of tools that"),
        (CHATML, [user("Q"), assistant("A", thinking="so")], ["A"], "1 turns' reasoning, which the chat template has"),
        (CHATML, [user("Q"), assistant("A"), user("R"), assistant(" "), user("S")], ["A"], "2 turns with no reply"),
        (CHATML, [user("Q"), assistant("A"), *[user("x" * 999), assistant("B")] * 2], ["A"], "2 turns with a prompt"),
        (
            TEMPLATES["gemma"],
            [user("Q"), assistant("A"), user("R"), user("S"), assistant("B")],
            ["A"],
            "1 turns that the chat template refuses (first: row: Speakers must take turns)",
        ),
    ],
    ids=["call", "tools", "reasoning", "empty", "long", "refused"],
)
def test_nothing_vanishes_uncounted(template, row, learned, counted):
    texts, dropped = learn(template, row)
    assert texts == [text + END for text in learned]
    assert str(dropped).startswith(counted)
    assert len(dropped) == 1


def test_losses_are_counted_when_the_target_generates_the_replies():
    source, reasons = make_source(CHATML), []
    encoder, reply = Encoder(source, 99), source.tokenizer.encode("A" + END, add_special_tokens=False)
    Encoder(make_source(None), 99).check(dialogue(TOOL_CHAT), reasons.append)
    encoder.with_fixed_reply(dialogue({"turns": ["Q", "x" * 99]}), reply, reasons.append)
    assert list(map(str, reasons)) == [
        "turns with a tool call that the chat template has no place for",
        "turns with a prompt that fills data.max_length (99)",
    ]


def test_a_rows_template_options_override_the_runs():
    row = {"messages": [user("Q"), assistant("A", reasoning="so")]}
    texts, dropped = learn(TEMPLATES["qwen3"], row, enable_thinking=False)
    assert (texts, list(dropped)) == (["A" + END], ["turns' reasoning, since the prompt turns thinking off"])
    for options in ({"enable_thinking": True}, '{"enable_thinking": true}'):
        texts, _ = learn(TEMPLATES["qwen3"], row | {"chat_template_kwargs": options}, enable_thinking=False)
        assert texts == ["<think>\nso\n</think>\n\nA" + END]
    dropped = Dropped()
    assert not list(to_dialogues([("row", row | {"chat_template_kwargs": {"chat_template": "x"}})], dropped))
    assert "cannot set chat_template" in str(dropped)


@pytest.mark.parametrize("style", ["chatml", "llama3", "mistral", "gemma"])
def test_rendered_text_is_not_rendered_again(style):
    source = make_source(TEMPLATES[style])
    tokenizer, encoder = source.tokenizer, Encoder(source, 99)
    served, chat = encode_chat(tokenizer, [user("Q")]), [user("Q"), assistant("A")]
    prompt, whole = render_chat(tokenizer, chat[:1]), render_chat(tokenizer, chat, add_generation_prompt=False)
    (document,) = encoder.with_given_replies(dialogue({"text": whole}))
    assert tokenizer.decode(document.tokens) == "<s>" + whole.removeprefix("<s>")
    assert encoder.turns(dialogue({"text": whole})).prompt() == served
    given_reply = encoder.with_given_replies(dialogue({"prompt": prompt, "completion": "A"}))
    assert given_reply == encoder.with_given_replies(dialogue(chat))
    assert "<b>Q" in tokenizer.decode(encoder.turns(dialogue({"prompt": "<b>Q"})).prompt())
    with pytest.raises(Unusable) as error:
        encoder.check(dialogue({"text": prompt[: prompt.index("Q")]}))
    assert "already rendered" in error.value.detail


def test_a_base_models_prompt_has_one_bos():
    encoder = Encoder(make_source(None), 99)
    assert encoder.turns(dialogue("<s>the")).prompt() == encoder.turns(dialogue("the")).prompt()
