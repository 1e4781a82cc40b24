"""The target's features are the same from each backend, whether or not they are cached."""

import json
from unittest import mock

import pytest
import torch
from tiny import quick_recipe, random_prompts

from drafthead.base.models.source import ModelSource
from drafthead.heads import load_head
from drafthead.serve import Engine, SamplingParams
from drafthead.serve.drafting.feature_keeper import FeatureKeeper
from drafthead.serve.loading import Models
from drafthead.serve.startup import keeping_features
from drafthead.train import train
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.teacher.engine_model import EngineModel
from drafthead.train.teacher.features import DiskStore, FeatureCache
from drafthead.train.teacher.teacher import FLOAT32_TOLERANCE, features_agree
from drafthead.train.teacher.transformers_model import TeacherModel

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """The estimate of the evaluation's time runs the target on a few tokens, which the counts here leave out."""
    monkeypatch.setattr("drafthead.train.run.review_text", lambda *_: None)


def counting(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def assert_same_heads(*runs):
    torch.testing.assert_close(*(load_head(run.head_path).state_dict() for run in runs), atol=0, rtol=0)


def test_features_cached_while_generating_equal_those_of_prefill_and_of_transformers(target, tmp_path):
    """Generation here uses drafts, chunked prefill, a shared prefix and preemption."""
    backend = EngineModel(load_recipe(None, {"target": target}), CPU, 128)
    cached, fresh = FeatureCache(backend, [0, 2], DiskStore(tmp_path, 2**30)), FeatureCache(backend, [0, 2])
    options = {"num_speculative_tokens": 3, "block_size": 4, "kv_cache_tokens": 80, "max_num_batched_tokens": 7}
    engine = Engine(target, drafter=keeping_features(cached.taps, cached.put), **options)
    prompts = [[9] * 13 + prompt for prompt in random_prompts(6, 1, 6)]
    outputs = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=30))
    assert min(engine.stats.preemptions, engine.stats.cached_tokens, engine.stats.accepted_tokens) > 0
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, outputs)]
    assert all(text in cached and text not in fresh for text in texts)
    torch.testing.assert_close(cached.features_of(texts), fresh.features_of(texts), atol=0, rtol=0)

    model = TeacherModel.load(ModelSource(target), torch.float32, CPU)
    for ours, theirs in zip(cached.features_of(texts[:1]), model.features(torch.tensor(texts[:1]), [0, 2])):
        torch.testing.assert_close(ours[:, :-1], theirs[:, :-1], atol=1e-4, rtol=1e-4)
    assert features_agree(cached, model, texts[0], FLOAT32_TOLERANCE)
    model.model.model.norm.weight.data *= 1.1
    assert not features_agree(cached, model, texts[0], FLOAT32_TOLERANCE)


@pytest.mark.slow
def test_a_run_computes_no_features_twice_and_a_full_disk_changes_no_weight(target, tmp_path):
    with counting(Models, "features") as computed:
        cached = train(**quick_recipe(target, tmp_path / "cached"))
    assert computed.call_count == 1  # This call is for the comparison with transformers.
    with mock.patch("os.pwrite", side_effect=OSError("No space left on device")):
        assert_same_heads(cached, train(**quick_recipe(target, tmp_path / "full")))


@pytest.mark.slow
def test_given_replies_are_prefilled_once_and_their_system_prompt_is_shared(target, tmp_path):
    rows = [{"system": "s" * 100, "prompt": f"q{index}", "completion": f"a{index}"} for index in range(12)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = quick_recipe(target, tmp_path / "cached", data=str(tmp_path / "a.jsonl")) | {"data.regenerate": False}
    with counting(Models, "features") as one_by_one, counting(FeatureKeeper, "prefill") as together:
        cached = train(**settings)
    assert one_by_one.call_count == 1  # This call is for the comparison with transformers.
    assert 12 * 10 < sum(len(call.args[1].tokens) for call in together.call_args_list) < 12 * 50
    assert_same_heads(cached, train(**settings | {"output": tmp_path / "uncached", "train.feature_cache_gb": 0}))


def test_features_from_transformers_are_computed_once_if_they_all_fit(target, tmp_path):
    settings = {"train.shard_target": True, "num_samples": 8, "train.feature_cache_gb": 1}
    with counting(TeacherModel, "compute_features") as computed:
        train(**quick_recipe(target, tmp_path, **settings))
    assert sum(len(call.args[1]) for call in computed.call_args_list) == 8
