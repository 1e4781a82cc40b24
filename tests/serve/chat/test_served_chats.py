"""Loose schemas, allowed tools, continued messages and stop strings, through the app and a random model."""

import asyncio
import json
from unittest import mock

import pytest
from http_rigs import CHAT, HELLO, InProcessServer
from tool_styles import QWEN_TOKENS, tool

from drafthead.serve.chat.loose_schemas import LOOSENINGS

SHORT = {"type": "string", "maxLength": 2}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = InProcessServer(tmp_path_factory.mktemp("target"), QWEN_TOKENS)
    yield rig
    rig.worker.stop()


def chat(rig, begun=None, reasons=False, **fields):
    """Return the whole answer, or the message of its error. The bias keeps the model from, or makes it, reason."""
    bias = {str(rig.worker.engine.intake.source.tokenizer.convert_tokens_to_ids("<think>")): 100 if reasons else -100}
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 150, "logit_bias": bias} | fields
    if begun is not None:
        body |= {"messages": [*HELLO, {"role": "assistant", "content": begun}], "continue_final_message": True}
    status, text = asyncio.run(rig.call(CHAT, body))
    return json.loads(text) if status == 200 else json.loads(text)["error"]["message"]


def message_of(answer):
    return answer["choices"][0]["message"]


def calls_of(answer):
    functions = [call["function"] for call in message_of(answer)["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "unenforceable",
    [
        {"uniqueItems": True, "format": "path", "not": {"const": 1}},
        {"oneOf": [{"type": "string"}, {"minLength": 1}], "pattern": "^(?!_)"},
        {"$ref": "#/$defs/missing", "required": True, "type": "str"},
        {"pattern": "(only the compiler refuses this"},
    ],
)
def test_a_demanded_call_enforces_what_it_can_unless_the_tool_is_strict(rig, unenforceable):
    properties = {"format": {"enum": ["ab"]} | unenforceable, "not": {"const": 7}}
    answer = chat(rig, tools=[tool("label", **properties)], **ONE_CALL)
    assert calls_of(answer) == [("label", {"format": "ab", "not": 7})]
    assert "tool label" in chat(rig, tools=[tool("label", True, **properties)], **ONE_CALL)


def test_loosening_keeps_the_keywords_that_can_be_enforced():
    bounded = {"type": "array", "items": {"$ref": "#/$defs/Day"}, "maxItems": 2}
    day = {"type": "string", "format": "date", "pattern": "^2"}
    schema = {"properties": {"days": bounded | {"uniqueItems": True}}, "$defs": {"Day": day | {"if": {}}}}
    assert LOOSENINGS[0](schema) == {"properties": {"days": bounded}, "$defs": {"Day": day}}


def test_a_demanded_call_is_made_even_if_nothing_of_its_schema_compiles(rig):
    answer = chat(rig, tools=[tool("label", x={"enum": []})], **ONE_CALL, max_tokens=20)
    assert message_of(answer)["content"].startswith('<tool_call>\n{"name": "label"')


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}}


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(rig):
    fields = {"tools": [tool("a"), tool("b")], "parallel_tool_calls": False}
    prompt_tokens = chat(rig, **fields, tool_choice="required")["usage"]["prompt_tokens"]
    for name in "ab":
        answer = chat(rig, **fields, **allowing("required", name))
        assert (calls_of(answer), answer["usage"]["prompt_tokens"]) == ([(name, {})], prompt_tokens)
    assert "not in tools: 'c'" in chat(rig, **fields, **allowing("auto", "c"))
    assert "requires a tool call" in chat(rig, **fields, **allowing("required"))


@pytest.mark.parametrize("reasoning", ["", "<think>Hm.</think>\n\n"])
def test_a_grammar_goes_on_from_the_continued_text(rig, reasoning):
    choices = {"structured_outputs": {"choice": ["red wine", "white bread"]}}
    assert message_of(chat(rig, reasoning + "white", **choices))["content"] == " bread"
    assert "cannot go on from the text so far" in chat(rig, reasoning + "blue", **choices)
    schema = {"type": "json_schema", "json_schema": {"schema": tool("a", x=SHORT, y=SHORT)["function"]["parameters"]}}
    rest = message_of(chat(rig, reasoning + '{"x": "é', response_format=schema))["content"]
    assert json.loads('{"x": "é' + rest).keys() == {"x", "y"}


def test_a_begun_call_is_completed_and_a_marker_counts_in_the_continued_text(rig):
    tools = [tool("wait", days={"const": 3}), tool("walk")]
    assert calls_of(chat(rig, '<tool_call>\n{"name": "wai', tools=tools, **ONE_CALL)) == [("wait", {"days": 3})]
    after_marker = {"structured_outputs": {"regex": "abc", "after": "=>"}}
    assert message_of(chat(rig, "So=>a", **after_marker))["content"] == "bc"


def test_a_stop_string_ends_generation_in_the_answer_and_not_in_the_reasoning(rig):
    fields = {"structured_outputs": {"regex": "ab<cdefgh"}, "stop": "<", "n": 2}
    answer = chat(rig, "", **fields)
    assert [choice["message"]["content"] for choice in answer["choices"]] == ["ab", "ab"]
    assert answer["usage"]["completion_tokens"] == 2 * len("ab<")
    reasoning = chat(rig, reasons=True, stop="<", max_tokens=3)["choices"][0]
    assert (reasoning["message"]["reasoning"], reasoning["finish_reason"]) == ("<think><think>", "length")


def test_the_models_own_stop_strings_spare_the_reasoning_too(rig):
    with mock.patch.object(rig.worker.engine.intake._defaults, "_stop_strings", ("<",)):
        assert message_of(chat(rig, reasons=True, max_tokens=2))["reasoning"] == "<think>"
        assert message_of(chat(rig, "", structured_outputs={"regex": "ab<c"}))["content"] == "ab"
