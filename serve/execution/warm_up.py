"""What runs once before any request: warming up the kernels, sizing the KV cache and checking the graphs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from ...base.errors import UserError, first_line
from ...base.hardware import free_memory, peak_memory
from ..options import EngineOptions
from ..params import SamplingParams
from ..shape import MAX_ROWS
from .executor import Executor, padded_size
from .inputs import Layout, RequestSettings
from .logprobs import LOGPROB_ROWS
from .prefill import PrefillLayout
from .records import PrefillChunk, RoundInput
from .runner import RoundTensors

logger = logging.getLogger(__name__)
FRAGMENTATION = 1.25  # an allocator holds more than its tensors' peak
CPU_SHARE = 0.25  # the share of free memory for the KV cache on a CPU, where memory is only taken once it is written
SMALLEST_POOL = 256
USUAL_CPU_NODES = 8
INEXACT_TOLERANCE = 0.05  # the relative error that padding may cause in an engine that does not promise equal bits


def all_layouts(executor: Executor) -> list[Layout]:
    """Return every layout that a GPU will replay, largest first, so that later graphs fit in earlier ones' memory."""
    sizes = {padded_size(requests, executor.max_requests) for requests in range(1, executor.max_requests + 1)}
    layouts = [Layout(size, shape, True) for size in sizes for shape in executor.shapes]
    allowed = [layout for layout in layouts if layout.requests * layout.shape.nodes <= MAX_ROWS]
    return sorted(allowed, key=lambda layout: (layout.requests * layout.shape.nodes, layout), reverse=True)


def single_request_layouts(executor: Executor) -> list[Layout]:
    """Return the layouts that a CPU records at start-up. It records others once they have proved common."""
    return [Layout(1, shape, False) for shape in executor.shapes if shape.nodes <= USUAL_CPU_NODES]


def warm_up(executor: Executor, prefill_tokens: int) -> int:
    """Launch every kernel variant that traffic can reach, on the scratch page. Return the working memory in bytes.

    The graphs keep a memory pool as large as their largest round or prefill. Eager prefill and logprobs need memory
    besides that pool, but never both at once.
    """
    runner, prefiller, device = executor.runner, executor.prefiller, executor.device

    def run_round(layout: Layout) -> None:
        executor.inputs.write_padding(layout)
        executor.eager(layout)()

    def prefill(tokens: int) -> None:
        longest = min(tokens, runner.target.max_positions)
        counts = [min(longest, tokens - done) for done in range(0, tokens, longest)]
        executor.prefill([prefiller.padding(count) for count in counts])

    def padded_prefill(layout: PrefillLayout) -> None:
        prefiller.padded_pass(layout)()

    def logprobs(rows: int) -> None:
        tokens = torch.zeros(rows, dtype=torch.long, device=device)
        runner.logprobs(runner.target.embed(tokens), tokens)

    captured = [functools.partial(run_round, layout) for layout in all_layouts(executor)]
    if executor.pads:
        captured += [functools.partial(padded_prefill, layout) for layout in prefiller.layouts(prefill_tokens)]
    others = [functools.partial(prefill, tokens) for tokens in _doublings(prefill_tokens)]
    others += [functools.partial(logprobs, rows) for rows in _doublings(LOGPROB_ROWS)]
    peaks = [max(peak_memory(device, work) for work in group) for group in (captured, others)]
    return int(FRAGMENTATION * sum(peaks))


def _doublings(largest: int) -> list[int]:
    """Return `largest` and the powers of two up to it, which are the sizes at which kernels change their tiles."""
    return [largest, *(2**power for power in range(largest.bit_length()))]


def measure_capacity(executor: Executor, options: EngineOptions, max_model_len: int, working_memory: int) -> int:
    """Return how many tokens of KV fit in memory. The executor's cache must hold only the scratch page."""
    device, token_bytes = executor.device, executor.cache.nbytes // executor.page_size
    free = free_memory(device, options.gpu_memory_utilization)
    budget = int(free * CPU_SHARE) if device.type == "cpu" else free - working_memory
    overhead = executor.lookahead + 2 * executor.page_size  # the scratch page, and rounding up to a page
    fitting = budget // token_bytes
    if executor.most_window_pages is not None:  # beyond those pages, only the target's KV grows
        window_bytes = (executor.most_window_pages + 1) * executor.cache.drafter.nbytes
        fitting = max(fitting, (budget - window_bytes) // (executor.cache.target.nbytes // executor.page_size))
    capacity = min(fitting - overhead, options.max_num_seqs * max_model_len)
    if capacity < min(max_model_len, SMALLEST_POOL):
        raise UserError(
            f"no memory is left on {device} for the KV cache. Free some, or use a smaller model or dtype. When serving "
            "on a GPU, you can also raise --gpu-memory-utilization."
            + (
                " A hybrid model also keeps a recurrent state per request, so lower --max-num-seqs."
                if executor.cache.state
                else ""
            )
        )
    if capacity < max_model_len:
        logger.warning("warning: free memory holds %d tokens of KV, so longer requests will be refused.", capacity)
    return capacity


def capture_prefills(executor: Executor, prefill_tokens: int, exact: bool) -> None:
    """Capture the graphs of padded prefills, and drop them again unless they agree with eager, unpadded prefill.

    This writes to the first pages, so it must run before any request.
    """
    prefiller, capture = executor.prefiller, executor.capture
    if capture is None:
        return
    layout = Layout(1, executor.shapes[0], True)

    def states_after_prefill(root: int) -> Tensor:
        return _run_sample_round(executor, layout, executor.eager(layout), root)[0].float()

    def agrees() -> bool:
        """Try the smallest graph that has been captured so far."""
        error = (states_after_prefill(root=2) - expected).norm()
        states_after_prefill(root=1)
        return bool(error <= (0 if exact else INEXACT_TOLERANCE * expected.norm()))

    expected = states_after_prefill(root=2)
    states_after_prefill(root=1)  # this overwrites the KV, so that a graph which does nothing is noticed
    largest, *others = prefiller.layouts(prefill_tokens)
    try:
        for group in ([largest], others):
            prefiller.graphs |= {each: capture(prefiller.padded_pass(each)) for each in group}
            if not agrees():
                break
        else:
            return
        cause = "a prefill graph's result differs from eager execution's"
    except Exception as failure:  # a driver can raise anything
        cause = f"a prefill graph could not be captured or replayed ({first_line(failure)})"
    logger.warning("warning: %s. Prefill runs eagerly, which is slower.", cause)
    prefiller.graphs.clear()
    executor.queue.clear()


def check_graphs(executor: Executor) -> None:
    """Check that a replay on new inputs equals eager execution, and make the executor run eagerly if it does not.

    This tries the smallest and the largest shape. It writes to the first pages, so it must run before any request.
    """
    for shape in {executor.shapes[0], executor.shapes[-1]}:
        layout = Layout(1, shape, executor.pads)
        expected = _run_sample_round(
            executor, layout, executor.eager(layout), root=2
        )  # no graph is to blame for an error here
        executor.prepare(layout)
        if layout not in executor.graphs:
            continue
        try:
            _run_sample_round(executor, layout, executor.graphs[layout], root=1)
            found = _run_sample_round(executor, layout, executor.graphs[layout], root=2)
        except Exception as error:  # a driver can raise anything
            return executor.stop_replaying(f"a graph could not be replayed ({first_line(error)})")
        if not all(map(torch.equal, found, expected)):
            return executor.stop_replaying("a graph's result differs from eager execution's")


def _run_sample_round(executor: Executor, layout: Layout, run: Callable[[], RoundTensors], root: int) -> list[Tensor]:
    root %= executor.runner.target.vocab_size
    pages = list(range(1, 1 + -(-(1 + executor.lookahead) // executor.page_size)))
    settings = RequestSettings.of(SamplingParams(temperature=0.7).resolved({}), seed=root)
    executor.prefill([PrefillChunk(0, pages, 0, [root, root])])
    executor.inputs.write(layout, RoundInput(layout.shape, [0], [1], [root], [0], [pages]), [settings])
    tensors = run()
    return [tensors.hidden.nan_to_num(0), *(tensor.clone() for tensor in vars(tensors.accepted).values())]
