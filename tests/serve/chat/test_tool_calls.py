"""Tools and reasoning reach the prompt, and are parsed from the reply, in each family's format. No model runs."""

import enum
import itertools
import json
from typing import Literal

import pydantic
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from tiny import EOS
from tool_styles import (
    ANALYSIS,
    HELLO,
    OSLO,
    OSLO_JSON,
    THREE,
    THREE_JSON,
    answer,
    encoded,
    hermes,
    tokenizer_of,
    tokens_of,
)

from drafthead.serve.openai.replies import ReplyFormatter
from drafthead.serve.request import Output, Request
from drafthead.serve.scheduling.reply import ReplyBuilder


def tagged(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return hermes(f"<function={name}>\n{parameters}</function>")


def gemma(*calls):
    return "".join(f"<|tool_call>call:{call}<tool_call|>".replace("`", '<|"|>') for call in calls)


def glm(name, gap="", **arguments):
    tags = (f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in arguments.items())
    return f"<tool_call>{name}{gap}{''.join(tags)}</tool_call>"


TAGGED_OSLO = tagged("weather", city="Oslo")
BARE_OSLO = TAGGED_OSLO.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
QUOTING = '<tool_call>{"a": 1}</tool_call> 丸🙂'
REPLIES = [
    ("hermes", hermes(OSLO_JSON, THREE_JSON), "", "", [OSLO, THREE]),
    ("hermes", f"One moment.\n\n{hermes(OSLO_JSON)}\n", "", "One moment.", [OSLO]),
    ("hermes", f"<tool_call>[{OSLO_JSON}, {THREE_JSON}]", "", "", [OSLO, THREE]),
    (
        "hermes",
        hermes('{"arguments": "{\\"days\\": 3}", "name": "wait"}', '{"name": "wait"}'),
        "",
        "",
        [THREE, ("wait", {})],
    ),
    (
        "hermes",
        hermes(json.dumps({"name": "weather", "arguments": {"city": QUOTING}})),
        "",
        "",
        [("weather", {"city": QUOTING})],
    ),
    ("hermes", f"{hermes(OSLO_JSON)}<tool_call>{{oops", "", "<tool_call>{oops", [OSLO]),
    ("qwen3", f"<think>\nHm.\n\nYes.\n</think>\n\n{hermes(OSLO_JSON)}", "Hm.\n\nYes.", "", [OSLO]),
    ("qwen3", "\n<think>\nHm.\n</think>\n\n  code\n", "Hm.", "  code\n", []),
    ("qwen3", f"<think>Maybe {hermes(OSLO_JSON)}</think>No.", f"Maybe {hermes(OSLO_JSON)}", "No.", []),
    ("qwen3", "<think>Never ending", "Never ending", "", []),
    (
        "qwen3.5",
        f"Hm.\n</think>\n\n{tagged('weather', city='Oslo')}\n{tagged('wait', days=3)}",
        "Hm.",
        "",
        [OSLO, THREE],
    ),
    (
        "qwen3.5",
        f"</think>{tagged('weather', city=' 12', more=[1], on=True)}",
        "",
        "",
        [("weather", {"city": " 12", "more": [1], "on": True})],
    ),
    ("llama3", '{"name": "weather", "parameters": {"city": "Oslo"}}', "", "", [OSLO]),
    ("llama3", f"<|python_tag|>{OSLO_JSON}; {THREE_JSON}", "", "", [OSLO, THREE]),
    ("mistral", f'[TOOL_CALLS] [{OSLO_JSON[:-1]}, "id": "abcdefghi"}}, {THREE_JSON}]', "", "", [OSLO, THREE]),
    (
        "magistral",
        '[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]wait{"days": 3}',
        "Hm.",
        "Wait.",
        [OSLO, THREE],
    ),
    ("granite", f"<|tool_call|>[{OSLO_JSON}, {THREE_JSON}]", "", "", [OSLO, THREE]),
    ("granite", f"<tool_call>[{OSLO_JSON}]", "", "", [OSLO]),
    ("granite", '[{"arguments": {"days": 3}, "name": "wait"}]', "", "", [THREE]),
    ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>Go to Oslo", "Hm.", "Go to Oslo", []),
    (
        "gpt-oss",
        f'{ANALYSIS}<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{{"days": 3}}',
        "Hm.",
        "",
        [THREE],
    ),
    (
        "gpt-oss",
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        ' to=functions.wait<|channel|>commentary json<|message|>{"days": 3}',
        "",
        "Wait.",
        [THREE],
    ),
    (
        "own template",
        "<|muse|>Hm.<|/muse|>Wait.<|use|>weather\ncity: Oslo<|/use|><|use|>wait\ndays: 3<|/use|>",
        "Hm.",
        "Wait.",
        [OSLO, THREE],
    ),
    *(
        (family, text, "Hm.", content, calls)
        for family in ("qwen3.5", "qwen3.5 with own template")
        for text, content, calls in [
            (f"Hm.\n\n{TAGGED_OSLO}\n{tagged('wait', days=3)}", "", [OSLO, THREE]),
            (f"Hm.\n{TAGGED_OSLO}\n</think>\n\n", "", [OSLO]),
            (f"Hm.</think>Wait.\n{BARE_OSLO}\n</tool_call>", "Wait.", [OSLO]),
            (f"Hm.</think>{BARE_OSLO}\n{BARE_OSLO}", "", [OSLO, OSLO]),
            (f"Hm.</think>{TAGGED_OSLO.replace('</function>', '')}", "", [OSLO]),
            ("Hm.</think><function=wait>< parameter = days >3</ parameter ></function>", "", [THREE]),
        ]
    ),
    ("qwen3", f"<think>Hm.\n{hermes(OSLO_JSON)}", "Hm.", "", [OSLO]),
    ("qwen3", f"<think>Or {hermes(OSLO_JSON)}</think>{hermes(THREE_JSON)}", f"Or {hermes(OSLO_JSON)}", "", [THREE]),
    ("qwen3", "<think>Hm. <tool_call>{oops", "Hm. <tool_call>{oops", "", []),
    ("glm", f"<think>Hm.</think>Wait.{glm('weather', city='Oslo')}{glm('wait')}", "Hm.", "Wait.", [OSLO, ("wait", {})]),
    ("glm", "\n<think>Hm.\n" + glm("wait", "\n", days=3), "Hm.", "", [THREE]),
    ("glm", glm("weather", city=" a</arg_value>b\n"), "", "", [("weather", {"city": " a</arg_value>b\n"})]),
    (
        "gemma4",
        "<|channel>thought\nHm.\n<channel|>" + gemma("weather{city:`Oslo`}", "wait{days:3}"),
        "Hm.",
        "",
        [OSLO, THREE],
    ),
    ("gemma4", "<|channel>thought\nHm." + gemma("wait(days: `3`)", "wait{}"), "Hm.", "", [THREE, ("wait", {})]),
    ("gemma4", "<|channel>thought\n<channel|>Hello<channel|>", "", "Hello", []),
    (
        "gemma4",
        gemma('weather{city:12,`a b`:[{x:`}, "\\n`,y:None},[true,-1.5],``]}'),
        "",
        "",
        [("weather", {"city": "12", "a b": [{"x": '}, "\\n', "y": None}, [True, -1.5], ""]})],
    ),
    ("granite3.3", "<think>Hm.</think>\n<response>\nIt is 9.\n</response>\n", "Hm.", "It is 9.", []),
    (
        "granite3.3",
        "<think>Hm.</think><response><response>9</response>.</response>",
        "Hm.",
        "<response>9</response>.",
        [],
    ),
    ("granite3.3", "<think>Hm.</think>End with </response>", "Hm.", "End with </response>", []),
    ("granite3.3", f"<think>Hm.</think><response>Wait.</response><|tool_call|>[{OSLO_JSON}]", "Hm.", "Wait.", [OSLO]),
]
NO_CALLS = [
    ("granite3.3", "<response>9</response>"),
    ("glm", glm("launch")),
    ("glm", "<tool_call>wait<arg_key>days</arg_key><arg_value>3</tool_call>"),
    ("gemma4", gemma("weather{city:`Oslo}")),
    ("gemma4", gemma("wait{days:[3}")),
    ("gemma4", gemma("wait{days:" + "[" * 1200)),
    ("qwen3", "Write <function=wait> or <function=launch></function>."),
    ("hermes", hermes('{"name": "weather", "arguments": {"city": }}', OSLO_JSON)),
    ("hermes", hermes('{"name": "launch", "arguments": {}}')),
    ("hermes", hermes('{"name": "wait", "arguments": [3]}')),
    ("hermes", hermes('{"name": "wait", "arguments": {"days": NaN}}')),
    ("hermes", hermes('{"name": "wait", "days": 3}')),
    ("hermes", hermes('{"name": ["wait"]}')),
    ("hermes", hermes("[]")),
    ("hermes", "<tool_call>" + "[" * 2000),
    ("hermes", "\n Write <tool_call> and then <think>, or <tool_ \n"),
    ("qwen3", "Write <think> and </think>.\n"),
    ("qwen3", "<tool_call><function=wait><parameter=days>3</function></tool_call>"),
    ("llama3", '{"name": "Ada", "age": 36}'),
    ("llama3", f"You could send {OSLO_JSON}"),
    ("mistral", "[TOOL_CALLS][{'name': 'wait'}]"),
    ("granite", '<|tool_call|>[{"name": "wait", "arguments": {"days": 3}'),
    ("own template", "Well. <|use|>launch\nat: once<|/use|>"),
    ("plain", hermes(OSLO_JSON)),
]


@pytest.mark.parametrize(("family", "text", "reasoning", "content", "calls"), REPLIES)
def test_replies_are_split_into_their_parts(family, text, reasoning, content, calls):
    tokens, expected = tokens_of(family, text), (reasoning, content, calls, "tool_calls" if calls else "stop")
    assert answer(family, tokens) == answer(family, tokens, cuts=range(len(tokens))) == expected


@pytest.mark.parametrize(("family", "text"), NO_CALLS, ids=range(len(NO_CALLS)))
def test_a_malformed_call_comes_back_unchanged_as_content(family, text):
    assert answer(family, tokens_of(family, text)) == ("", text, [], "stop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", '<think>¦H¦</think>¦\n¦丸<tool_call>¦{"name": "wait"}¦</tool_call>¦'),
        ("hermes", 'A¦ <tool¦_call>¦{"name": "wait"¦}</tool_¦call><tool_call¦>{¦'),
    ],
)
def test_all_combinations_of_cuts_around_markers_give_one_message(family, text):
    """Rounds may end wherever the text has a ¦."""
    fragments = [tokens_of(family, fragment)[:-1] for fragment in text.split("¦")]
    tokens, places = [*itertools.chain(*fragments), EOS], list(itertools.accumulate(map(len, fragments[:-1])))
    whole = answer(family, tokens)
    assert whole[2:] == ([("wait", {})], "tool_calls")
    for is_cut in itertools.product((False, True), repeat=len(places)):
        assert answer(family, tokens, list(itertools.compress(places, is_cut))) == whole


@pytest.mark.slow
@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(st.sampled_from(REPLIES), st.data())
def test_every_cut_into_rounds_streams_the_whole_message(reply, data):
    """The reply is also damaged, cut short or stopped by a string, at any point."""
    family, text = reply[:2]
    tokens = tokens_of(family, text)
    places = st.integers(0, len(tokens) - 1)
    for place in data.draw(st.lists(places, max_size=2)):
        tokens[place] = data.draw(st.sampled_from(tokens) | st.integers(0, len(tokenizer_of(family)) - 1))
    stops = st.builds(lambda start, length: text[start : start + length] or "}", places, st.integers(1, 12))
    fields = {"stop": data.draw(st.lists(stops | stops.map(lambda stop: stop + "~"), max_size=2))}
    tokens = tokens[: data.draw(st.just(len(tokens)) | places.map(lambda place: place + 1))]
    cuts = data.draw(st.sets(st.integers(0, len(tokens))))
    assert answer(family, tokens, cuts, **fields) == answer(family, tokens, **fields)


def test_content_and_reasoning_are_not_held_back():
    chat, tokenizer = encoded("qwen3", stream=True), tokenizer_of("qwen3")
    request = Request(tuple(chat.prompts[0]), chat.params, 99, 0, frozenset())
    writer, formatter = ReplyBuilder(request, tokenizer), ReplyFormatter(chat, [request], "model", "id", None, False)

    def sent(text):
        delta = Output().extend(writer.take(tokenizer.encode(text), None, 0))
        return formatter.chunks(0, delta)[-1]["choices"][0]["delta"]

    assert sent("<think>Hm") == {"content": "", "reasoning": "Hm", "reasoning_content": "Hm"}
    assert [sent(text) for text in ("</think>\n\nA <to", "p>")] == [{"content": "A"}, {"content": " <top>"}]


def test_the_request_decides_what_is_parsed():
    text = f"<think>Hm.</think>{hermes(OSLO_JSON, THREE_JSON)}"
    tokens, as_text = tokens_of("qwen3", text), hermes(OSLO_JSON, THREE_JSON)
    assert answer("qwen3", tokens, parallel_tool_calls=False) == ("Hm.", "", [OSLO], "tool_calls")
    assert answer("qwen3", tokens, include_reasoning=False) == ("", "", [OSLO, THREE], "tool_calls")
    assert (
        answer("qwen3", tokens, tool_choice="none") == answer("qwen3", tokens, tools=[]) == ("Hm.", as_text, [], "stop")
    )
    assert answer("qwen3", tokens, tools=[], flags={"reasoning_parser": "none"}) == ("", text, [], "stop")
    assert answer("qwen3", tokens, tools=[], reasoning_effort="none") == ("", text, [], "stop")
    assert answer("qwen3", tokens[:-1]) == ("Hm.", "", [OSLO, THREE], "length")
    flags = {"tool_call_parser": "hermes", "reasoning_parser": "deepseek_r1"}
    assert answer("plain", tokens_of("plain", text), flags=flags) == ("Hm.", "", [OSLO, THREE], "tool_calls")


@pytest.mark.parametrize(("begun", "expected"), [("<think>So", (" yes", "No")), ("So", ("", " yes</think>No"))])
def test_a_continued_message_goes_on_where_it_was(begun, expected):
    assert answer("qwen3", tokens_of("qwen3", " yes</think>No"), **continuing(begun))[:2] == expected


def continuing(text):
    return {"messages": [*HELLO, {"role": "assistant", "content": text}], "continue_final_message": True}


@pytest.mark.parametrize(
    ("family", "begun", "rest", "expected"),
    [
        ("qwen3", 'Wait. <tool_call>{"name": "wait", ', '"arguments": {"days": 3}}</tool_call>', ("", [THREE])),
        ("qwen3", "<think>Hm.</think>\n\nWrite <tool_", "tip>", ("tip>", [])),
        ("qwen3", "<tool_call>{", "oops", ("oops", [])),
        ("llama3", "Send ", OSLO_JSON, (OSLO_JSON, [])),
        ("granite3.3", "<think>Hm.</think><response>It is", " 9.</response>", (" 9.", [])),
        ("granite3.3", "<think>Hm.</think>", "<response>9</response>", ("9", [])),
    ],
)
def test_a_continued_answer_completes_its_markup_and_repeats_nothing(family, begun, rest, expected):
    assert answer(family, tokens_of(family, rest), **continuing(begun))[1:3] == expected


def test_granite_loses_the_tags_that_its_template_asked_for():
    tokens = tokens_of("granite3.3", "<response>9</response>")
    assert answer("granite3.3", tokens, chat_template_kwargs={"thinking": True})[1] == "9"


def test_a_call_in_reasoning_that_went_on_and_was_cut_off_is_only_a_thought():
    text = f"Or {hermes(OSLO_JSON)}, but"
    assert answer("qwen3", tokens_of("qwen3", f"<think>{text}")[:-1]) == (text, "", [], "length")


@pytest.mark.parametrize(
    ("family", "text", "fields", "expected"),
    [
        ("qwen3", "\n<think>\na\nb\n</think>\n\n4\nc", {"stop": "\n"}, ("a\nb", "4", [])),
        ("qwen3", "<think>a\nb</think>\n\n4\nc", {"stop": "\n", "tools": []}, ("a\nb", "4", [])),
        ("qwen3", "<think>a</think>ab</think>c", {"stop": ["ab<", "a<"]}, ("a", "", [])),
        ("qwen3", "<think>a</think>bcbcbc", {"stop": "c", "min_tokens": 7}, ("a", "bcb", [])),
        ("qwen3", "<think>a</think>b", {"stop": "</think>"}, ("a", "", [])),
        ("qwen3.5", f"a\nb</think>\n\nWait.\n{TAGGED_OSLO}", {"stop": ["\n", "Oslo"]}, ("a\nb", "Wait.", [OSLO])),
        ("qwen3.5 with own template", "a.\n</think>\n\nb.c", {"stop": [".", "\n"]}, ("a.", "b", [])),
        ("hermes", hermes(OSLO_JSON, THREE_JSON), {"stop": "</tool_call>"}, ("", "", [OSLO])),
        ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>No final", {"stop": ["final", "H"]}, ("Hm.", "No ", [])),
        ("gemma4", "<|channel>thought\nt<channel|>Not", {"stop": "t"}, ("t", "No", [])),
        ("granite3.3", "<think>a</think><response>1>0</response>", {"stop": ">"}, ("a", "1", [])),
    ],
)
def test_stop_strings_end_the_content_and_no_other_part(family, text, fields, expected):
    # Without a call there is no EOS, so a reply that the engine does not stop ends with "length".
    tokens = tokens_of(family, text) if expected[2] else tokens_of(family, text + "zzz")[:-1]
    whole = (*expected, "tool_calls" if expected[2] else "stop")
    assert answer(family, tokens, **fields) == answer(family, tokens, range(len(tokens)), **fields) == whole


class Colour(enum.StrEnum):
    ONE = "1"


class Node(pydantic.BaseModel):
    """This model refers to itself, so pydantic puts a $ref at the root of its schema."""

    code: Colour
    codes: list[Colour]
    either: int | str
    items: list[str] | str
    maybe: Colour | None
    mixed: Literal["1", 2]
    only: Literal["true"]
    pair: tuple[int, str]
    scores: dict[str, str]
    text: str
    child: "Node | None"


NODE = Node.model_json_schema()
NODE["$defs"]["Node"]["properties"] |= {
    "all": {"allOf": [{"type": ["string", "integer"]}, {"$ref": "#/$defs/Colour"}]},
    "one": {"oneOf": [{"const": "7"}, {"type": "boolean"}]},
    "listed": {"type": ["string", "null"]},
    "loop": {"$ref": "#/$defs/Node/properties/loop"},
}
NODE_TOOLS = [{"function": {"name": "node", "parameters": NODE}}]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("code", "1", "1"), ("code", "2", "2"), ("code", '"1"', "1"), ("maybe", "1", "1"), ("maybe", "None", None),
        ("mixed", "1", "1"), ("mixed", "2", 2), ("only", "true", "true"), ("either", "3", 3), ("either", "007", "007"),
        ("either", "1.5", "1.5"), ("items", '["a"]', ["a"]), ("items", "{}", "{}"), ("codes", "['1']", ["1"]),
        ("text", "1.10", "1.10"), ("text", '"a"', '"a"'), ("text", "null", "null"), ("all", "1", "1"),
        ("one", "7", "7"), ("one", "True", True), ("listed", "5", "5"), ("listed", "null", None), ("loop", "5", 5),
        ("unknown", "1e999", "1e999"), ("text", "a</parameter>b<parameter=c>", "a</parameter>b<parameter=c>"),
    ],
)  # fmt: skip
def test_an_argument_in_tags_gets_its_type_from_the_schema(key, text, value):
    in_tags = tagged("node", **{key: text})
    for family, call in {
        "qwen3.5": in_tags,
        "qwen3.5 with own template": in_tags,
        "glm": glm("node", **{key: text}),
    }.items():
        calls = encoded(family, tools=NODE_TOOLS).parser_config.read_calls(call)[0]
        assert calls == [("node", json.dumps({key: value}))]


@pytest.mark.parametrize(
    ("family", "text", "arguments"),
    [
        (
            "gemma4",
            gemma("node{child:{code:1,codes:[1]},pair:[`1`,2],scores:{a:1},either:`3`}"),
            {"child": {"code": "1", "codes": ["1"]}, "pair": [1, "2"], "scores": {"a": "1"}, "either": "3"},
        ),
        (
            "own template",
            '<|use|>node\ncode: 1\nmixed: 2\ncodes: ["1"]<|/use|>',
            {"code": "1", "mixed": 2, "codes": ["1"]},
        ),
        (
            "qwen3",
            "<function=node><parameter=text>\na\n<parameter=code>1</parameter></function>",
            {"text": "a", "code": "1"},
        ),
    ],
)
def test_nested_and_loosely_spelled_arguments_get_their_types(family, text, arguments):
    assert answer(family, tokens_of(family, text), tools=NODE_TOOLS)[2] == [("node", arguments)]


def test_arguments_keep_their_spelling():
    arguments = '{"days":1e999, "more": 0.10000000000000000001}'
    chat, text = encoded("hermes"), hermes(f'{{"name": "wait", "arguments": {arguments}}}')
    assert chat.parser_config.read_calls(text) == ([("wait", arguments)], "")
