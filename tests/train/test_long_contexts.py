"""A head with a sliding window learns from long examples at the cost of its window, with their true context."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from families import make_family
from http_rigs import record_line
from tiny import make_head, make_target, quick_recipe, random_prompts
from torch.testing import assert_close

from drafthead.base.models.architecture import FINAL
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError, load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.serve.http.recorder import RecordStore
from drafthead.train import train
from drafthead.train.data.batches import Batches
from drafthead.train.data.examples import PROMPT, REPLY, Example
from drafthead.train.data.excerpts import WHOLE_EXAMPLES, Excerpts
from drafthead.train.data.shards import as_dataset
from drafthead.train.objectives import build_objective
from drafthead.train.planning.long_contexts import excerpts_for
from drafthead.train.planning.plan import make_plan
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.teacher.engine_model import EngineModel
from drafthead.train.teacher.features import DiskStore, FeatureCache, MemoryStore
from drafthead.train.teacher.transformers_model import TeacherModel

CPU = torch.device("cpu")
TWO_TURNS = [PROMPT] * 200 + [REPLY] * 10 + [PROMPT] * 90 + [REPLY] * 7


@pytest.fixture(scope="module")
def long_target(tmp_path_factory):
    return make_target(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


def plan_for(target, folder, **settings):
    return make_plan(load_recipe(None, quick_recipe(target, folder / "run", **settings)))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("eagle3", {"num_layers": 2}), ("dspark", {"layer_types": ["sliding_attention"] * 2, "window_from_anchor": True})],
)
def test_an_excerpt_has_the_loss_and_gradient_of_the_whole_example(long_target, kind, settings):
    """The whole example gets the excerpt's marks, so that both learn the same tokens."""
    recipe, head = load_recipe(None, {"target": long_target}), make_head(kind, sliding_window=6, **settings)
    teacher = TeacherModel.load(ModelSource(long_target), torch.float64, CPU)
    objective = build_objective(head.double().requires_grad_(), teacher, recipe.train)
    excerpts, tokens = excerpts_for(head.config, recipe, False), random_prompts(1, 307, 307)[0]
    positions, marks = excerpts.for_step(TWO_TURNS, 0)
    assert marks.count(REPLY) == 17 and marks.count(PROMPT) == len(marks) // 2 - 8 and len(marks) < 90
    same_marks = np.zeros(307, int)
    same_marks[positions] = marks
    results = []
    for own_marks, own_excerpts in ((TWO_TURNS, excerpts), (same_marks.tolist(), WHOLE_EXAMPLES)):
        dataset, features = as_dataset([Example(tokens, own_marks)]), FeatureCache(teacher, head.config.taps)
        batch = Batches(dataset, features, 1, 1, 0, excerpts=own_excerpts).load([0])
        loss = objective(batch, objective.token_weights(batch.marks).sum((1, 2)))[0]
        results.append((loss, torch.autograd.grad(loss, list(head.parameters()))))
    assert_close(*results, atol=1e-5, rtol=1e-4)  # the rotary table is float32


def test_the_steps_cover_a_reply_that_is_too_long_for_one():
    excerpts, marks, learned = Excerpts(100), [PROMPT] * 1000 + [REPLY] * 5000, set()
    for seed in range(3):
        positions, own = excerpts.for_step(marks, seed)
        assert len(positions) <= 2048
        learned |= set(positions[np.array(own) == REPLY])
    assert learned == set(range(1000, 6000))


@pytest.mark.parametrize("family", ["llama", "gemma2", pytest.param("qwen3_5_text", marks=pytest.mark.extended)])
def test_the_target_reads_the_whole_text_in_chunks(target, tmp_path, monkeypatch, family):
    for module in ("engine_model", "transformers_model"):
        monkeypatch.setattr(f"drafthead.train.teacher.{module}.INFERENCE_TOKENS", 16)
    target = target if family == "llama" else make_family(tmp_path, family)
    text, positions = random_prompts(1, 60, 60)[0], np.r_[12:20, 45:58]
    engine = EngineModel(load_recipe(None, {"target": target}), CPU, 64)
    for backend in (engine, TeacherModel.load(ModelSource(target), torch.float32, CPU)):
        whole, atol = backend.compute_features([text], [1, FINAL])[0], 0 if backend is engine else 1e-4
        assert_close(backend.compute_excerpt(text, [1, FINAL], positions), whole[positions], atol=atol, rtol=0)


def test_the_cache_holds_only_excerpts(long_target, tmp_path):
    text, excerpts = random_prompts(1, 307, 307)[0], Excerpts(8)
    dataset, positions = as_dataset([Example(text, TWO_TURNS)]), excerpts.positions(TWO_TURNS)
    engine = EngineModel(load_recipe(None, {"target": long_target}), CPU, 512)
    teacher = TeacherModel.load(ModelSource(long_target), torch.float32, CPU)
    for backend, store in ((engine, DiskStore(tmp_path, 2**20)), (teacher, MemoryStore(2**20))):
        cache, whole = FeatureCache(backend, [1], store), backend.compute_features([text], [1, FINAL])[0]
        cache.put_ending(30, text, whole)  # as generation does, which leaves the first reply out
        assert cache.holds(text, positions[-23:]) and not cache.holds(text, positions)
        cache.fill(dataset, excerpts)
        assert 2**20 - store.room <= (30 + len(positions)) * whole[0].nbytes
        cache.backend = None
        assert_close(cache.features_of([text], [positions[5:-1]]).final[0], whole[positions[5:-1], 40:])


@pytest.mark.slow
def test_long_records_are_kept_by_default_and_cost_the_head_only_its_window(long_target, tmp_path):
    store = RecordStore(tmp_path / "records", 10**7, ModelSource(long_target))
    for number in range(3):
        store.append(record_line(number, prompt_tokens=2100 + 200 * number))
    settings = {"data": str(tmp_path / "records"), "max_steps": 2, "head.sliding_window": 16, "head.num_layers": 2}
    shapes, load = [], Batches.load

    def recording(*args):
        shapes.append((batch := load(*args)).features.shape[1])
        return batch

    with mock.patch.object(Batches, "load", recording):
        run = train(**quick_recipe(long_target, tmp_path / "run", **settings))
    assert set(shapes) == {2 * (2 * 16 + 4) + 4}
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["data.max_length"] == 4096
    assert run.report.passed and load_head(run.head_path).config.num_layers == 2


@pytest.mark.parametrize(
    ("turns", "settings", "limit"),
    [
        ([9], {}, 2048),
        ([2040], {}, 4096),
        ([9, 3000], {}, 4096),
        ([9, 3000], {"data.regenerate": False}, 4096),
        ([9, 3000], {"data.max_length": 2048}, 2048),
        ([9, 3000], {"head.sliding_window": None}, 2048),
    ],
    ids=str,
)
def test_the_limit_on_length_rises_only_if_a_row_needs_it(long_target, tmp_path, turns, settings, limit):
    pairs = [({"role": "user", "content": "a" * size}, {"role": "assistant", "content": "b"}) for size in turns]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": [each for pair in pairs for each in pair]}))
    plan = plan_for(long_target, tmp_path, data=str(tmp_path / "rows.jsonl"), **settings)
    assert (plan.max_length, plan.recipe.data.max_length, plan.longest_example) == (limit, limit, min(limit, 2064))


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "dflash"])
def test_the_automatic_window_is_shorter_than_the_examples(target, tmp_path, kind):
    plan = plan_for(target, tmp_path, head_type=kind)
    windows = [plan.for_lengths(np.array([size] * 9 + [9000])).head_config.context_tokens for size in (20, 190, 4000)]
    assert windows == [32, 128, 512]
    assert not any(mask.causal for mask in getattr(plan.head_config, "layer_masks", ()))


@pytest.mark.parametrize(
    ("own", "given", "window"), [(None, "auto", 128), (700, "auto", 700), (700, 9, 9), (700, None, None)]
)
def test_a_warm_start_keeps_its_window_unless_another_is_given(target, tmp_path, own, given, window):
    save_head(make_head(sliding_window=own), tmp_path / "head")
    plan = plan_for(target, tmp_path, **{"head.init_from": str(tmp_path / "head"), "head.sliding_window": given})
    assert plan.for_lengths(np.array([190])).head_config.sliding_window == window


@pytest.mark.parametrize("window", [0, -4, "wide", True, 1.5])
def test_a_bad_window_is_refused_with_the_choices(window):
    with pytest.raises(UserError, match=r"head\.sliding_window cannot be .*auto, or null"):
        load_recipe(None, {"target": "any", "head.sliding_window": window})
