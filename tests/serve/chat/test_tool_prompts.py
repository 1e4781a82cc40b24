"""Tools, calls and results reach the prompt of every family. No model runs."""

import json
from types import SimpleNamespace

import pytest
from tiny import make_tokenizer
from tool_styles import (
    FAMILIES,
    HELLO,
    TOOLS,
    encoded,
    prompt_of,
    tool,
)

from drafthead.base.data.dialect import Dialect
from drafthead.serve.openai.bodies import ChatBody, validate
from drafthead.serve.openai.prompts import PromptEncoder


def history(ids=("call_for_the_weather", "call_to_wait")):
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for call_id, (name, arguments) in zip(ids, [("weather", {"city": "Oslo"}), ("wait", {"days": 7})])
    ]
    results = [
        {"role": "tool", "tool_call_id": call_id, "content": text} for call_id, text in zip(ids, ("Snow", "Done"))
    ]
    return [*HELLO, {"role": "assistant", "content": "Well.", "reasoning": "Hm.", "tool_calls": calls}, *results]


@pytest.mark.parametrize("family", FAMILIES)
def test_tools_calls_and_results_reach_every_model(family):
    prompt = prompt_of(family, messages=history(), tool_choice="required")
    one_at_a_time = family in ("llama3", "gpt-oss")
    in_order = ["maxLength", "Hello", "Well.", "Oslo", *(["Snow", "7"] if one_at_a_time else ["7", "Snow"]), "Done"]
    position = 0
    for text in in_order:
        position = prompt.index(text, position)
    assert prompt.count("maxLength") == prompt.count("Oslo") == prompt.count("Snow") == 1


def test_results_follow_their_own_calls():
    *before, snow, done = history()
    in_order = prompt_of("llama3", messages=history())
    assert prompt_of("llama3", messages=[*before, done, snow]) == in_order
    assert prompt_of("llama3", messages=history(ids=("", ""))) == in_order


def test_a_model_that_knows_no_tools_simply_answers():
    strict = [tool("weather", strict=True)]
    with_tools, without = encoded("plain", tools=strict), encoded("plain", tools=[])
    assert with_tools[1:] == without[1:]
    assert "weather" in prompt_of("plain", flags={"enable_auto_tool_choice": True})
    assert "<|im_start|>user\n<tool_response>\nSnow\n</tool_response>\n<tool_response>" in prompt_of(
        "plain", messages=history()
    )
    assert prompt_of("qwen3", tool_choice="none") == prompt_of("qwen3", tools=[]) != prompt_of("qwen3")


def test_a_template_without_a_system_turn_gets_the_tools_from_the_user():
    tokenizer = make_tokenizer(
        "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}{{ reasoning_effort }}"
    )
    encoder = PromptEncoder(
        SimpleNamespace(source=SimpleNamespace(tokenizer=tokenizer), max_model_len=9), Dialect(tokenizer)
    )
    body = validate(ChatBody, {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "reasoning_effort": "low"})
    prompt = encoder.render(body, body.toolset())
    assert prompt.startswith("[You can call") and prompt.endswith("\n\nHello]low")
