"""One request never harms another, and the Python API accepts prompts in the containers that people use."""

import array
import resource
import threading

import numpy as np
import psutil
import pytest
import torch
from rigs import check_ledger, engine, executor_of, scheduler_of
from tiny import make_head, make_target, random_prompts

from drafthead.base.hardware import free_memory
from drafthead.heads import UserError
from drafthead.serve import SamplingParams
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, presence_penalty=0.5)
REFUSED = "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes"


@pytest.fixture(scope="module")
def plain(target):
    return engine(target, dtype="float32")


@pytest.mark.parametrize("stage", ["launch_prefill", "launch"])
def test_a_failed_allocation_fails_its_request_alone(target, plain, stage):
    prompts, long = random_prompts(3, 2, 9), [7] * 100
    fast = engine(target, make_head(), dtype="float32", num_speculative_tokens=2)
    executor = executor_of(fast)
    real = getattr(executor, stage)

    def short_of_memory(work, *more):
        result = real(work, *more)
        executor.queue.submit(lambda: None).result()  # the work runs first, so that the state is left half updated
        if max(map(len, work.pages if stage == "launch" else [chunk.pages for chunk in work])) > 20:
            raise RuntimeError(REFUSED)
        return result

    setattr(executor, stage, short_of_memory)
    first, failed, *rest = fast.generate([prompts[0], long, *prompts[1:]], GREEDY)
    assert [first, *rest] == plain.generate(prompts, GREEDY)
    assert (failed.finish_reason, fast.stats.failed_requests) == ("error", 1)
    assert "out of memory for this request of 100 tokens" in failed.error
    check_ledger(scheduler_of(fast))
    assert not fast.busy


def test_a_stream_may_be_closed_in_the_middle_of_a_step(target, plain):
    """The garbage collector may close a stream at any point."""
    fast, prompts = engine(target, dtype="float32"), random_prompts(3)
    stream = fast.stream("x", SamplingParams(max_tokens=200, ignore_eos=True))
    next(stream)
    launch = executor_of(fast).launch
    executor_of(fast).launch = lambda work: stream.close() or launch(work)
    assert fast.generate(prompts, GREEDY) == plain.generate(prompts, GREEDY)
    assert not fast.busy
    assert fast.load.kv_usage == 0


def test_threads_may_share_an_engine(plain):
    prompts, results = random_prompts(6), {}
    workers = [
        threading.Thread(target=lambda p=p: results.update({tuple(p): plain.generate(p, GREEDY)[0]})) for p in prompts
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, workers))
    assert [results[tuple(prompt)] for prompt in prompts] == plain.generate(prompts, GREEDY)


def test_on_a_cpu_a_long_prompt_leaves_room_for_replies(tmp_path):
    fast = engine(make_target(tmp_path, max_position_embeddings=2048), dtype="float32")
    stream = fast.stream("x", SamplingParams(max_tokens=200, ignore_eos=True))
    next(stream)
    fast.generate([5 + n % 200 for n in range(1281)], SamplingParams(max_tokens=1))
    assert fast.stats.rounds == 1 + 10 + 1


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_free_memory_follows_ulimit(monkeypatch, limit):
    usage = psutil.Process().memory_info()
    allowed = (usage.vms if limit == resource.RLIMIT_AS else usage.data) + 2**28
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (allowed if kind == limit else resource.RLIM_INFINITY,) * 2)
    assert free_memory(torch.device("cpu")) == pytest.approx(2**28, rel=0.1)


def test_token_ids_in_any_container(plain):
    tokenizer = plain.tokenizer
    ids, (expected, other) = tokenizer.encode("Hello"), plain.generate(["Hello", "Hi"], GREEDY)
    for one in (
        tuple(ids), np.array(ids), torch.tensor(ids), torch.tensor([ids]), array.array("i", ids), list(np.array(ids)),
        list(torch.tensor(ids)), tokenizer("Hello"), tokenizer("Hello", return_tensors="pt"),
        {"prompt_token_ids": ids}, {"prompt": "Hello"},
    ):  # fmt: skip
        assert plain.generate(one, GREEDY) == plain.generate([one], GREEDY) == [expected]
        assert [token for delta in plain.stream(one, GREEDY) for token in delta.token_ids] == expected.token_ids
    padded = {"input_ids": torch.tensor([ids, [0] * 3 + tokenizer.encode("Hi")])}
    padded["attention_mask"] = padded["input_ids"] > 0
    for several in (padded, tokenizer(["Hello", "Hi"]), np.array(["Hello", "Hi"]), iter(["Hello", "Hi"])):
        assert plain.generate(several, GREEDY) == [expected, other]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"question": "Hi"}, "keys .'question'."),
        ([{"role": "user", "content": "Hi"}], "chat"),
        (b"Hi", "not a prompt"),
        ({5, 6}, "not a prompt"),
        (None, "not a prompt"),
        (torch.tensor(5), "not a prompt"),
        (np.array([5.0, 6.0]), "token ids are integers"),
        ([["a", "b"]], "not one prompt"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, "differ in shape"),
    ],
)
def test_what_is_not_a_prompt_is_refused(plain, given, cause):
    with pytest.raises(UserError, match=cause):
        plain.generate(given, GREEDY)


def test_loaded_models_refuse_a_second_drafter(target):
    with pytest.raises(UserError, match="already include their drafter"):
        engine(Models(target, None, None, EngineOptions(device="cpu")), make_head())
