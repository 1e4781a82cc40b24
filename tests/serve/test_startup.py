"""The start-up checks keep a faulty kernel or graph from affecting the output."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from families import make_family
from rigs import assert_same, engine, executor_of
from tiny import make_head, random_prompts

from drafthead.kernels import backends
from drafthead.kernels.rows import TreeRows
from drafthead.serve import SamplingParams, evaluate
from drafthead.serve.execution import graphs
from drafthead.serve.execution.kernel_check import CHUNK_ROWS, Verdict, check_target
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions

GPU = torch.cuda.is_available()
FAST = {"dtype": "float32", "device": "cuda" if GPU else "cpu", "num_speculative_tokens": 3, "tree_nodes": 6}
PROMPTS, PARAMS = random_prompts(3), SamplingParams(temperature=0.5, seed=1, max_tokens=12, logprobs=1)


@pytest.fixture
def start(target, monkeypatch):
    """Return a function that starts an engine with faulty kernels and checks the engine's output.

    Each keyword names a kernel, which is replaced by `fault(kernel, *arguments)`.
    """

    def run(**faults):
        correct = backends.triton_kernels() if GPU else backends.c_kernels()
        planted = {
            name: lambda *args, name=name, **options: faults[name](getattr(correct, name), *args, **options)
            for name in faults
        }
        faulty = replace(correct, fuse_layers=None, **planted)
        with monkeypatch.context() as patch:
            patch.setattr("drafthead.serve.loading.kernels_for", lambda *_: faulty)
            fast = engine(target, make_head(), **FAST)
        assert_same(fast.generate(PROMPTS, PARAMS), engine(target).generate(PROMPTS, PARAMS), tolerance=1e-4)
        return fast

    return run


def kernels_of(fast):
    return executor_of(fast).runner.kernels.name


def crash(*_, **__):
    raise RuntimeError("out of resource: shared memory")


def crashing(linear):
    return mock.Mock(wraps=linear, side_effect=crash, outputs=linear.outputs, bias=linear.bias)


def test_correct_kernels_pass_without_a_warning(start, caplog):
    fast = start()
    assert (fast.exact, caplog.text) == (True, "")
    assert executor_of(fast).graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        ({"swiglu": crash}, "kernel swiglu failed (out of resource"),
        ({"swiglu": lambda kernel, x: kernel(x) * 1.01}, "kernel swiglu differs from the reference kernel by 0.01"),
        ({"pack_linear": lambda kernel, *args, **options: crashing(kernel(*args, **options))}, "kernel matmul failed"),
        ({"sample": lambda kernel, *args: kernel(*args) // 2}, "kernel sample differs"),
        ({"move_slots": lambda *_: None}, "kernel move_slots differs"),
        ({"penalize": lambda *_: None}, "kernel penalize differs"),
        ({"plan_attention": lambda kernel, rows: kernel(replace(rows, tables=rows.tables * 0))}, "tree attention"),
        ({"swiglu": lambda kernel, x: kernel(x) * (2 if len(x) == 1 else 1)}, "logits differ from plain decoding's"),
        ({"add_norm": lambda kernel, x, *a: crash() if len(x) == 7 else kernel(x, *a)}, "failed while warming up"),
    ],
)
def test_a_faulty_kernel_falls_back_to_the_reference_kernels(start, caplog, fault, logged):
    fast = start(**fault)
    assert (kernels_of(fast), fast.exact) == ("reference", False)
    assert logged in caplog.text
    assert "Running the slower PyTorch kernels" in caplog.text


def test_kernels_that_differ_only_in_the_last_bits_are_kept_but_not_exact(start, caplog):
    def nudged(plan, rows):
        attend = plan(rows)
        is_tree = isinstance(rows, TreeRows) and rows.ancestors.shape[1] > 1
        return lambda *args: attend(*args) * (1 + 1e-6 * is_tree)

    fast = start(plan_attention=nudged)
    assert kernels_of(fast) != "reference"
    assert not fast.exact
    assert "a tree's logits differ from plain decoding's" in caplog.text
    assert "drafting may change a token" in caplog.text


@pytest.mark.parametrize(("factor", "kept"), [(1 + 1e-6, True), (2, False)])
@pytest.mark.parametrize("kernel", ["the matmul", "prefill attention"])
def test_the_check_covers_sizes_between_decoding_and_prefill(start, monkeypatch, caplog, kernel, factor, kept):
    def faulty(function):
        return lambda x, *args: function(x, *args) * (factor if len(x) == 11 else 1)

    def pack(correct, *args, **options):
        linear = correct(*args, **options)
        return mock.Mock(wraps=linear, side_effect=faulty(linear), outputs=linear.outputs, bias=linear.bias)

    monkeypatch.setitem(CHUNK_ROWS, FAST["device"], (11,))
    monkeypatch.setattr("drafthead.serve.execution.kernel_check.LONG_PREFILL", 200)
    monkeypatch.setattr("drafthead.serve.execution.executor.capture_for", lambda device: None)
    faults = {"pack_linear": pack} if kernel == "the matmul" else {"plan_attention": lambda f, rows: faulty(f(rows))}
    fast = start(**faults)
    assert (kernels_of(fast) != "reference", fast.exact) == (kept, False)
    assert f"{kernel} gives results in chunks of 11 rows that differ" in caplog.text


def stale(function):
    result = function()
    return lambda: result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capture", "logged"),
    [(crash, "could not be captured (out of"), (lambda _: crash, "could not be replayed"), (stale, "result differs")],
)
def test_faulty_graphs_fall_back_to_eager_rounds(start, monkeypatch, caplog, capture, logged):
    monkeypatch.setattr("drafthead.serve.execution.executor.capture_for", lambda device: capture)
    fast = start()
    assert (fast.exact, executor_of(fast).graphs) == (True, {})
    assert logged in caplog.text


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    assert graphs.CudaCapture(torch.device("cuda"))(graphs.gc.isenabled)() is False
    assert graphs.gc.isenabled()


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="every engine on a GPU runs it")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3_5_moe_text", marks=pytest.mark.extended)])
def test_triton_kernels_pass_the_check_in_the_interpreter(tmp_path, family):
    pytest.importorskip("triton")
    with (
        mock.patch("drafthead.serve.loading.kernels_for", lambda *_: backends.triton_kernels()),
        mock.patch("drafthead.serve.loading.check_target", return_value=Verdict()) as spy,
    ):
        layers = ["full_attention"] if family == "qwen3" else ["linear_attention", "full_attention"]
        target = make_family(tmp_path, family, num_hidden_layers=len(layers), layer_types=layers)
        _ = Models(target, None, None, EngineOptions()).target
    loaded = spy.call_args.args[0]
    assert check_target(loaded, kernels_are_exact=True).fault is None  # NumPy's matmul does not promise equal bits


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "dtype"), [("reference", "float32"), ("auto", "float16")])
def test_an_inexact_engine_says_so_if_it_drafts(target, caplog, kernels, dtype):
    assert not engine(target, kernels=kernels, dtype=dtype).exact
    assert not caplog.text
    report = evaluate(target, None, ["Hi"], 4, kernels=kernels, dtype=dtype, device="cpu")
    assert caplog.text.count("equal bits are not promised") == 1
    assert (report.settings["kernels"], report.settings["exact"]) == ("reference", False)


def test_a_cpu_records_only_the_rounds_that_are_common(target):
    fast = engine(target, dtype="float32", num_speculative_tokens=0)

    def recorded_after(tokens):
        fast.generate(["a", "b"], SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
        return {layout.requests for layout in executor_of(fast).graphs if not layout.penalties}

    assert recorded_after(12) == {1}
    assert recorded_after(1) == {1, 2}
