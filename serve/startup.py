"""From loaded models to a loop that is ready for traffic: nothing is compiled or captured on a GPU after this."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch

from ..base.errors import UserError, first_line, is_out_of_memory
from ..base.hardware import release_memory
from ..kernels.backends import activated
from .drafting.costs import DRAFTED_REQUESTS
from .drafting.feature_keeper import FeatureKeeper
from .drafting.grow import TreeDrafter
from .drafting.lookup.drafter import HintBuffer, LookupDrafter
from .drafting.planner import DraftPlanner
from .drafting.protocol import Drafter
from .execution.capacity import all_layouts, lone_layouts, measure_capacity, warm_up
from .execution.executor import Executor
from .execution.graph_check import check_graphs
from .execution.runner import Runner
from .loading import Models
from .options import EngineOptions
from .scheduling.loop import EngineLoop, OpenRequest
from .scheduling.pages import PagePool
from .scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)
CPU_PREFILL_BESIDE_REPLIES = 128  # tokens a step: enough to keep the cores busy, and about ten rounds' time


def start_loop(
    models: Models, options: EngineOptions, with_model: bool, kept_taps: Sequence[int] = ()
) -> tuple[EngineLoop, int]:
    """The loop, and the tokens that its KV pool holds.

    `with_model=False` leaves the head or draft model out. With `kept_taps`, a `FeatureKeeper` takes its place.
    """
    try:
        with torch.no_grad(), activated(models.device):
            loop, capacity = _start_or_fall_back(models, options, with_model, kept_taps)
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


def swap_drafter(loop: EngineLoop, old: Models, new: Models, options: EngineOptions) -> None:
    """Have `loop` draft with the head of `new`. If that fails, it goes on as it was, with `old`.

    Running requests are prefilled again: the new head's KV is made from features, which only the target's pass has.
    """
    try:
        sides = assemble(new, options, with_model=True)  # what it refuses leaves the loop untouched
        loop.release_device()  # there may be room for one KV pool only
        try:
            loop.take_over(_bring_up(*sides, new, options)[0])
        except BaseException:
            sides[1].allocate(0)
            loop.take_over(_bring_up(*assemble(old, options, with_model=True), old, options)[0])
            raise
    except (RuntimeError, MemoryError) as error:
        raise UserError(f"{new.head_name} could not be started ({first_line(error)}).") from error


def _start_or_fall_back(
    models: Models, options: EngineOptions, with_model: bool, kept_taps: Sequence[int]
) -> tuple[EngineLoop, int]:
    """The kernels' own check tries one size of each, and a kernel may yet fail to compile or launch at another."""
    kernels = models.target.kernels
    try:
        return _bring_up(*assemble(models, options, with_model, kept_taps), models, options)
    except Exception as error:
        if not kernels.exact or isinstance(error, UserError) or is_out_of_memory(error):
            raise
        models.fall_back(f"the {kernels.name} kernels failed while warming up ({first_line(error)})")
    release_memory()
    return _bring_up(*assemble(models, options, with_model, kept_taps), models, options)


def _bring_up(
    planner: DraftPlanner, executor: Executor, models: Models, options: EngineOptions
) -> tuple[EngineLoop, int]:
    on_gpu = models.device.type != "cpu"
    working_memory = warm_up(executor, options.max_num_batched_tokens) if on_gpu else 0
    capacity = options.kv_cache_tokens or measure_capacity(executor, options, models.max_model_len, working_memory)
    pool = PagePool(-(-(capacity + executor.lookahead) // options.block_size))
    executor.allocate(pool.num_pages)
    for layout in all_layouts(executor) if executor.pads else lone_layouts(executor):
        executor.prepare(layout)
        if executor.pads and layout.shape.depth:
            executor.prepare_preview(layout)
    check_graphs(executor)
    with activated(models.device, models.exact):  # as in a step
        planner.measure_costs(executor.time_round, executor.time_drafting)
    caches_prefixes = bool(options.enable_prefix_caching)
    if caches_prefixes and models.target.recurrent_shape:
        logger.warning("note: prefix caching is off, since the recurrent state is kept only for running requests.")
        caches_prefixes = False
    scheduler: Scheduler[OpenRequest] = Scheduler(
        pool,
        options.block_size,
        executor.lookahead,
        options.max_num_seqs,
        options.max_num_batched_tokens,
        caches_prefixes,
        None if on_gpu else CPU_PREFILL_BESIDE_REPLIES,
    )
    return EngineLoop(scheduler, planner, executor, models.source.tokenizer), capacity


def assemble(
    models: Models, options: EngineOptions, with_model: bool, kept_taps: Sequence[int] = ()
) -> tuple[DraftPlanner, Executor]:
    """The two sides of drafting, joined by their hints, around the target. Nothing has run yet."""
    target, page_size = models.target, options.block_size
    hints = HintBuffer(max(options.max_num_seqs, *DRAFTED_REQUESTS), target.device)
    drafts = with_model and options.num_speculative_tokens != 0
    model = models.draft_model(page_size, options.max_num_seqs + 1) if drafts else None  # one more index for padding
    drafter: Drafter = LookupDrafter(hints) if model is None else TreeDrafter(model, hints, target.kernels, page_size)
    if kept_taps:
        drafter = FeatureKeeper(hints, kept_taps, models.source.text_config.hidden_size, page_size)
    planner = DraftPlanner(drafter, hints, options)
    return planner, Executor(Runner(target, drafter, page_size), planner.shapes, options)
