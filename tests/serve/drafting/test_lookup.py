"""Lookup draws on a request's own text and on its partition's replies, and learns the hit rate of each."""

import argparse
import random
from dataclasses import replace

import pytest
from rigs import engine, poison
from tiny import make_head, random_prompts

from drafthead.serve import SamplingParams
from drafthead.serve.drafting.lookup.ngram_drafts import NO_DRAFT, Lookup, NgramDraft, NgramProposer
from drafthead.serve.drafting.lookup.ngrams import FOLLOWERS, INDEXED_PER_ROUND, Match, Ngrams, SharedIndex
from drafthead.serve.options import EngineOptions, add_engine_flags, engine_arguments

SAMPLED = SamplingParams(temperature=100, seed=0, max_tokens=40, ignore_eos=True)  # so that a reply hardly repeats
PROMPT = [5, 6, 7]


def new_lookup(shortest=1, longest=3):
    return Lookup(EngineOptions(prompt_lookup_min=shortest, prompt_lookup_max=longest))


def draft(lookup, prompt, depth):
    return NgramProposer(lookup, prompt, b"tenant", None).propose(depth)


def serve(lookup, prompt, reply):
    """Feed the reply to lookup as plain decoding would, one token per round."""
    proposer = NgramProposer(lookup, tokens := list(prompt), b"tenant", None)
    for token in reply:
        proposer.propose(4)
        tokens.append(token)
    proposer.learn()


def count_hashing(lookup):
    calls, hashes = [], lookup.ngrams.hashes
    lookup.ngrams.hashes = lambda *args: calls.append(1) or hashes(*args)
    return calls


def test_a_draft_continues_the_longest_latest_match():
    assert draft(new_lookup(), [1, 2, 3, 4, 9, 3, 5, 1, 2, 3], 2).tokens == [4, 9]
    assert draft(new_lookup(), [3, 4, 3, 5, 6, 3], 2).tokens == [5, 6]
    assert draft(new_lookup(), [7, 8, 7, 8, 7], 5).tokens == [8, 7, 8, 7, 8]
    assert draft(new_lookup(shortest=2), [3, 4, 3], 2).tokens == []


def test_earlier_replies_count_by_frequency():
    lookup = new_lookup()
    for follower in (20, 21, 20, 22, 23):
        serve(lookup, [1], [10, 11, follower, 30 + follower])
    assert draft(lookup, [2, 10, 11], 4).tokens == [20, 50]
    for _ in range(FOLLOWERS // 2):  # the traffic changes
        serve(lookup, [1], [10, 11, 24])
    assert draft(lookup, [2, 10, 11], 4).tokens == [24]


def test_a_prompt_is_not_shared():
    lookup = new_lookup()
    serve(lookup, [10, 11, 12, 13], [14])
    assert draft(lookup, [10, 11], 4) == NO_DRAFT
    assert draft(lookup, [13], 4).tokens == [14]


def test_a_draft_fills_a_template_from_its_own_prompt():
    """Earlier replies have the template with other orders' numbers, so lookup has to learn which index is right."""
    lookup, order, thanks = new_lookup(), [10, 11], [12, 13, 14]
    for number in range(100, 140):
        serve(lookup, [*order, number, 1], [2, *order, number, *thanks])
    assert draft(lookup, [*order, 200, 1], 4).tokens == [2, *order, 200]


@pytest.mark.parametrize("chance", [0.05, 0.5, 0.95])
def test_the_hit_rate_follows_what_is_accepted(chance):
    lookup, rng = Lookup(EngineOptions(shared_lookup=False)), random.Random(0)
    for _ in range(600):
        serve(lookup, [1, 2, 3, 1, 2], [3 if rng.random() < chance else 4])
    assert draft(lookup, [7, 8, 9, 7, 8], 1).hit_rates == [pytest.approx(chance, abs=0.06)]


def test_guesses_past_a_miss_are_not_judged():
    lookup, tokens = Lookup(EngineOptions(shared_lookup=False)), [1, 2, 3, 4, 1, 2]
    proposer = NgramProposer(lookup, tokens, b"", None)
    first, second = proposer.propose(2).hit_rates
    tokens += [9, 9]
    proposer.learn()
    assert draft(lookup, [1, 2, 3, 4, 1, 2], 2).hit_rates == [pytest.approx(0.8 * first), second]


def test_a_grade_counts_the_tokens_to_expect():
    drafts = [NO_DRAFT, NgramDraft([1], [0.1]), NgramDraft([1, 2], [0.8, 0.5]), NgramDraft([1] * 16, [0.99] * 16)]
    assert [each.grade for each in drafts] == [0, 1, 2, 4]


def test_a_rounds_work_grows_with_neither_the_context_nor_the_traffic():
    lookup, tokens = new_lookup(longest=4), random_prompts(1, 5000, 5000)[0]
    for seed in range(20):
        serve(lookup, [1], random_prompts(1, 200, 200, seed + 1)[0])
    proposer = NgramProposer(lookup, tokens, b"tenant", None)
    for _ in range(5):  # a long prompt is indexed over several rounds
        proposer.propose(4)
    calls = count_hashing(lookup)
    tokens += tokens[10:13]
    assert proposer.propose(4).tokens == tokens[13:17]
    assert len(calls) == 3 + 3 + 4  # the new tokens in each index, and the draft's tokens


def test_a_long_prompt_is_indexed_a_part_at_a_time():
    lookup = new_lookup(longest=4)
    calls = count_hashing(lookup)
    draft(lookup, random_prompts(1, 30000, 30000)[0], 1)
    assert len(calls) == INDEXED_PER_ROUND + 1


def test_a_full_index_keeps_what_is_common_and_never_confuses_ngrams():
    index = SharedIndex(Ngrams(1, 1), slots=8)
    for rare in range(1, 1000):
        index.add(0, [rare], rare)
        if rare % 4 == 0:
            index.add(0, [-3], 7)
            index.add(0, [-3], 7)
    found = {rare: match.token for rare in range(1, 1000) if (match := index.match(0, [rare]))}
    assert found == {rare: rare for rare in range(992, 1000) if rare % 8 != -3 % 8}
    assert index.match(0, [-3]) == Match(7, 1, FOLLOWERS - 1, FOLLOWERS - 1)  # 997 wanted its slot last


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
