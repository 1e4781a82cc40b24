"""Lookup draws on a request's own text and on its partition's replies, and learns the hit rate of each."""

import argparse
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
from rigs import engine, poison
from tiny import make_head, random_prompts

from drafthead.serve import SamplingParams
from drafthead.serve.drafting.lookup.ngram_drafts import INDEXED_PER_ROUND, SHARED_SLOTS, Lookup
from drafthead.serve.drafting.lookup.ngrams import NO_TOKEN, NgramTable, Span
from drafthead.serve.options import EngineOptions, add_engine_flags, engine_arguments

SAMPLED = SamplingParams(temperature=100, seed=0, max_tokens=40, ignore_eos=True)  # so that a reply hardly repeats
PROMPT = [5, 6, 7]


def new_lookup(shortest=1, longest=3):
    return Lookup(EngineOptions(prompt_lookup_min=shortest, prompt_lookup_max=longest))


def drafts(lookup, texts, depth):
    """Return each text's draft as a list of tokens and a list of hit rates."""
    arrays = lookup.draft(texts, depth).arrays(depth)
    return [(tokens[rates > 0].tolist(), rates[rates > 0].tolist()) for tokens, rates in zip(*arrays)]


def draft(lookup, prompt, depth, tenant=b"tenant"):
    return drafts(lookup, [lookup.open(prompt, tenant, None)], depth)[0][0]


def hit_rates(lookup, prompt, depth):
    return drafts(lookup, [lookup.open(prompt, b"tenant", None)], depth)[0][1]


def serve(lookup, prompt, reply, tenant=b"tenant"):
    """Feed the reply to lookup as plain decoding would, one token per round."""
    text = lookup.open(list(prompt), tenant, None)
    for token in reply:
        chains = lookup.draft([text], 1)
        lookup.index([text])
        chains.review([[token]])
        text.tokens.append(token)
    lookup.close(text)


def count_indexed(lookup):
    """Return a list that gains the length of each span that is indexed from now on."""
    counts, add = [], lookup.table.add
    lookup.table.add = lambda spans: counts.extend(span.end - span.start for span in spans) or add(spans)
    return counts


def test_a_draft_continues_the_longest_latest_match():
    assert draft(new_lookup(), [1, 2, 3, 4, 9, 3, 5, 1, 2, 3], 2) == [4, 9]
    assert draft(new_lookup(), [3, 4, 3, 5, 6, 3], 2) == [5, 6]
    assert draft(new_lookup(), [7, 8, 7, 8, 7], 5) == [8, 7, 8, 7, 8]
    assert draft(new_lookup(shortest=2), [3, 4, 3], 2) == []
    assert draft(new_lookup(), [0], 2) == []
    assert draft(new_lookup(longest=32), [0, 262143, 0], 3) == [262143, 0, 262143]


def test_a_batch_gives_each_request_the_draft_that_it_gets_alone():
    rng, lookup = random.Random(0), new_lookup()
    prompts = [[rng.randrange(6) for _ in range(rng.randrange(1, 30))] for _ in range(20)]
    texts = [lookup.open(prompt, b"", None) for prompt in prompts]
    for prompt in prompts[:5]:
        serve(lookup, [1], prompt, b"")
    together = drafts(lookup, texts, 8)
    for depth in (1, 8):
        assert lookup.draft(texts, depth).grades == [lookup.draft([text], depth).grades[0] for text in texts]
    following = [[*tokens[:2], row % 6] for row, (tokens, _) in enumerate(together)]
    alone = [lookup.draft([text], 8) for text in texts]
    assert together == [drafts(lookup, [text], 8)[0] for text in texts]
    assert len({len(tokens) for tokens, _ in together}) > 3
    hits = lookup.draft(texts, 8).review(following)
    assert hits == [chains.review([tokens])[0] for chains, tokens in zip(alone, following)]


def test_few_tokens_are_stored_as_many_are(monkeypatch):
    def slots(few_tokens):
        monkeypatch.setattr("drafthead.serve.drafting.lookup.ngrams.FEW_TOKENS", few_tokens)
        table, rng = NgramTable(2, 2), random.Random(0)
        address, text = table.allocate(16).address(-(2**62)), [rng.choice([0, 1, 2, 150_000]) for _ in range(300)]
        for at in range(1, len(text)):
            table.add([Span(text, at, at + 1, address)])
        return table.slots[:16].tolist()

    assert slots(0) == slots(1)


def test_the_calls_that_build_drafts_do_not_multiply_with_requests_and_depth():
    def calls(requests, depth):
        lookup, events = new_lookup(longest=6), []
        texts = [lookup.open([1, 2, 3] * 5, b"", None) for _ in range(requests)]
        chains = lookup.draft(texts, 0)
        sys.setprofile(lambda *_: events.append(1))
        chains.extend(depth)
        sys.setprofile(None)
        assert chains.depth == depth
        return len(events)

    assert calls(64, 8) == calls(4, 8) > calls(4, 3)


def test_earlier_replies_count_by_frequency():
    lookup = new_lookup()
    for follower in (20, 20, 21, 20, 22, 23):
        serve(lookup, [1], [10, 11, follower, 30 + follower])
    assert draft(lookup, [2, 10, 11], 4) == [20, 50]
    for _ in range(4):  # the traffic changes
        serve(lookup, [1], [10, 11, 24])
    assert draft(lookup, [2, 10, 11], 4) == [24]


def test_a_reply_reaches_only_its_own_tenant_and_a_prompt_nobody():
    lookup = new_lookup()
    for tenant in (b"a", b"b"):
        serve(lookup, [1, 2, 3], [10, 11, tenant[0]], tenant)
    texts = [lookup.open(prompt, tenant, None) for prompt in ([10, 11], [1, 2]) for tenant in (b"a", b"b", b"c")]
    assert [tokens for tokens, _ in drafts(lookup, texts, 2)] == [[97], [98], [], [], [], []]


def test_a_prompt_is_not_shared():
    lookup = new_lookup()
    serve(lookup, [10, 11, 12, 13], [14])
    assert draft(lookup, [10, 11], 4) == []
    assert draft(lookup, [13], 4) == [14]


def test_a_draft_fills_a_template_from_its_own_prompt():
    """Earlier replies have the template with other orders' numbers, so lookup has to learn which index is right."""
    lookup, order, thanks = new_lookup(), [10, 11], [12, 13, 14]
    for number in range(100, 140):
        serve(lookup, [*order, number, 1], [2, *order, number, *thanks])
    assert draft(lookup, [*order, 200, 1], 4) == [2, *order, 200]


@pytest.mark.parametrize("chance", [0.05, 0.5, 0.95])
def test_the_hit_rate_follows_what_is_accepted(chance):
    lookup, rng = Lookup(EngineOptions(shared_lookup=False)), random.Random(0)
    for _ in range(600):
        serve(lookup, [1, 2, 3, 1, 2], [3 if rng.random() < chance else 4])
    assert hit_rates(lookup, [7, 8, 9, 7, 8], 1) == [pytest.approx(chance, abs=0.06)]


@pytest.mark.parametrize("requests", [1, 4])
def test_guesses_past_a_miss_are_not_judged(requests):
    lookup, prompt = Lookup(EngineOptions(shared_lookup=False)), [1, 2, 3, 4, 1, 2]
    first, second = hit_rates(lookup, prompt, 2)
    assert lookup.draft([lookup.open(prompt, b"", None)] * requests, 2).review([[9, 4]] * requests) == [0] * requests
    assert hit_rates(lookup, prompt, 2) == [pytest.approx(4 / (4 + requests) * first), second]


def test_a_grade_counts_the_tokens_to_expect():
    lookup = new_lookup(longest=6)
    lookup.hit_rates.rates[lookup.hit_rates.rates > 0.7] = 0.99
    texts = [lookup.open(prompt, b"", None) for prompt in ([1, 2], [1, 2, 1], [1, 2, 3, 1, 2], [1, 2, 3] * 5)]
    assert lookup.draft(texts, 8).grades == [0, 1, 2, 4]
    assert lookup.draft(texts, 1).grades[::3] == [0, 3]  # a good draft is recognized before it has been built


def test_a_rounds_work_grows_with_neither_the_context_nor_the_traffic():
    lookup, tokens = new_lookup(longest=4), random_prompts(1, 5000, 5000)[0]
    for seed in range(3):
        serve(lookup, [1], random_prompts(1, 50, 50, seed + 1)[0])
    text = lookup.open(tokens, b"tenant", None)
    for _ in range(3):  # a long prompt is indexed over several rounds
        lookup.index([text])
    counts = count_indexed(lookup)
    tokens += tokens[10:13]
    assert drafts(lookup, [text], 4)[0][0] == tokens[13:17]
    assert counts == []  # indexing can wait until the round has been launched
    lookup.index([text])
    assert counts == [3, 3]


def test_a_long_prompt_is_indexed_a_part_at_a_time():
    lookup = new_lookup(longest=4)
    counts = count_indexed(lookup)
    draft(lookup, random_prompts(1, 30000, 30000)[0], 1)
    assert counts == [INDEXED_PER_ROUND]


def test_memory_follows_the_open_requests_whose_ngrams_survive_growing_and_moving():
    lookup = new_lookup()
    large = lookup.open(list(range(200_000)), b"", None)
    lasting = lookup.open(list(range(1000, 1050)), b"", None)
    lookup.index([large, lasting])
    assert len(lookup.table.slots) > 5 * SHARED_SLOTS
    lookup.close(large)
    for token in range(2000, 2400):
        passing = lookup.open([token] * 40, b"", None)
        lasting.tokens += [token] * 5
        lookup.index([passing, lasting])
        lookup.close(passing)
    assert len(lookup.table.slots) < 2.5 * SHARED_SLOTS
    lasting.tokens += [1010, 1011]
    assert drafts(lookup, [lasting], 3)[0][0] == [1012, 1013, 1014]


def test_a_full_region_keeps_what_is_common_and_never_confuses_ngrams():
    table = NgramTable(1, 1)
    address = table.allocate(8).address(0)
    for rare in range(1, 200):
        for text in ([rare, rare], [1000, 7], [1000, 7]):
            table.add([Span(text, 1, 2, address)])
    asked = [*range(1, 200), 1000]
    matches = table.match(np.array([asked]), table.places(np.array(address)[:, None, None])) & NO_TOKEN
    found = {ngram: token for ngram, token in zip(asked, matches.tolist()) if token != NO_TOKEN}
    assert found.pop(1000) == 7
    assert len(found) == 7 and all(ngram == token > 150 for ngram, token in found.items())


def drafted(fast, params=SAMPLED):
    """Return how many tokens of the reply to PROMPT came from lookup."""
    return fast.generate([PROMPT], params)[0].sources.count("lookup")


@pytest.mark.slow
@pytest.mark.parametrize("head", [None, "eagle3"])
def test_an_earlier_reply_speeds_a_later_one_and_changes_nothing(target, head):
    options = {"dtype": "float32", "lookup": True, "num_speculative_tokens": 4, "tree_nodes": 8}
    fast = poison(engine(target, head and make_head(head), **options))
    expected = engine(target, dtype="float32").generate([PROMPT], SAMPLED)
    first, second = (fast.generate([PROMPT], SAMPLED) for _ in range(2))
    assert first == second == expected
    assert first[0].sources.count("lookup") == 0
    assert second[0].sources.count("lookup") >= 28


@pytest.mark.slow
def test_tenants_share_neither_replies_nor_pages(target):
    fast, long_prompt = engine(target, lookup=True, num_speculative_tokens=4), random_prompts(1, 20, 20)
    tenants = [replace(SAMPLED, cache_salt=salt) for salt in (None, "a", "b")]
    assert [drafted(fast, params) for params in tenants] == [0, 0, 0]
    assert all(drafted(fast, params) >= 28 for params in tenants)
    assert [fast.generate(long_prompt, params)[0].cached_tokens for params in tenants * 2] == [0, 0, 0, 16, 16, 16]


@pytest.mark.slow
def test_resetting_the_caches_forgets_replies(target):
    fast = engine(target, lookup=True, num_speculative_tokens=4)
    drafted(fast)
    fast.reset_caches()
    assert drafted(fast) == 0
    assert drafted(fast) >= 28


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--no-lookup", "--no-shared-lookup"])
def test_either_flag_turns_sharing_off(target, flag):
    add_engine_flags(parser := argparse.ArgumentParser())
    options = {"lookup": True} | engine_arguments(parser.parse_args(["--target", target, flag]))
    fast = engine(**options | {"head": make_head()}, num_speculative_tokens=4)
    assert [drafted(fast), drafted(fast)] == [0, 0]
