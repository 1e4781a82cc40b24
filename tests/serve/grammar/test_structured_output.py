"""A constrained reply obeys its grammar, and equals plain constrained decoding whatever was drafted."""

import json
import re
from dataclasses import replace

import pydantic
import pytest
from rigs import Oracle, assert_same, engine, force_shapes, poison
from tiny import EOS, make_head, random_prompts

from drafthead.heads import UserError
from drafthead.serve import SamplingParams
from drafthead.serve.grammar import compiler, matcher
from drafthead.serve.grammar.compiler import Marker
from drafthead.serve.grammar.masks import allows, with_tokens

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "size": {"enum": ["small", "large"]},
        "marks": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["name", "size", "marks"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_pattern": " "},  # A random model would use all the white space that is allowed.
}


def fits_schema(text):
    found = json.loads(text)
    is_right = len(found["name"]) <= 5 and found["size"] in ("small", "large") and set(found["marks"]) <= {True, False}
    return is_right and list(found) == SCHEMA["required"]


SPECS = [  # Each comes with a function that checks the reply's text.
    ({"json": SCHEMA}, fits_schema),
    ({"regex": r"[a-f]{3,9}-\d{2} (on|off)"}, re.compile(r"[a-f]{3,9}-[0-9]{2} (on|off)").fullmatch),
    ({"choice": ["yes, é", 'a "no"', "yes"]}, {"yes, é", 'a "no"', "yes"}.__contains__),
    ({"grammar": 'start: "(" /[xy]{2}/ <|im_start|> ("z" | "zw") ")"'}, re.compile(r"\([xy]{2}zw?\)").fullmatch),
    (None, lambda text: True),
]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1, "logprobs": 2},
    {"temperature": 1.5, "top_k": 3, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {EOS: 100, 40: 5}, "min_tokens": 2},
]


@pytest.fixture(scope="module", params=["float64", "float32"], ids=["reference", "c"])
def work(request, target):
    prompts = random_prompts(20)
    params = [
        SamplingParams(
            seed=i, max_tokens=100 if i % 5 < 4 else 20, structured_outputs=SPECS[i % 5][0], **SETTINGS[i % 4]
        )
        for i in range(20)
    ]
    plain = engine(target, dtype=request.param, enable_prefix_caching=False)
    return request.param, prompts, params, [plain.generate([prompt], each)[0] for prompt, each in zip(prompts, params)]


def test_replies_obey_their_grammars(work):
    for index, result in enumerate(work[-1]):
        spec, is_right = SPECS[index % 5]
        assert is_right(result.text), result.text
        assert spec is None or (result.finish_reason, result.token_ids[-1]) == ("stop", EOS)


class Alternating(Oracle):
    """A drafter whose every second proposal is wrong, so that asking it twice gives different drafts."""

    calls = 0

    def propose(self, batch, kv):
        self.calls += 1
        self.wrong_at = 1 if self.calls % 2 else None
        return super().propose(batch, kv)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tree", "chain", "alternating", "head", "lookup", "auto"])
def test_speculation_changes_nothing(target, work, kind):
    dtype, prompts, params, expected = work
    texts = [prompt + result.token_ids for prompt, result in zip(prompts, expected)]
    options = {
        "tree": {"drafter": Oracle(texts), "tree_nodes": 9},
        "chain": {"drafter": Oracle(texts, wrong_at=2)},
        "alternating": {"drafter": Alternating(texts), "enforce_eager": True},
        "head": {"head": make_head(), "tree_nodes": 6, "lookup": True},
        "lookup": {"lookup": True},
        "auto": {"head": make_head(), "lookup": True, "num_speculative_tokens": "auto"},
    }[kind]
    fast = poison(engine(target, dtype=dtype, kv_cache_tokens=200, **{"num_speculative_tokens": 4} | options))
    if kind == "auto":  # Use every shape in turn, whatever the costs on this machine are.
        force_shapes(fast)
    assert_same(fast.generate(prompts, params), expected, tolerance=1e-9 if dtype == "float64" else 0)
    assert fast.stats.preemptions > 0
    assert fast.stats.accepted_tokens > 20


@pytest.fixture(scope="module")
def plain(target):
    return engine(target, dtype="float32")


def constrained(spec, **settings):
    return SamplingParams(**{"seed": 0, "max_tokens": 100} | settings, structured_outputs=spec)


@pytest.mark.parametrize("drafter", [{"lookup": True}, {"head": make_head()}], ids=["lookup", "head-alone"])
def test_forced_tokens_are_drafted(target, drafter):
    """Nothing repeats and the head is random, so only the grammar can know the text."""
    fast = engine(target, dtype="float32", num_speculative_tokens=5, **drafter)
    (result,) = fast.generate([[5]], constrained({"choice": ["abcdefghijklmnopqrstuvw"]}))
    assert (result.text, fast.stats.rounds) == ("abcdefghijklmnopqrstuvw", 4)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2, 3, 5, 8])
def test_a_grammar_starts_after_its_marker_wherever_in_a_round_that_ends(target, plain, depth):
    prompt, tokenizer = [5, 6], plain.tokenizer
    letters = {tokenizer.encode(letter)[0]: 100 for letter in "ab"}
    params = [
        constrained({"regex": r"\d{4}", "after": "abb"}, seed=i, temperature=5, logit_bias=letters) for i in range(6)
    ]
    expected = plain.generate([prompt] * 6, params)
    free = plain.generate([prompt] * 6, [replace(each, structured_outputs=None) for each in params])
    for result, unconstrained in zip(expected, free):
        before, marker, _ = unconstrained.text.partition("abb")
        assert marker and re.fullmatch(before + marker + "[0-9]{4}", result.text)
    oracle = Oracle([prompt + result.token_ids for result in expected])
    fast = engine(target, dtype="float32", drafter=oracle, num_speculative_tokens=depth)
    assert fast.generate([prompt] * 6, params) == expected
    assert fast.stats.rounds == sum(-(-len(result.token_ids) // (depth + 1)) for result in expected)


def test_the_token_that_ends_a_marker_carries_no_text_past_it():
    spellings = [b"</", b"t>", b"t>\n", b"t>The", b"x</t>y", b"x"]
    marker = Marker("</t>", spellings, with_tokens(bytes(4), range(6)))
    progress = marker.progress_after(0, 0)
    assert [token for token in range(6) if allows(marker.mask(progress), token)] == [0, 1, 2, 5]
    assert [marker.progress_after(progress, token) for token in (0, 1, 2, 5)] == [2, 4, 4, 0]


def test_a_schema_may_be_text_or_a_pydantic_class(plain):
    class Light(pydantic.BaseModel, extra="forbid"):
        on: bool

    specs = [{"json": Light}, {"json": json.dumps(Light.model_json_schema())}, {"json": Light.model_json_schema()}]
    results = plain.generate([[5]] * 3, [constrained(spec, max_tokens=200) for spec in specs])
    assert results[0] == results[1] == results[2]
    assert Light.model_validate_json(results[0].text).on in (True, False)


def test_json_object_gives_an_object(plain):
    closing = {plain.tokenizer.encode(character)[0]: 8 for character in '"}]'}
    results = plain.generate(
        [[5]] * 4, [constrained({"json_object": True}, seed=i, logit_bias=closing) for i in range(4)]
    )
    assert all(isinstance(json.loads(result.text), dict) for result in results)


@pytest.mark.parametrize(
    ("settings", "pattern", "reason"),
    [
        ({"logit_bias": {EOS: 100}}, "a", "stop"),
        ({"logit_bias": {EOS: 100}, "min_tokens": 3}, "aaa", "stop"),
        ({"logit_bias": {EOS: 100}, "min_tokens": 9}, "aaaaa", "stop"),  # The grammar allows no sixth letter.
        ({"logit_bias": {EOS: 100}, "ignore_eos": True}, "aaaaa", "stop"),
        ({"logit_bias": {EOS: -100}, "max_tokens": 2}, "aa", "length"),
    ],
)
def test_a_reply_ends_only_where_its_grammar_may(plain, settings, pattern, reason):
    (result,) = plain.generate([[5]], constrained({"regex": "a{1,5}"}, **settings))
    assert (result.text, result.finish_reason) == (pattern, reason)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "but has regex and choice"),
        ({"jsn": {}}, "no key 'jsn'"),
        ({"choice": []}, "one or more strings"),
        ({"json_object": False}, "must be True"),
        ({"regex": "a", "after": ""}, "1 to 128 bytes"),
        ({"regex": "\ud800"}, "lone surrogate"),
        ({"json": "{"}, "not a JSON schema"),
        ({"json": "[" * 100_000}, "not a JSON schema"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf .* Use anyOf"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "cannot be used: .*minimum"),
        ({"json": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"json": {"const": "a" * 300_000}}, "the limit is 262144"),
        ({"regex": r"(a)\1"}, "(?s)cannot be used: .*backreference"),
        ({"regex": "a{5000}"}, "more than 4096 tokens in a row"),
        ({"grammar": "start: nothing"}, "nothing"),
        ({"grammar": 'start: start "a"'}, "no token can continue it"),
        ({"grammar": "start: A0\n" + "".join(f"A{i}: A{i + 1}\n" for i in range(15000)) + 'A15000: "a"'}, "too deeply"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused_with_its_cause(plain, spec, cause):
    with pytest.raises(UserError, match=cause):
        plain.intake.new_request([5], constrained(spec))
    assert not plain.busy


def test_a_large_grammar_has_a_time_limit(plain, monkeypatch):
    words = [f"word {number}" for number in range(1000)]
    assert plain.generate([[5]], constrained({"choice": words}))[0].text in words
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 0.001)
    with pytest.raises(UserError, match=r"more than 0\.001 seconds"):
        plain.generate([[5]], constrained({"choice": words[1:]}))


def test_only_a_tenants_own_grammars_are_cached_for_it(plain):
    first, again, other = (
        plain.intake.new_request([5], constrained({"regex": "a+"}, cache_salt=salt)).grammar for salt in "aab"
    )
    assert first is again is not other


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_grammar_that_fails_midway_ends_only_its_own_reply(target, monkeypatch, dtype):
    monkeypatch.setattr(matcher, "MAX_FORCED_TOKENS", 10)
    fast = engine(target, dtype=dtype, lookup=True, num_speculative_tokens=3)
    free = SamplingParams(seed=0, max_tokens=20, ignore_eos=True)
    failed, neighbour = fast.generate([[5], [6]], [constrained({"regex": "ab[xy]c{20}"}), free])
    assert (failed.text[:2], len(failed.text), failed.finish_reason) == ("ab", 3, "error")
    assert "the grammar failed: it forces" in failed.error
    assert [neighbour] == engine(target, dtype=dtype).generate([[6]], free)
