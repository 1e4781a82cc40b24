"""A grammar allows all of its valid text, and its limits and its cost affect only the reply that has it."""

import json
import threading

import pytest
from rigs import Oracle, engine
from tiny import EOS, make_head, make_target, make_tokenizer

from drafthead.heads import UserError
from drafthead.serve import SamplingParams
from drafthead.serve.grammar import cursor, pacing
from drafthead.serve.grammar.masks import allows
from drafthead.serve.grammar.matcher import Limits, Matcher

STRING, PAIR = {"json": {"type": "string"}}, {"json": {"type": "array", "items": {"type": "integer"}}}
WORDS = {"regex": r"([a-z]{1,30} ?){40,200}"}  # Its masks take more work with each letter.
FREE = SamplingParams(seed=0, max_tokens=30, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    return make_target(tmp_path_factory.mktemp("target"), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def plain(folder):
    return engine(folder, dtype="float32")


def constrained(spec, **settings):
    return SamplingParams(**{"seed": 0, "max_tokens": 60} | settings, structured_outputs=spec)


def is_allowed(plain, spec, text):
    """Return whether the masks allow the text's tokens and then EOS."""
    grammar = plain.intake.new_request([5], constrained(spec)).grammar
    reply = cursor.GrammarCursor(grammar, frozenset([EOS]), 0, False)
    for token in [*plain.tokenizer.encode(text), EOS]:
        while not reply.is_ready:
            reply.prepare(in_background=True)
        if not allows(reply.tree_masks([0], [0])[0], token):
            return False
        reply.advance([token])
    return True


@pytest.mark.parametrize(
    ("spec", "valid", "invalid"),
    [
        (STRING, r'"caf\u00e9 \ud83c\udf5c"', r'"caf\u00g9"'),
        ({"json_object": True}, r'{"\u00e9": "\u00e9"}', r'{"a": \u00e9}'),
        ({"json": {"type": "string", "maxLength": 7}}, '"<think>"', '"a<think>"'),
        (STRING, '"<think>a</think>"', '"<|im_start|>"'),
        ({"regex": "<think>a</think>b"}, "<think>a</think>b", "</think>a</think>b"),
        ({"choice": ["no <think> here"]}, "no <think> here", "no <think>"),
        ({"grammar": "start: <think> /[^0-9]+/ <[260]> /[0-9]/"}, "<think>a<think></think>1", "<think>a</think>b"),
        (PAIR | {"disable_any_whitespace": True}, "[1,2]", "[1, 2]"),
        (PAIR | {"disable_any_whitespace": False}, "[1, 2]", "[1,  2]"),
        (PAIR | {"prefix": "[1, 2"}, "3]", "[3]"),
        (PAIR | {"prefix": "[1]"}, "", "[1]"),
        (PAIR | {"prefix": "free END[1", "after": "END"}, "]", "END[1]"),
        (PAIR | {"prefix": "free EN", "after": "END"}, "D[1]", "Dx"),
    ],
)
def test_a_grammar_allows_its_valid_text(plain, spec, valid, invalid):
    assert is_allowed(plain, spec, valid)
    assert not is_allowed(plain, spec, invalid)


def test_added_tokens_are_drafted_and_rolled_back(folder, plain):
    spec = {"grammar": 'start: <think> /[^"]{21}/ "</think>!"'}
    params = [constrained(spec, seed=i, logit_bias={259: 6, 260: 6}) for i in range(4)]
    expected = plain.generate([[5]] * 4, params)
    assert all(result.finish_reason == "stop" and result.token_ids.count(259) for result in expected)
    oracle = Oracle([[5, *result.token_ids] for result in expected])
    fast = engine(folder, dtype="float32", drafter=oracle, num_speculative_tokens=3, tree_nodes=8)
    assert fast.generate([[5]] * 4, params) == expected


def optional_properties(count):
    inner = {"type": "object", "properties": {f"p{number}": {"type": "null"} for number in range(count)}}
    return {"json": {"type": "array", "items": inner}}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (PAIR | {"prefix": "[1, x"}, "cannot go on from the text so far"),
        (PAIR | {"prefix": 1}, "must be a string"),
        (PAIR | {"disable_any_whitespace": "yes"}, "True or False"),
        ({"grammar": 'start: "abc" loop\nloop: loop "a"'}, "no token can continue it"),
        (optional_properties(2001), "2001 optional properties"),
    ],
    ids=["prefix", "type of prefix", "type of switch", "dead end", "optional"],
)
def test_what_every_reply_would_fail_on_is_refused(plain, spec, cause):
    with pytest.raises(UserError, match=cause):
        plain.intake.new_request([5], constrained(spec))


@pytest.mark.slow
def test_the_most_optional_properties_that_are_accepted_work(plain):
    assert is_allowed(plain, optional_properties(2000), json.dumps([{"p0": None, "p1999": None}]))


@pytest.mark.slow
def test_a_limit_ends_the_same_replies_with_any_drafts_and_after_any_others(folder, plain, monkeypatch):
    params = [constrained(WORDS, seed=i, max_tokens=10 * (1 + i)) for i in range(6)]
    unlimited = plain.generate([[5]] * 6, params)
    monkeypatch.setattr(cursor, "LOW_LIMITS", Limits(100_000, 20_000, 12))
    monkeypatch.setattr(cursor, "FULL_LIMITS", Limits(100_000, 20_000, 50))
    expected = [plain.generate([[5]], each)[0] for each in params]
    assert expected[0] == unlimited[0] and "the grammar failed" in expected[-1].error
    assert all(cut.text == whole.text[: len(cut.text)] for cut, whole in zip(expected, unlimited))
    fast = engine(folder, make_head(), dtype="float32", lookup=True, num_speculative_tokens=3, tree_nodes=12)
    assert fast.generate([[5]] * 6, params[::-1]) == expected[::-1]


def test_a_slow_mask_holds_up_only_its_own_reply_and_none_follows_an_abort(plain, monkeypatch):
    requests = [plain.intake.new_request([5], constrained(WORDS, seed=i)) for i in range(3)]
    expected, released, calls, options = plain.generate([[6]], FREE), threading.Event(), [], Matcher.options

    def slow_options(self):
        calls.append(threading.current_thread())
        assert released.wait(20)
        return options(self)

    monkeypatch.setattr(cursor, "QUICK_SECONDS", 0)
    monkeypatch.setattr(pacing, "HEAVY_SECONDS", 0)
    monkeypatch.setattr(Matcher, "options", slow_options)
    for request in requests:
        plain.add(request)
    assert plain.generate([[6]], FREE) == expected
    assert [delta.generated for delta in plain.abort(requests)] == [0, 0, 0]
    released.set()
    assert plain.generate([[6]], FREE) == expected
    assert len(calls) == 1 and calls[0] is not threading.current_thread()


def test_drafts_that_get_no_mask_in_time_are_not_accepted(folder, plain, monkeypatch):
    params = [constrained({"regex": "[a-c]{20}"}, seed=i) for i in range(3)]
    expected = plain.generate([[5]] * 3, params)
    oracle = Oracle([[5, *result.token_ids] for result in expected])
    fast = engine(folder, dtype="float32", drafter=oracle, num_speculative_tokens=4)
    monkeypatch.setattr(pacing, "BUDGET_SECONDS", 0)
    monkeypatch.setattr(pacing, "BUDGET_ROUNDS", 0)
    assert fast.generate([[5]] * 3, params) == expected
    assert (fast.stats.drafts, fast.stats.accepted_tokens) == (fast.stats.rounds, 0)


def test_a_mask_has_a_time_limit(plain, monkeypatch):
    monkeypatch.setattr(cursor, "MASK_SECONDS", 0)
    assert "a mask took more than 0 seconds" in plain.generate([[5]], constrained(WORDS))[0].error
