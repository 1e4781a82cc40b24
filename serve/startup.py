"""Building the engine's loop from loaded models. On a GPU, nothing is compiled or captured after this."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import torch

from ..base.errors import UserError, first_line, is_out_of_memory
from ..base.hardware import release_memory
from ..kernels.backends import activated
from .drafting.feature_keeper import FeatureKeeper, KeepFeatures
from .drafting.grow import TreeDrafter
from .drafting.lookup.drafter import LookupDrafter
from .drafting.planner import DraftPlanner
from .drafting.protocol import Drafter
from .execution.executor import Executor
from .execution.runner import Runner
from .execution.warm_up import (
    all_layouts,
    capture_prefills,
    check_graphs,
    measure_capacity,
    single_request_layouts,
    warm_up,
)
from .loading import Models
from .options import EngineOptions
from .scheduling.loop import EngineLoop, OpenRequest
from .scheduling.pages import PagePool, WindowPages
from .scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)
CPU_PREFILL_BESIDE_REPLIES = 128  # tokens per step, which keep the cores busy and take about as long as ten rounds
GPU_PREFILL_BESIDE_REPLIES = 512  # these keep the tensor cores busy, and take about as long as two or three rounds

# An engine is given a function that makes its drafter, because the drafter is made again if the kernels are replaced.
MakeDrafter = Callable[[Models, EngineOptions], Drafter]


def model_drafter(models: Models, options: EngineOptions) -> Drafter:
    """Draft with the head or the draft model if there is one, and otherwise by lookup alone."""
    page_size, request_indices = options.block_size, options.max_num_seqs + 1  # padding has an index of its own
    model = models.draft_model(page_size, request_indices) if options.num_speculative_tokens != 0 else None
    return LookupDrafter() if model is None else TreeDrafter(model, models.target.kernels, page_size)


def lookup_only(models: Models, options: EngineOptions) -> Drafter:
    """Draft by lookup alone, even if `models` holds a head or a draft model. This gives a baseline."""
    return LookupDrafter()


def keeping_features(taps: Sequence[int], keep: KeepFeatures) -> MakeDrafter:
    """Draft by lookup alone, and pass each finished request's tokens and features to `keep`."""

    def make(models: Models, options: EngineOptions) -> Drafter:
        return FeatureKeeper(taps, models.source.text_config.hidden_size, options.block_size, keep)

    return make


def start_loop(
    models: Models, options: EngineOptions, make_drafter: MakeDrafter, lender: EngineLoop | None = None
) -> tuple[EngineLoop, int]:
    """Return a loop that is ready for requests, and the number of tokens that its KV cache holds.

    With a `lender`, the loop uses that one's pages and recurrent state, and allocates none of its own.
    """
    try:
        with torch.no_grad(), activated(models.device):
            loop, capacity = _start_or_fall_back(models, options, make_drafter, lender)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Lower kv_cache_tokens" if options.kv_cache_tokens else "Free some, or use a smaller model or dtype"
        raise UserError(f"the engine and its KV do not fit in the memory of {models.device}. {advice}.") from error
    if loop.planner.depth and not models.exact:
        logger.warning(
            "note: on the %s kernels in %s, equal bits are not promised: drafting may change a token at a near-tie.",
            models.kernels.name, str(models.dtype).removeprefix("torch."),
        )  # fmt: skip
    return loop, capacity


def swap_drafter(loop: EngineLoop, old: Models, old_drafter: MakeDrafter, new: Models, options: EngineOptions) -> None:
    """Make `loop` draft with the head of `new`. If that fails, the loop continues with its old models and drafter.

    Running requests are prefilled again, because the new head makes its KV from features, which only a pass of the
    target produces.
    """

    def assemble_on_old_states(models: Models, make_drafter: MakeDrafter) -> tuple[DraftPlanner, Executor]:
        planner, executor = assemble(models, options, make_drafter)
        executor.cache.state = loop.executor.cache.state  # there may be no room for a second set
        return planner, executor

    try:
        planner, executor = assemble_on_old_states(new, model_drafter)  # an error here leaves the loop untouched
        loop.release_device()  # there may be room for only one KV cache
        try:
            loop.take_over(_bring_up(planner, executor, new, options)[0])
        except BaseException:
            executor.allocate(0)
            loop.take_over(_bring_up(*assemble_on_old_states(old, old_drafter), old, options)[0])
            raise
    except (RuntimeError, MemoryError) as error:
        raise UserError(f"{new.head_name} could not be started ({first_line(error)}).") from error


def _start_or_fall_back(
    models: Models, options: EngineOptions, make_drafter: MakeDrafter, lender: EngineLoop | None
) -> tuple[EngineLoop, int]:
    """Start the loop, and try again on the reference kernels if a compiled kernel fails.

    The start-up check tries each kernel at one size, so a kernel can still fail to compile or launch at another.
    """
    kernels = models.target.kernels
    try:
        return _bring_up(*assemble(models, options, make_drafter), models, options, lender)
    except Exception as error:
        if not kernels.exact or isinstance(error, UserError) or is_out_of_memory(error):
            raise
        models.fall_back(f"the {kernels.name} kernels failed while warming up ({first_line(error)})")
    release_memory()
    return _bring_up(*assemble(models, options, make_drafter), models, options)


def _bring_up(
    planner: DraftPlanner, executor: Executor, models: Models, options: EngineOptions, lender: EngineLoop | None = None
) -> tuple[EngineLoop, int]:
    """Allocate the KV cache, capture and check the graphs, and measure what rounds cost."""
    on_gpu = models.device.type != "cpu"
    if lender:
        executor.cache.borrow(lender.executor.cache)
        executor.capture = lender.executor.capture  # engines that take turns can share their graphs' memory pool
    _ = executor.cache.state  # this allocates any recurrent state, which must not happen while a round is recorded
    working_memory = warm_up(executor, options.max_num_batched_tokens) if on_gpu else 0
    longest = options.max_model_len or models.max_model_len
    capacity = options.kv_cache_tokens or measure_capacity(executor, options, longest, working_memory)
    pool = lender.scheduler.pool if lender else PagePool(-(-(capacity + executor.lookahead) // options.block_size))
    capacity = min(capacity, pool.num_pages * options.block_size - executor.lookahead)
    executor.allocate(pool.num_pages)
    for layout in all_layouts(executor) if executor.pads else single_request_layouts(executor):
        executor.prepare(layout)
    check_graphs(executor)
    if on_gpu:
        capture_prefills(executor, options.max_num_batched_tokens, models.exact)
    with activated(models.device, models.exact):  # rounds are timed under the same settings as in a step
        planner.measure_costs(executor.time_round, executor.time_drafting)
    caches_prefixes = bool(options.enable_prefix_caching)
    if caches_prefixes and models.target.recurrent_shape:
        logger.warning("note: prefix caching is off, since the recurrent state is kept only for running requests.")
        caches_prefixes = False
    window = None
    if (context := executor.runner.drafter.context_tokens) is not None:
        window = WindowPages(executor.drafter_pages(pool.num_pages), options.block_size, context)
    scheduler: Scheduler[OpenRequest] = Scheduler(
        pool,
        options.block_size,
        executor.lookahead,
        options.max_num_seqs,
        options.max_num_batched_tokens,
        caches_prefixes,
        GPU_PREFILL_BESIDE_REPLIES if on_gpu else CPU_PREFILL_BESIDE_REPLIES,
        window,
    )
    return EngineLoop(scheduler, planner, executor, models.source.tokenizer), capacity


def assemble(
    models: Models, options: EngineOptions, make_drafter: MakeDrafter = model_drafter
) -> tuple[DraftPlanner, Executor]:
    """Build the host's planner and the device's executor around one drafter, without running anything."""
    target = models.target
    drafter = make_drafter(models, options)
    planner = DraftPlanner(drafter, options)
    return planner, Executor(Runner(target, drafter, options.block_size), planner.shapes, options)
