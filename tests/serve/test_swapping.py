"""Swapping heads while the engine runs."""

import itertools
import threading
from unittest import mock

import pytest
import torch
from rigs import assert_same, engine, poison
from tiny import make_head, random_prompts

from drafthead.heads import UserError, load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.serve import SamplingParams, startup

PROMPTS = random_prompts(5, 3, 14)
PARAMS = [
    SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=2),
    SamplingParams(temperature=0.8, seed=1, max_tokens=24, presence_penalty=0.5, ignore_eos=True),
    SamplingParams(temperature=0, max_tokens=24, structured_outputs={"regex": "[a-f]{20}"}),
    SamplingParams(temperature=0, max_tokens=24, prompt_logprobs=1, min_tokens=20),
    SamplingParams(temperature=0, max_tokens=24),
]
TREE = {"num_speculative_tokens": 3, "tree_nodes": 5}


@pytest.fixture(scope="module")
def expected(target):
    return engine(target, num_speculative_tokens=0).generate(PROMPTS, PARAMS)


def generate_with(fast, action, every=4):
    """Generate, and call `action` between steps, while some requests are running and others are waiting."""
    step, counter = fast.step, itertools.count(1)

    def interrupted():
        if next(counter) % every == 0:
            action()
        return step()

    with mock.patch.object(fast, "step", interrupted):
        return fast.generate(PROMPTS, PARAMS)


@pytest.mark.slow
def test_no_reply_changes_as_heads_of_every_kind_come_and_go(target, expected):
    fast = poison(engine(target, lookup=True, max_num_seqs=3, **TREE))
    heads = itertools.cycle(make_head(kind) for kind in ("eagle3", "medusa", "dspark", "eagle", "dflash"))
    seen = set()

    def swap():
        fast.load_head(next(heads))
        seen.add(fast.head_config.head_type)

    assert_same(generate_with(fast, swap), expected)
    assert len(seen) == 5
    assert fast.stats.preemptions == 0


@pytest.mark.slow
def test_a_swapped_head_drafts_as_one_that_was_there_from_the_start(target, trained):
    params, good = SamplingParams(temperature=0, max_tokens=30), trained().head_path
    fast = engine(target, make_head(), **TREE)
    fast.generate(PROMPTS, params)  # fills the prefix cache with the old head's KV
    fast.load_head(good)
    sources = [output.sources for output in fast.generate(PROMPTS, params)]
    assert sources == [output.sources for output in engine(target, good, **TREE).generate(PROMPTS, params)]
    assert "head" in sources[0]


def test_a_bad_head_is_refused_and_the_old_one_stays(target, trained, expected, tmp_path):
    fast, good = engine(target, trained().head_path, **TREE), load_head(trained().head_path)
    save_head(good, tmp_path / "cut")
    weights = tmp_path / "cut/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    edited, overflowed = load_head(trained().head_path), make_head()
    edited.norm.weight.mul_(3)
    overflowed.fc.weight[0, 0] = torch.nan
    bad = [
        (tmp_path / "cut", "model.safetensors"),
        (edited, "failed its self-check"),
        (overflowed, "NaN"),
        (make_head("medusa", medusa_depth=2), "drafts 2 tokens deep"),
    ]

    def try_one():
        if bad:
            head, cause = bad.pop()
            with pytest.raises(UserError, match=cause):
                fast.load_head(head)

    assert_same(generate_with(fast, try_one, every=2), expected)
    assert not bad
    assert fast.head_config == good.config


@pytest.mark.slow
def test_a_head_that_fails_to_start_leaves_the_engine_serving(target, expected):
    fast = engine(target, make_head(), **TREE)

    def swap():
        faults = [RuntimeError("CUDA out of memory"), None]
        with mock.patch.object(startup, "check_graphs", side_effect=faults), pytest.raises(UserError, match="memory"):
            fast.load_head(make_head("medusa"))

    assert_same(generate_with(fast, swap, every=7), expected)
    assert fast.head_config.head_type == "eagle3"


def test_another_thread_may_swap_on_the_c_kernels(target):
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, logprobs=1)
    fast = engine(target, make_head(), dtype="float32", **TREE)
    expected = fast.generate(PROMPTS[0], params)[0]
    stream = fast.stream(PROMPTS[0], params)
    output = next(stream)
    swapper = threading.Thread(target=fast.load_head, args=[make_head("eagle")])
    swapper.start()
    for part in stream:
        output.extend(part)
    swapper.join()
    assert output == expected
    assert fast.head_config.head_type == "eagle"
