"""The prompt's logprobs equal those of transformers, however the prompt was chunked, cached or interrupted."""

from dataclasses import replace

import pytest
import torch
from rigs import check_ledger, engine, executor_of, poison, preempt_every, scheduler_of
from tiny import make_head, random_prompts

from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError
from drafthead.serve import SamplingParams
from drafthead.serve.execution.logprobs import LOGPROB_ROWS

SCORED = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, prompt_logprobs=2)


@torch.no_grad()
def test_prompt_logprobs_equal_transformers(target):
    prompts = [[5], [5, 6], *random_prompts(2, 150, 200)]
    model, plain, rows = ModelSource(target).load_transformers(torch.float64), engine(target), []
    runner = executor_of(plain).runner
    logprobs = runner.logprobs
    runner.logprobs = lambda hidden, tokens: rows.append(len(hidden)) or logprobs(hidden, tokens)
    for prompt, result in zip(prompts, plain.generate(prompts, SCORED)):
        first, *scored = result.prompt_logprobs
        assert first is None
        assert [entry.token_id for entry in scored] == prompt[1:]
        for entry, expected in zip(scored, model(torch.tensor([prompt])).logits[0].log_softmax(-1)):
            assert entry.logprob == pytest.approx(float(expected[entry.token_id]), abs=1e-4)
            assert list(entry.top) == expected.topk(2).indices.tolist()
    assert max(rows) == LOGPROB_ROWS


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [3, 7, 100])
def test_chunks_prefix_hits_and_preemption_change_no_bit(target, chunk):
    base = random_prompts(1, 30, 30)[0]
    prompts, params = [base, base, base[:21], [*base[:9], 7, 8]], [replace(SCORED, prompt_logprobs=None), *[SCORED] * 3]
    expected = engine(target, dtype="float32", enable_prefix_caching=False).generate(prompts, params)
    options = {"dtype": "float32", "num_speculative_tokens": 2, "max_num_batched_tokens": chunk}
    fast = poison(engine(target, make_head(), **options))
    preempt_every(fast, steps=5)
    assert fast.generate(prompts, params) == expected
    assert fast.generate(prompts, params) == expected
    assert expected[0].prompt_logprobs is None
    assert fast.stats.cached_tokens > 0
    assert fast.stats.preemptions > 0 or chunk == 100


def test_prompt_logprobs_come_only_with_the_first_delta(target):
    parts = list(engine(target).stream([5, 6, 7], SCORED))
    assert [part.prompt_logprobs and len(part.prompt_logprobs) for part in parts] == [3, None, None]


def test_a_request_can_score_its_prompt_and_nothing_more(target):
    plain, prompts = engine(target, max_model_len=20), [[5], *random_prompts(1, 20, 20)]
    results = plain.generate(prompts, replace(SCORED, max_tokens=0))
    assert [(result.token_ids, result.finish_reason) for result in results] == [([], "length")] * 2
    assert results[1].prompt_logprobs == engine(target).generate(prompts[1], SCORED)[0].prompt_logprobs
    assert plain.stats.rounds == 0
    check_ledger(scheduler_of(plain))
    with pytest.raises(UserError, match="unless prompt_logprobs is set"):
        SamplingParams(max_tokens=0)


def test_a_request_that_is_cut_off_in_its_prefill_reports_none(target):
    plain = engine(target, max_num_batched_tokens=4)
    plain.add(request := plain.intake.new_request(range(3, 30), SCORED))
    assert plain.step() == []
    assert [delta.prompt_logprobs for delta in plain.abort([request])] == [None]
