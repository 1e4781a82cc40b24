"""Padded prefill graphs and the GPU's queue. The CPU's replay stands in for CUDA graphs, and bakes in as much."""

from unittest import mock

import pytest
import torch
from families import make_family
from rigs import engine, executor_of, force_shapes, poison
from tiny import make_head, random_prompts

from drafthead.kernels.backends import activated
from drafthead.serve import SamplingParams
from drafthead.serve.execution.device_queue import CudaQueue
from drafthead.serve.execution.warm_up import capture_prefills
from drafthead.serve.shape import PLAIN

BUDGET = 64
PROMPTS = [*random_prompts(18, 2, 3), *random_prompts(4, 10, 90)]  # the first prefill has more chunks than a graph
PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=1)


def with_prefill_graphs(fast):
    with torch.no_grad(), activated(torch.device("cpu")):
        capture_prefills(executor_of(fast), BUDGET, exact=True)
    return fast


@pytest.mark.parametrize(
    "kind", ["eagle3", "window", "medusa", "dflash", "model", pytest.param("hybrid", marks=pytest.mark.slow)]
)
def test_padding_changes_no_reply_and_no_draft(target, tmp_path, kind):
    if kind == "hybrid":
        target = make_family(tmp_path, "qwen3_5_text")
    drafter = {"draft_model": target} if kind == "model" else {}
    if kind not in ("model", "hybrid"):
        drafter["head"] = make_head(sliding_window=6, num_layers=2) if kind == "window" else make_head(kind)
    engines = [
        poison(engine(target, **drafter, dtype="float32", num_speculative_tokens=2, max_num_batched_tokens=BUDGET))
        for _ in range(2)
    ]
    eager, padded = engines[0], with_prefill_graphs(engines[1])
    prefiller = executor_of(padded).prefiller
    assert {layout.rows for layout in prefiller.graphs} == {16, 32, 64}
    prefiller.run_eagerly, drafts = None, []
    for each in engines:
        force_shapes(each, [PLAIN, each.shapes[0]])  # a smaller model has to catch up after each plain round
        executor_of(each).capture = None
        executor_of(each).graphs.clear()
        runner = executor_of(each).runner
        drafts.append([])

        def score(batch, tree, cache, seen=drafts[-1], real=runner.score):
            seen.append(tree.tokens.tolist())
            return real(batch, tree, cache)

        runner.score = score
    assert padded.generate(PROMPTS, PARAMS) == eager.generate(PROMPTS, PARAMS)
    assert drafts[0] == drafts[1]


def crash(function):
    raise RuntimeError("out of order")


@pytest.mark.parametrize(("capture", "logged"), [(crash, "(out of order)"), (lambda _: lambda: None, "result differs")])
def test_faulty_graphs_leave_prefill_eager(target, caplog, capture, logged):
    fast = engine(target, dtype="float32")
    executor = executor_of(fast)
    real, executor.capture = executor.capture, capture
    with_prefill_graphs(fast)
    executor.capture = real
    assert logged in caplog.text
    assert executor.graphs and not executor.prefiller.graphs
    assert fast.generate(PROMPTS[-2:], PARAMS) == engine(target, dtype="float32").generate(PROMPTS[-2:], PARAMS)


def test_a_gpu_is_waited_for_only_when_a_result_is_read(monkeypatch):
    log = mock.Mock()
    log.start.elapsed_time.return_value = 2.0
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock(side_effect=[log.start, log.end]))
    task = CudaQueue().submit(log.work)
    assert [name for name, *_ in log.mock_calls] == ["start.record", "work", "end.record"]
    assert task.result() is log.work.return_value
    assert (log.end.synchronize.call_count, task.seconds) == (1, 0.002)
