"""Training for and serving each family, and refusing the families that the engine cannot run."""

import pytest
import torch
from families import FAMILIES, FUSED, LOCAL_EXPERTS, MULTIMODAL, make_family
from rigs import Oracle, assert_same, engine, executor_of, poison, target_of, threads
from tiny import make_head, quick_recipe, random_prompts

from drafthead.base.errors import UnservableError
from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError
from drafthead.serve import SamplingParams, evaluate
from drafthead.serve.evaluation import cli
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions
from drafthead.serve.shape import PLAIN
from drafthead.serve.targets.general.target import GeneralTarget
from drafthead.serve.targets.weights import WeightLoader
from drafthead.train import train

PARAMS = [SamplingParams(temperature=0, seed=seed, max_tokens=20, ignore_eos=True, logprobs=1) for seed in range(5)]
PRESSURE = {"num_speculative_tokens": 3, "tree_nodes": 5, "kv_cache_tokens": 72, "max_num_batched_tokens": 7}


def assert_transformers_agrees(source, prompts, results):
    model = source.load_transformers(torch.float32)
    for prompt, result in zip(prompts, results, strict=True):
        logits = model(torch.tensor([prompt + result.token_ids]), use_cache=False).logits
        best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert result.token_ids == best.indices.tolist()
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(best.values.tolist(), abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FUSED, *FAMILIES, *MULTIMODAL])
def test_a_family_trains_and_serves_with_equal_bits(tmp_path, caplog, family):
    target = make_family(tmp_path / "target", family)
    run = train(**quick_recipe(target, tmp_path / "run", num_samples=8, max_steps=2))
    assert run.report.passed
    models = Models(target, run.head_path, None, EngineOptions(device="cpu"))
    prompts = random_prompts(5, 9, 20)
    prompts[3:] = [prompts[0] + prompt[:3] for prompt in prompts[3:]]
    plain = engine(models, num_speculative_tokens=0, enable_prefix_caching=False)
    expected = [plain.generate([prompt], params)[0] for prompt, params in zip(prompts, PARAMS)]
    assert_transformers_agrees(models.source, prompts, expected)
    assert plain.exact
    assert "warning" not in caplog.text  # for example, that the head does not match its probe

    oracle = Oracle([prompt + result.token_ids for prompt, result in zip(prompts, expected)], wrong_at=2)
    is_hybrid = models.target.recurrent_shape is not None
    assert ("prefix caching is off" in caplog.text) == is_hybrid
    for drafter in (None, oracle):  # the head with lookup, and then a drafter that is mostly right
        fast = poison(engine(models, drafter=drafter, lookup=not drafter, **PRESSURE))
        with threads(2 if drafter else 1):
            results = fast.generate(prompts, PARAMS)
        assert_same(results, expected, tolerance=0)
        assert fast.stats.preemptions
        assert any(result.cached_tokens for result in results) != is_hybrid
    assert fast.stats.mean_acceptance_length > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama4_text", LOCAL_EXPERTS | {"head_dim": 12, "intermediate_size_mlp": 56}),  # its own get_decoder()
        ("minicpm3", {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}),  # scales the final state
    ],
)
def test_families_with_an_unusual_decoder_or_output_layer_are_served(tmp_path, family, changes):
    target, prompts = make_family(tmp_path, family, **changes), random_prompts(2, 9, 20)
    results = engine(target, dtype="float32").generate(prompts, PARAMS[0])
    assert_transformers_agrees(ModelSource(target), prompts, results)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-4), ("bfloat16", 0.3)])
def test_the_reference_kernels_serve_a_family_too(tmp_path, family, dtype, tolerance):
    target, prompts = make_family(tmp_path, family), random_prompts(2, 9, 20)
    reference = engine(target, make_head(), dtype=dtype, kernels="reference", **PRESSURE)
    compiled = engine(target, make_head(), dtype="float32", **PRESSURE)
    found, expected = (each.generate(prompts, PARAMS[0]) for each in (reference, compiled))
    assert not reference.exact
    assert found[0].logprobs[0].logprob == pytest.approx(expected[0].logprobs[0].logprob, abs=tolerance)
    assert dtype == "bfloat16" or [each.token_ids for each in found] == [each.token_ids for each in expected]


@pytest.mark.slow
def test_a_llama_gives_the_same_tokens_by_either_route(target):
    prompts = random_prompts(3)
    general = engine(target, dtype="float32", model_impl="transformers")
    assert isinstance(target_of(general), GeneralTarget)
    assert_same(general.generate(prompts, PARAMS[0]), engine(target).generate(prompts, PARAMS[0]), tolerance=1e-4)


@pytest.mark.slow
def test_any_family_can_be_the_draft_model_except_a_hybrid(target, tmp_path):
    prompts, settings = random_prompts(2), {"dtype": "float32", "num_speculative_tokens": 2}
    drafted = engine(target, draft_model=make_family(tmp_path / "a", "gemma3_text"), **settings)
    assert_same(drafted.generate(prompts, PARAMS[0]), engine(target).generate(prompts, PARAMS[0]), tolerance=1e-4)
    with pytest.raises(UserError, match="has recurrent layers"):
        engine(target, draft_model=make_family(tmp_path / "b", "qwen3_next"))


def patch_mlp(monkeypatch, change):
    """Make OLMo's second MLP pass its output [sequences, tokens, H] through `change`."""
    from transformers.models.olmo.modeling_olmo import OlmoDecoderLayer

    build = OlmoDecoderLayer.__init__

    def build_changed(layer, config, index):
        build(layer, config, index)
        if index == 1:
            layer.mlp.register_forward_hook(lambda _, __, output: change(output))

    monkeypatch.setattr(OlmoDecoderLayer, "__init__", build_changed)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layer_that_mixes_tokens_outside_attention_is_reported(tmp_path, monkeypatch, dtype):
    patch_mlp(monkeypatch, lambda output: output.cumsum(1))
    with pytest.raises(UnservableError, match=r"layer 1 \(OlmoAttention, OlmoMLP\) differs from transformers"):
        engine(make_family(tmp_path, "olmo"), dtype=dtype)


def test_arithmetic_that_stays_in_pytorch_clears_exact(tmp_path, monkeypatch, caplog):
    patch_mlp(monkeypatch, lambda output: output - output.std(-1, keepdim=True))
    assert not engine(make_family(tmp_path, "olmo"), dtype="float32").exact
    assert "runs std in PyTorch, so equal bits are not promised" in caplog.text


def test_a_family_that_reads_its_tensors_is_not_replayed(tmp_path, monkeypatch, caplog):
    patch_mlp(monkeypatch, lambda output: output * 2 if output.max() > 1e9 else output)
    assert not executor_of(engine(make_family(tmp_path, "olmo"), dtype="float32")).graphs
    assert "rounds run eagerly" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["known from its config", "shown by the check"])
def test_a_refused_family_still_trains_and_is_scored(tmp_path, monkeypatch, capsys, fault):
    if fault == "known from its config":
        target = make_family(tmp_path / "target", "lfm2", layer_types=["full_attention", "conv", "conv"])
    else:
        patch_mlp(monkeypatch, lambda output: output.cumsum(1))
        target = make_family(tmp_path / "target", "olmo")
    for refused in (engine, evaluate):
        with pytest.raises(UnservableError, match="layer 1"):
            refused(target)
    run = train(**quick_recipe(target, tmp_path / "run", num_samples=8, max_steps=2))
    assert (run.report.teacher_forced, run.report.passed) == (True, False)
    assert cli.run([str(run.head_path), "--num-prompts=1", "--max-tokens=5"]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Mean acceptance length", "layer 1", "Acceptance is teacher-forced"))


@pytest.mark.slow
@pytest.mark.parametrize("head_type", ["eagle3", "eagle", "medusa"])
def test_teacher_forced_acceptance_is_the_engines(target, trained, monkeypatch, head_type):
    arguments = (target, trained(head_type).head_path, random_prompts(4), 30)
    served = evaluate(*arguments, device="cpu", dtype="float64", lookup=False, num_speculative_tokens=3)

    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(WeightLoader, "load", too_large)
    forced = evaluate(*arguments, device="cpu", dtype="float64")
    assert forced.teacher_forced
    assert "does not fit on cpu" in forced.problems[0]
    assert forced.mean_acceptance_length > 1.2
    assert forced.acceptance_by_position == served.acceptance_by_position


def test_a_multimodal_checkpoint_refuses_images(tmp_path):
    target = make_family(tmp_path / "target", "gemma3")
    assert ModelSource(target).config.vision_config
    with pytest.raises(UserError, match="image"):
        engine(target).chat([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}])


def test_rounds_are_timed_on_different_tokens(tmp_path):
    """Otherwise all rows would choose the same experts, and `auto` would conclude that trees are cheap."""
    executor, seen = executor_of(engine(make_family(tmp_path, "mixtral"), dtype="float32", enforce_eager=True)), []
    executor.runner.run_round = lambda batch, _: seen.append(set(batch.roots.tolist()))
    executor.time_round(8, PLAIN)
    assert {len(roots) for roots in seen} == {8}
