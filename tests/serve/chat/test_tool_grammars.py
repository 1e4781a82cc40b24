"""Grammars enforce tools and schemas after any reasoning, in each family's format. No model runs."""

import functools
import json
import random

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from tiny import EOS
from tool_styles import (
    ANALYSIS,
    FAMILIES,
    OSLO_JSON,
    THREE_JSON,
    TOOLS,
    WAIT,
    answer,
    encoded,
    encoder_of,
    hermes,
    tokenizer_of,
    tokens_of,
    tool,
)

from drafthead.serve.grammar.spec import grammar_text


@functools.cache
def grammar_tokenizer(family):
    return from_tokenizer(tokenizer_of(family))


def matcher_of(family, **fields):
    text = grammar_text(encoded(family, **fields).params.structured_outputs)
    matcher = LLMatcher(grammar_tokenizer(family), text, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def random_reply(family, matcher, rng):
    """Generate a random reply that the grammar allows. It prefers markers, which keeps free text short."""
    tokenizer, matcher, tokens = tokenizer_of(family), matcher.deep_copy(), []
    form, thinking = encoder_of(family).dialect.calls, encoder_of(family).dialect.reasoning
    phrases = [*form.triggers, *form.markers, *(thinking.markers if thinking else ()), '"', "}", "\n", "a"]
    wanted = tokenizer.encode(
        rng.choice([thinking.opening, thinking.answer_header, *form.triggers]) if thinking else ""
    )
    while len(tokens) < 600:
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        assert allowed, matcher.get_error()
        if not wanted or wanted[0] not in allowed:
            phrase = rng.choice(phrases)
            spelled = [token for character in phrase for token in tokenizer.encode(character)]
            wanted = rng.choice([tokenizer.encode(phrase), tokenizer.encode(phrase), spelled, [EOS]])
        tokens.append(wanted.pop(0) if wanted[0] in allowed else rng.choice(allowed))
        if tokens[-1] == EOS:
            return tokens
        assert matcher.consume_token(tokens[-1])
    return tokens


def is_valid(call):
    name, arguments = call
    if name == "wait":
        return arguments.keys() == {"days"} and arguments["days"] in range(1, 10)
    return arguments.keys() == {"city"} and isinstance(arguments["city"], str) and len(arguments["city"]) <= 20


STRICT = [tool(item["function"]["name"], True, **item["function"]["parameters"]["properties"]) for item in TOOLS]
SCHEMA = {
    "type": "json_schema",
    "json_schema": {
        "name": "x",
        "schema": {
            "properties": {"name": {"const": None}},
            "type": "object",
            "required": ["name"],
            "additionalProperties": False,
        },
    },
}
ENFORCED = {
    "required": {"tool_choice": "required"},
    "one": {"tool_choice": "required", "parallel_tool_calls": False},
    "named": {"tool_choice": {"type": "function", "function": {"name": "wait"}}},
    "strict": {"tools": STRICT},
    "strict or schema": {"tools": STRICT, "response_format": SCHEMA},
    "choice": {"tools": [], "structured_outputs": {"choice": ['a "b"', "c\\"]}},
}
ONLY_WAIT = {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WAIT]}}}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ENFORCED)
@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_the_grammar_allows_parses_into_what_was_asked(family, mode):
    fields, rng = ENFORCED[mode] | {"flags": {"enable_auto_tool_choice": True}}, random.Random(0)
    matcher = matcher_of(family, **fields)
    walks = (random_reply(family, matcher, rng) for _ in range(16))
    replies = [answer(family, tokens, **fields) for tokens in walks if tokens[-1] == EOS]
    assert all(is_valid(call) for _, _, calls, _ in replies for call in calls)
    assert all(reason == ("tool_calls" if calls else "stop") for _, _, calls, reason in replies)
    counts = {len(calls) for _, _, calls, _ in replies}
    contents = [content for _, content, calls, _ in replies if not calls]
    if mode == "required":
        assert min(counts) == 1 and (max(counts) > 1) == (family not in ("llama3", "gpt-oss"))
    elif mode in ("one", "named"):
        assert counts == {1} and {content for _, content, _, _ in replies} == {""}
        assert {calls[0][0] for _, _, calls, _ in replies} == ({"wait"} if mode == "named" else {"wait", "weather"})
    elif mode == "choice":
        assert set(contents) == {'a "b"', "c\\"}
    else:
        assert contents and max(counts) > 0
        assert mode == "strict" or all(json.loads(content) == {"name": None} for content in contents)
    if encoder_of(family).dialect.reasoning:
        assert any(reasoning for reasoning, *_ in replies)


@pytest.mark.parametrize(
    ("family", "fields", "text", "is_allowed"),
    [
        ("qwen3", ENFORCED["required"], f"<think>\nHm.\n</think>\n\n{hermes(OSLO_JSON, THREE_JSON)}", True),
        ("qwen3", ENFORCED["required"], hermes(OSLO_JSON), True),
        ("qwen3", ENFORCED["required"], "<think>Hm.", False),
        ("qwen3", ENFORCED["required"] | {"reasoning_effort": "none"}, f"<think></think>{hermes(OSLO_JSON)}", False),
        ("qwen3", ENFORCED["strict"], f"<think>Hm.</think>\n\nOne moment.\n{hermes(OSLO_JSON)}", True),
        ("qwen3", ENFORCED["strict"], hermes('{"name": "wait", "arguments": {"days": 0}}'), False),
        ("qwen3", {"tools": [STRICT[0], WAIT]}, hermes('{"name": "wait", "arguments": {"days": 0}}'), True),
        ("qwen3.5", {"tools": [], "response_format": SCHEMA}, 'Hm.\n</think>\n\n{"name": null}', True),
        ("qwen3.5", {"tools": [], "response_format": SCHEMA}, '{"name": null}', False),
        ("qwen3.5", {"tools": [], "structured_outputs": {"regex": r"\d+/\d"}}, "Hm.</think>12/3", True),
        ("qwen3", {"tools": [], "structured_outputs": {"grammar": 'x: "a"\nstart: x x'}}, "<think>Hm.</think>aa", True),
        ("llama3", ENFORCED["strict"], '{"name": "weather", "parameters": {"city": "Oslo"}}', True),
        ("llama3", ENFORCED["strict"], '\n{"name": "weather", "parameters": {}}', False),
        ("qwen3", ONLY_WAIT, "Hello", True),
        ("qwen3", ONLY_WAIT, hermes(THREE_JSON), True),
        ("qwen3", ONLY_WAIT, hermes(OSLO_JSON), False),
        ("mistral", ENFORCED["required"], f"[TOOL_CALLS][{OSLO_JSON}, {THREE_JSON}]", True),
        ("magistral", ENFORCED["required"], '[THINK]Hm.[/THINK][TOOL_CALLS]wait[ARGS]{"days": 3}', True),
        ("granite", ENFORCED["required"], f"<|tool_call|>[{OSLO_JSON}]", True),
        ("gpt-oss", {"response_format": SCHEMA}, f'{ANALYSIS}<|channel|>final<|message|>{{"name": null}}', True),
        ("gpt-oss", ENFORCED["strict"], f"{ANALYSIS}<|channel|>final<|message|>Hello", True),
        (
            "gpt-oss",
            ENFORCED["named"],
            f'{ANALYSIS}<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{{"days": 3}}',
            True,
        ),
    ],
)
def test_the_grammar_allows_the_familys_own_spelling(family, fields, text, is_allowed):
    matcher = matcher_of(family, **fields)
    assert (matcher.consume_tokens(tokens_of(family, text)[:-1]) and matcher.is_accepting()) == is_allowed
