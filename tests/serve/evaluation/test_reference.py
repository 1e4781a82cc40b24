"""The reference follows the checkpoint's generation settings, whatever the engine makes of them."""

import json
from collections import Counter

import pytest
import torch
from tiny import EOS, make_target
from transformers import AutoModelForCausalLM, GenerationConfig

from drafthead.serve import evaluate
from drafthead.serve.evaluation.job import EvalJob
from drafthead.serve.evaluation.reference import Reference
from drafthead.serve.loading import Models

PROMPT, LENGTH = [69, 70, 71, 72, 73], 24


def reply_under(target, settings=None):
    """Return the reference's reply to a request that was made without `settings`, as by an engine that ignores them."""
    job = EvalJob.prepare([None], [PROMPT], None, max_tokens=LENGTH, device="cpu")
    models = Models(target, None, None, job.options, refuse_early=False)
    request = job.intake(models).new_request(PROMPT, job.greedy)
    if settings is not None:
        models.source.generation_config = settings
    return Reference(job, models).reply(request).tokens


@pytest.fixture(scope="module")
def usual(target):
    return reply_under(target)


@pytest.fixture(scope="module")
def model(target):
    return AutoModelForCausalLM.from_pretrained(target)


CHANGES = {
    "suppress_tokens": lambda usual: [usual[1]],
    "begin_suppress_tokens": lambda usual: [usual[0]],
    "bad_words_ids": lambda usual: [usual[1:3]],
    "sequence_bias": lambda usual: [[[usual[1]], -50.0]],
    "repetition_penalty": lambda _: 0.5,
    "forced_eos_token_id": lambda _: EOS,
    "eos_token_id": lambda usual: [EOS, usual[2]],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_reaches_transformers(target, model, usual, name):
    settings = {"eos_token_id": EOS, name: CHANGES[name](usual)}
    config = GenerationConfig(**settings, max_new_tokens=LENGTH, pad_token_id=0)
    expected = model.generate(torch.tensor([PROMPT]), config)[0, len(PROMPT) :].tolist()
    assert reply_under(target, settings) == expected != usual


def test_a_minimum_length_and_stop_strings_decide_where_a_reply_ends(target, usual):
    assert len(reply_under(target, {"eos_token_id": usual[2], "min_new_tokens": 999})) == LENGTH
    tokenizer = Models(target, None, None, EvalJob.prepare([None], [PROMPT], None).options).source.tokenizer
    last = next(at for at, token in enumerate(usual) if tokenizer.decode([token]).isalnum())
    assert reply_under(target, {"stop_strings": [tokenizer.decode([usual[last]])]}) == usual[: last + 1] != usual


@pytest.mark.slow
@pytest.mark.parametrize(("presence", "frequency"), [(-2.0, 0.0), (0.0, -2.0)])
def test_penalties_that_transformers_lacks_are_applied_to_the_reply_alone(target, model, usual, presence, frequency):
    expected = []
    while len(expected) < LENGTH and EOS not in expected:
        logits = model(torch.tensor([PROMPT + expected])).logits[0, -1].detach()
        for token, count in Counter(expected).items():
            logits[token] -= presence + frequency * count
        expected.append(int(logits.argmax()))
    assert reply_under(target, {"presence_penalty": presence, "frequency_penalty": frequency}) == expected != usual


def test_the_search_stays_greedy_and_keeps_its_length(target, usual):
    settings = {"do_sample": True, "temperature": 5.0, "num_beams": 3, "max_length": 7, "max_new_tokens": 2}
    assert reply_under(target, settings) == usual


def test_without_a_generation_config_the_settings_in_the_models_config_apply(tmp_path, usual):
    make_target(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"suppress_tokens": [usual[0]]}))
    assert usual[0] not in reply_under(str(tmp_path))


@pytest.mark.slow
def test_the_engine_agrees_under_the_settings_that_it_follows(tmp_path, usual):
    settings = {"suppress_tokens": [usual[1]], "bad_words_ids": [[usual[0]]], "presence_penalty": -1.5}
    settings |= {"eos_token_id": [EOS, *range(100, 200)], "min_new_tokens": 5, "stop_strings": ["a", "e"]}
    report = evaluate(make_target(tmp_path, generation=settings), None, [PROMPT, PROMPT[1:], PROMPT[:2]], LENGTH)
    assert (report.passed, report.identical) == (True, 3)
    assert report.compared_tokens < 3 * LENGTH
