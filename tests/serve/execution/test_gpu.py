"""The engine on the Triton kernels and through graphs. These tests need only torch, Triton, transformers and pytest."""

import pytest
import torch
from rigs import Oracle, assert_same, engine, executor_of, poison
from tiny import make_head, make_target, random_prompts
from torch.utils._python_dispatch import TorchDispatchMode

from drafthead.kernels.backends import triton_kernels
from drafthead.serve import SamplingParams, evaluate
from drafthead.serve.execution.executor import Executor
from drafthead.serve.execution.kernel_check import Verdict

pytest.importorskip("triton")
DRAFTERS = ["oracle", "lookup", "eagle3", "eagle", "medusa", "dflash", "dspark", "model"]
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "block_size": 16}


def workload(count, longest, max_tokens):
    prompts = random_prompts(count, 1, longest)
    prompts[-1] = prompts[0] + prompts[-1][:3]
    settings = [
        {"temperature": 0},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"temperature": 0, "presence_penalty": 0.5},
    ]
    return prompts, [
        SamplingParams(seed=i, max_tokens=max_tokens - i % 7, logprobs=2, **settings[i % 3]) for i in range(count)
    ]


def drafting(kind, target, prompts, expected, device):
    arguments = {"num_speculative_tokens": 3, "tree_nodes": 7, "lookup": True}
    if kind == "oracle":
        return arguments | {"drafter": Oracle([p + r.token_ids for p, r in zip(prompts, expected)], device=device)}
    return arguments | (
        {"draft_model": target} if kind == "model" else {} if kind == "lookup" else {"head": make_head(kind)}
    )


@pytest.fixture(scope="module")
def plain_on_gpu(tmp_path_factory):
    target = make_target(tmp_path_factory.mktemp("long"), max_position_embeddings=1024)
    prompts, params = workload(40, 600, 40)
    plain = engine(target, **ON_GPU, enforce_eager=True, enable_prefix_caching=False)
    return target, prompts, params, [plain.generate([prompt], each)[0] for prompt, each in zip(prompts, params)]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize("eager", [True, False], ids=["eager", "graph"])
def test_bf16_logits_have_the_same_bits(plain_on_gpu, kind, eager):
    target, prompts, params, expected = plain_on_gpu
    options = drafting(kind, target, prompts, expected, "cuda") | ON_GPU
    fast = poison(engine(target, **options, enforce_eager=eager, max_num_batched_tokens=301, kv_cache_tokens=6000))
    assert fast.generate(prompts, params) == expected  # logprobs compare exactly
    if kind in ("oracle", "model"):
        assert fast.stats.acceptance_by_position[2] > 0.3
    assert eager or executor_of(fast).graphs


@pytest.mark.gpu
def test_preemption_and_prefix_hits_keep_the_bits(plain_on_gpu):
    target = plain_on_gpu[0]
    prompts, params = workload(40, 40, 100)
    expected = engine(target, **ON_GPU).generate(prompts, params)
    tight = engine(target, **drafting("oracle", target, prompts, expected, "cuda") | ON_GPU, kv_cache_tokens=900)
    assert tight.generate(prompts, params) == expected
    assert tight.generate(prompts[-2:], params[-2:]) == expected[-2:]
    assert tight.stats.preemptions


@pytest.mark.gpu
def test_defaults_agree_with_transformers_on_the_gpu(target):
    assert evaluate(target, make_head(), ["Hello", "Goodbye"], 24, dtype="float32", stress=True).passed
    sized = engine(target, make_head(), device="cuda", dtype="auto", kv_cache_tokens=None, lookup=True)
    assert len(sized.generate("Hello", SamplingParams(max_tokens=50, ignore_eos=True))[0].token_ids) == 50


class CaptureRules(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold: reading a value on the host, or a tensor made from host data."""

    inside_kernel = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else []
        masked = any(index is not None and index.dtype == torch.bool for index in indices)
        assert self.inside_kernel or not (
            masked or name in ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select")
        ), name
        return function(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the real thing")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "kind", ["oracle", "eagle3", *(pytest.param(kind, marks=pytest.mark.extended) for kind in ("medusa", "model"))]
)
def test_gpu_path_in_the_interpreter(tmp_path, monkeypatch, kind):
    """Run the Triton kernels, padded batches and static buffers, with a stand-in replay that runs the round again."""
    from triton.runtime.interpreter import GridExecutor

    target = make_target(tmp_path, "qwen3", num_hidden_layers=2 if kind == "eagle3" else 1)
    prompts, params = workload(3, 6, 5)
    expected = engine(target).generate(prompts, params)
    rules, launch = CaptureRules(), GridExecutor.__call__

    def exempt_launch(*args, **options):
        rules.inside_kernel = True
        launch(*args, **options)
        rules.inside_kernel = False

    def capture(function):
        with rules:
            function()
        return function

    monkeypatch.setattr(GridExecutor, "__call__", exempt_launch)
    monkeypatch.setattr("drafthead.serve.loading.kernels_for", lambda *_: triton_kernels())
    monkeypatch.setattr("drafthead.serve.execution.executor.capture_for", lambda device: capture)
    monkeypatch.setattr(Executor, "pads", True)
    # The start-up checks have tests of their own, and are slow here.
    monkeypatch.setattr("drafthead.serve.loading.check_target", lambda *_: Verdict())
    monkeypatch.setattr("drafthead.serve.startup.check_graphs", lambda executor: None)
    monkeypatch.setattr("drafthead.serve.startup.all_layouts", lambda executor: [])
    options = drafting(kind, target, prompts, expected, "cpu") | {"num_speculative_tokens": 2, "tree_nodes": 3}
    fast = poison(engine(target, **options, dtype="float32", block_size=16))
    assert_same(fast.generate(prompts, params), expected, tolerance=1e-4)
    assert 4 in {layout.requests for layout in executor_of(fast).graphs}
    assert kind not in ("oracle", "model") or fast.stats.acceptance_by_position[1] > 0
