"""The host works while the next round runs, and no reply changes for that."""

import contextlib
import itertools
import sys
from dataclasses import replace

import pytest
from rigs import (
    SMALL,
    Oracle,
    check_ledger,
    engine,
    executor_of,
    late_device,
    poison,
    preempt_every,
    record_rounds,
    scheduler_of,
)
from tiny import make_head, random_prompts

from drafthead.serve import Engine, SamplingParams
from drafthead.serve.execution.inputs import Layout
from drafthead.serve.grammar import cursor
from drafthead.serve.grammar.matcher import Limits, Matcher
from drafthead.serve.request import Output
from drafthead.serve.scheduling.detokenizer import Detokenizer
from drafthead.serve.shape import PLAIN
from drafthead.serve.startup import keeping_features

LETTERS = dict.fromkeys(range(67, 75), 20.0)  # these are the tokens of "a" to "h"
LONG = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
SETTINGS = [
    {"temperature": 0, "logprobs": 2},
    {"temperature": 4, "logit_bias": LETTERS, "stop": ["ab", "ca", "d"], "min_tokens": 3},
    {"temperature": 4, "logit_bias": LETTERS, "stop_token_ids": [70], "frequency_penalty": 0.5},
    {"temperature": 1, "structured_outputs": {"regex": "[a-f]{4}-[0-9]{9}"}, "prompt_logprobs": 1},
    {"temperature": 1, "structured_outputs": {"regex": "[a-c]{4}-[a-c]{9}"}, "stop": "-", "logprobs": 0},
]
PROMPTS = random_prompts(10, 2, 14)
PARAMS = [SamplingParams(seed=i, max_tokens=12 + i, **SETTINGS[i % 5]) for i in range(10)]
DEVICES = pytest.mark.parametrize("device", [contextlib.nullcontext, late_device], ids=["cpu", "late"])


@pytest.fixture(scope="module")
def plain(target):
    return engine(target, dtype="float32", enable_prefix_caching=False)


@pytest.fixture(scope="module")
def expected(plain):
    return [plain.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS)]


def drafting_engine(target, expected, **options):
    """Start an engine whose drafts run on past every stop."""
    oracle = Oracle([prompt + output.token_ids for prompt, output in zip(PROMPTS, expected)], wrong_at=2)
    return poison(engine(target, dtype="float32", drafter=oracle, num_speculative_tokens=3, tree_nodes=5, **options))


def add(fast, prompt, params):
    request = fast.intake.new_request(prompt, params)
    fast.add(request)
    return request


def noting(log, name, function):
    return lambda *args, **options: log.append(name) or function(*args, **options)


@DEVICES
@pytest.mark.parametrize("stress", ["stops", "aborts", "few pages", "preemption", "head swaps"])
def test_replies_keep_their_bits(target, expected, device, stress):
    assert [output.finish_reason for output in expected[1::5] + expected[4::5]].count("stop") >= 3  # stop strings
    with device():
        fast = drafting_engine(target, expected, max_num_seqs=4, kv_cache_tokens=56 if stress == "few pages" else 400)
        if stress == "preemption":
            preempt_every(fast, 3)
        outputs = {add(fast, prompt, params): Output() for prompt, params in zip(PROMPTS, PARAMS)}
        aborted = set()
        for step in itertools.takewhile(lambda _: fast.busy, itertools.count()):
            deltas = fast.step()
            if stress == "aborts" and step % 3 == 1 and fast.load.running:
                victim = scheduler_of(fast).running[-1].request
                aborted.add(victim)
                deltas += fast.abort([victim])
            if stress == "head swaps" and step in (2, 7):
                fast.load_head(make_head("eagle3" if step == 2 else "dflash"))
            for delta in deltas:
                assert outputs[delta.request].finish_reason is None
                outputs[delta.request].extend(delta)
    for (request, output), whole in zip(outputs.items(), expected):
        if request in aborted:
            assert (output.finish_reason, output.token_ids) == ("abort", whole.token_ids[: len(output.token_ids)])
        else:
            assert output == whole
    assert (fast.stats.preemptions > 0) == (stress in ("few pages", "preemption"))
    assert fast.stats.generated_tokens == sum(len(output.token_ids) for output in outputs.values())
    assert 0 < len(aborted) < 8 or stress != "aborts"
    check_ledger(scheduler_of(fast))
    assert fast.load.kv_usage == 0


@DEVICES
def test_a_buffer_that_is_reused_too_early_changes_the_reply(target, expected, device):
    """This shows that work is really done late, so that the other tests can catch such a fault."""
    with device():
        fast = engine(target, dtype="float32")
        executor, launch = executor_of(fast), executor_of(fast).launch

        def launch_and_overwrite(round_input):
            launched = launch(round_input)
            executor.inputs.write_padding(Layout(1, PLAIN, False))
            return launched

        executor.launch = launch_and_overwrite
        assert fast.generate(PROMPTS[:1], PARAMS[0])[0].token_ids != expected[0].token_ids


def test_text_is_decoded_and_indexed_while_the_next_round_runs(target, monkeypatch):
    with late_device():
        fast, log = engine(target, dtype="float32", lookup=True, num_speculative_tokens=1), []
        executor, planner = executor_of(fast), fast._loop.planner
        for owner, name in ((executor, "launch"), (executor, "collect"), (planner, "index"), (Detokenizer, "push")):
            monkeypatch.setattr(owner, name, noting(log, name, getattr(owner, name)))
        for _ in itertools.islice(fast.stream([5, 6], LONG), 2):
            log.append("streamed")
    steps = [name for name, _ in itertools.groupby(log)]
    assert steps == ["launch", *["collect", "launch", "push", "index", "streamed"] * 2]


def test_a_grammar_drafts_once_and_gets_its_masks_during_the_targets_pass(target, monkeypatch):
    fast = engine(target, make_head(), dtype="float32", lookup=True, num_speculative_tokens=2, enforce_eager=True)
    executor, log = executor_of(fast), []
    requests = [
        fast.intake.new_request([5, 6], params)
        for params in (replace(LONG, structured_outputs={"regex": "[a-c]{30}"}), LONG)
    ]
    executor.queue.submit = noting(log, "submit", executor.queue.submit)
    executor.runner.drafter.propose = noting(log, "draft", executor.runner.drafter.propose)
    monkeypatch.setattr(Matcher, "options", noting(log, "mask", Matcher.options))
    monkeypatch.setattr(cursor, "QUICK_SECONDS", 10)
    for request in requests:
        fast.add(request)
    for _ in range(4):
        fast.step()
    one_round = "submit submit draft mask submit "  # the last two submits are the target's pass and the sampling
    without_repeats = [name for at, name in enumerate(log) if log[at - 1 : at + 1] != ["mask", "mask"]]
    assert " ".join(without_repeats) == "submit " + one_round * 4 + "submit submit"


@DEVICES
def test_a_request_whose_root_gets_no_mask_during_the_pass_restarts(target, plain, monkeypatch, device):
    spec = {"regex": r"([a-z]{1,30} ?){40,200}"}
    params = [SamplingParams(seed=0, max_tokens=16, structured_outputs=spec, frequency_penalty=1), PARAMS[0]]
    expected = plain.generate(PROMPTS[:2], params)
    monkeypatch.setattr(cursor, "LOW_LIMITS", Limits(100_000, 20_000, 12))
    with device():
        fast = poison(engine(target, make_head(), dtype="float32", num_speculative_tokens=2))
        assert fast.generate(PROMPTS[:2], params) == expected
    assert fast.stats.preemptions == 1


@DEVICES
def test_a_prefill_that_is_aborted_in_flight_leaves_nothing_in_the_prefix_cache(target, plain, device):
    prompt, params = list(range(10, 40)), replace(PARAMS[0], max_tokens=3)
    with device():
        fast = poison(engine(target, dtype="float32", max_num_batched_tokens=8))
        request = add(fast, prompt, params)
        fast.step()  # one chunk is done, and the next is in flight
        fast.abort([request])
        (output,) = fast.generate([prompt], params)
    assert (output, output.cached_tokens) == (plain.generate([prompt], params)[0], 8)


@DEVICES
def test_features_end_where_a_stop_string_does(target, device):
    kept = {}
    with device():
        keeping = keeping_features([1], lambda tokens, features: kept.update({tuple(tokens): len(features)}))
        fast = Engine(target, drafter=keeping, **SMALL | {"dtype": "float32", "lookup": True}, num_speculative_tokens=3)
        params = SamplingParams(temperature=0, logit_bias={67: 100}, stop="aaaaaa")
        assert fast.generate([[67] * 9], params)[0].token_ids == [67] * 6  # the second round accepts two more
    assert kept == {(67,) * 15: 14}


def test_a_cpu_runs_no_round_before_it_is_needed(target):
    """So neither the first token nor a request that arrives waits for an extra round, and a late stop wastes none."""
    fast, ran = engine(target, dtype="float32", enforce_eager=True), []
    runner = executor_of(fast).runner
    runner.score = noting(ran, "round", runner.score)
    first = add(fast, [5, 6], LONG)
    assert (len(fast.step()), len(ran)) == (1, 1)
    second = add(fast, [7, 8], SamplingParams(temperature=0, logit_bias={67: 100}, stop="aa"))
    assert ([delta.request for delta in fast.step()], len(ran)) == ([first, second], 2)
    fast.abort([first])
    assert ([delta.finish_reason for delta in fast.step()], len(ran), fast.busy) == (["stop"], 3, False)
    assert (fast.step(), len(ran)) == ([], 3)


def test_on_a_cpu_a_new_request_joins_the_prefill_that_was_launched_before_it_came(target, plain):
    fast, prompts = poison(engine(target, dtype="float32", max_num_batched_tokens=8)), [list(range(10, 21)), [5, 6]]
    add(fast, prompts[0], LONG)
    assert fast.step() == []
    add(fast, prompts[1], LONG)
    expected = plain.generate(prompts, replace(LONG, max_tokens=1))
    assert [list(delta.token_ids) for delta in fast.step()] == [output.token_ids for output in expected]


def test_requests_that_do_not_fit_in_one_round_take_turns(target):
    fast = engine(target, dtype="float32")
    executor_of(fast).max_requests, rounds = 2, record_rounds(fast)
    fast.generate([[5], [6], [7]], replace(LONG, max_tokens=4))
    assert [len(each.roots) for each in rounds] == [2] * 6
    assert len({index for each in rounds[:2] for index in each.request_indices}) == 3


@pytest.mark.parametrize(("lookup", "ceiling"), [(False, 450), (True, 1000)])
def test_the_device_waits_for_few_calls_at_batch_32(target, lookup, ceiling):
    fast, calls = engine(target, make_head(), dtype="float32", lookup=lookup, num_speculative_tokens=3), []
    for prompt in random_prompts(32, 4, 4):
        add(fast, prompt * 3, LONG)
    for _ in range(3):
        fast.step()
    executor = executor_of(fast)
    collect, submit = executor.collect, executor.queue.submit

    def collect_and_count(launched, make_masks):
        launched.whole.result()
        sys.setprofile(lambda frame, event, _: calls.append(frame) if event in ("call", "c_call") else None)
        return collect(launched, make_masks)

    executor.collect, executor.queue.submit = collect_and_count, lambda work: sys.setprofile(None) or submit(work)
    try:
        assert len(fast.step()) == 32
    finally:
        sys.setprofile(None)
    assert 100 < len(calls) <= ceiling
