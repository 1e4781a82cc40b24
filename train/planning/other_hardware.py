"""What --dry-run --hardware prints: how a run would use GPUs that the user describes, and what it would take."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from ..progress import duration_in_words
from ..recipe import Settings
from .hardware import CARDS, MOST_GPUS, Card, Hardware
from .idle_ranks import idle_rank_warnings
from .memory import GIB
from .plan import Plan, StepLayout
from .projection import MeanSample, Projection
from .smaller_settings import changed_plan, in_words, least_bytes, split_over_ranks, ways_to_save_memory

Sizes = dict[str, float]  # in bytes


def describe_run(plan: Plan, sample: MeanSample, stored_samples: int, disk_sizes: Callable[[int], Sizes]) -> list[str]:
    """Return the lines that describe the run. `disk_sizes` gives what it stores for a number of samples."""
    hardware, card, ranks = plan.hardware, plan.hardware.card, _ranks(plan)
    assert card is not None
    # Without ZeRO, every rank would need all of a target that a single process splits over the GPUs.
    as_run = replace(plan, sharding=None) if plan.sharding == "devices" and ranks > 1 else plan
    layout = as_run.step_layout(ranks, plan.longest_example, hardware.free_when_idle)
    projection = Projection(as_run, card, ranks, layout, sample, stored_samples)
    return [
        f"\nPlan for {_name(hardware.count, card)}: {_describe_processes(plan, ranks)}",
        f"\nMemory per device, if a step takes the most of every example ({plan.longest_example} tokens):",
        *size_rows(_memory(projection)),
        *(_describe_step(projection) if _fits(plan) else _describe_misfit(plan, card)),
        f"\nDisk, for {projection.samples} samples:",
        *size_rows(disk_sizes(projection.samples) | _weights_on_disk(plan)),
        *(_describe_time(projection) if _fits(plan) else ["\nNo time is projected for a run that does not fit."]),
        *(f"\n{warning}" for warning in idle_rank_warnings(plan.recipe.train, ranks, plan.most_samples)),
    ]


def describe_generation(
    plan: Plan, sample: MeanSample, stored_samples: int, disk_sizes: Callable[[int], Sizes]
) -> list[str]:
    """Describe --generate-only. It has one job per GPU, or a single job if the target is split."""
    hardware, card = plan.hardware, plan.hardware.card
    assert card is not None
    ranks = 1 if plan.sharding == "devices" else hardware.count
    projection = Projection(plan, card, ranks, StepLayout(1, low_memory=False), sample, stored_samples)
    target, free = plan.footprint(ranks).target, hardware.free_when_idle
    jobs = _describe_processes(plan, ranks) if plan.sharding else f"{_counted(ranks, 'job')}, one per GPU."
    lines = [
        f"\nPlan for generating on {_name(hardware.count, card)}: {jobs}",
        "\nMemory per device. The KV cache takes what the target leaves:",
        *size_rows({"target": target, "available": free}),
        f"\nDisk, for {projection.samples} samples:",
        *size_rows({"text": disk_sizes(projection.samples)["text"]} | _weights_on_disk(plan)),
    ]
    if projection.generates_here and target > free:
        return [
            *lines,
            f"\nThe target does not fit on {_name(hardware.count, card)}. Split it over more or larger GPUs, or have a "
            "server generate the replies, by data.endpoint.",
        ]
    lines += _projected(projection, {})
    if 0 < projection.new_samples < ranks and not plan.sharding:
        lines.append(
            f"\nwarning: there are more jobs than the {projection.new_samples} samples that are left for them."
        )
    return lines


def _weights_on_disk(plan: Plan) -> Sizes:
    itemsize = getattr(getattr(plan.source.config, "dtype", None), "itemsize", 2)
    return {"the target's weights, unquantized": plan.source.skeleton.num_parameters() * itemsize}


def size_rows(sizes: Sizes) -> list[str]:
    return [f"  {name:<38}{size / GIB:8.2f} GiB" for name, size in sizes.items()]


def _name(count: int, card: Card) -> str:
    return f"{count}x{card.gigabytes:g}GB"


def _ranks(plan: Plan) -> int:
    """There is one rank per GPU, unless the user has asked for one process that splits the target over them."""
    return 1 if plan.sharding == "devices" and plan.recipe.train.shard_target else plan.hardware.count


def _fits(plan: Plan) -> bool:
    return least_bytes(plan, _ranks(plan)) <= plan.hardware.free_when_idle


def _describe_processes(plan: Plan, ranks: int) -> str:
    stage, dtype = plan.recipe.deepspeed.stage, str(plan.dtype).removeprefix("torch.")
    processes = "one process" if ranks == 1 else f"{ranks} ranks under {f'ZeRO-{stage}' if stage else 'DDP'}"
    if plan.sharding == "ranks":
        return f"{processes}, with the target in {dtype} and split over them."
    if ranks < plan.hardware.count:
        return f"{processes}, with the target in {dtype} and split over the GPUs, which must be in one machine."
    return f"{processes}, with a whole target in {plan.recipe.quantization or dtype} on each GPU."


def _at_once(projection: Projection) -> int:
    per_rank = math.ceil(projection.plan.recipe.train.batch_size / projection.ranks)
    return math.ceil(per_rank / projection.layout.micro_batches)


def _memory(projection: Projection) -> Sizes:
    plan, at_once = projection.plan, _at_once(projection)
    footprint, length = plan.footprint(projection.ranks, projection.layout.low_memory), plan.longest_example
    return {
        "target": footprint.target,
        "head and optimizer": footprint.head,
        f"more for {_counted(at_once, 'example')} at a time": footprint.activations(length, at_once),
        "in all": footprint.total(length, at_once),
        "available": plan.hardware.free_when_idle,
    }


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"


def _describe_step(projection: Projection) -> list[str]:
    batch_size, ranks, layout = projection.plan.recipe.train.batch_size, projection.ranks, projection.layout
    per_rank = math.ceil(batch_size / ranks)
    mode = ", in low-memory mode" if layout.low_memory else ""
    lines = [
        f"The run fits{mode}. A step has {_counted(batch_size, 'example')}, or up to {per_rank} per rank, in "
        f"{_counted(layout.micro_batches, 'micro-batch', 'es')} of up to {_at_once(projection)}."
    ]
    if batch_size > ranks and batch_size % ranks:
        lines.append(f"The ranks with fewer examples wait, so train.batch_size={per_rank * ranks} takes no longer.")
    return lines


def _describe_misfit(plan: Plan, card: Card) -> list[str]:
    hardware, ranks = plan.hardware, _ranks(plan)
    cause = "the target is too large for one device" if plan.too_large and plan.sharding != "ranks" else ""
    lines = [
        f"The run does not fit on {_name(hardware.count, card)}: {cause or 'not even one example at a time does'}.",
        ways_to_save_memory(plan, ranks, hardware.free_when_idle, has_weights=False),
    ]
    sizes = sorted({each.gigabytes for each in CARDS if each.gigabytes > card.gigabytes})
    larger_cards = [card._replace(gigabytes=gigabytes) for gigabytes in sizes]

    def fits_on(count: int, card: Card, settings: Settings) -> bool:
        return _fits(changed_plan(plan, settings, Hardware.of_cards(count, card)))

    if larger := next((each for each in larger_cards if fits_on(hardware.count, each, {})), None):
        lines.append(f"It fits as it is on {_name(hardware.count, larger)}.")
    # A split run needs less on each device the more there are, but what no split removes may need a larger card.
    split, count = split_over_ranks(plan), hardware.count
    if enough := next((each for each in [card, *larger_cards] if fits_on(MOST_GPUS, each, split)), None):
        while not fits_on(count, enough, split):
            count *= 2
        if (count, enough) != (hardware.count, card):
            lines.append(f"It fits on {_name(count, enough)}" + (f" if you add: {in_words(split)}" if split else "."))
    return lines


def _describe_time(projection: Projection) -> list[str]:
    plan, budget = projection.plan, projection.plan.recipe.time
    text, training = projection.text_seconds, projection.steps * projection.step_seconds
    per_step = f"{projection.step_seconds:.2f} s each"
    rows = {
        f"training for {projection.steps} steps": f"{duration_in_words(training)} ({per_step})" if training else "none",
        "in all": duration_in_words(text + training),
    }
    lines = _projected(projection, rows)
    if budget is not None and text >= budget:
        lines.append(f"Generating alone would overrun --time ({duration_in_words(budget)}). Lower --num-samples.")
    elif budget is not None:
        chosen = "samples and steps" if plan.time_chooses_samples else "steps"
        lines.append(f"The run itself measures its speed, and chooses the {chosen} that fill --time.")
    return lines


def _projected(projection: Projection, later_rows: dict[str, str]) -> list[str]:
    """Give the time to generate, the rows for the work after that, and the assumptions."""
    plan, text = projection.plan, projection.text_seconds
    if not plan.corpus.generates or not projection.new_samples:
        rows = {"generating": "none, since the replies exist"}
    else:
        seconds = duration_in_words(text) if projection.generates_here else "left out, since the server decides it"
        rows = {f"generating {projection.new_samples} samples": seconds}
    lines = [
        "\nProjected time. This is a projection, not a measurement, and may be off by a factor of two or more:",
        *(f"  {name:<38}{value}" for name, value in (rows | later_rows).items()),
        "It assumes:",
        *(f"  - {assumption}" for assumption in projection.assumptions()),
    ]
    if text and not plan.engine_generates:
        lines.append("The engine cannot generate for this run. A server that data.endpoint names would be much faster.")
    return lines
