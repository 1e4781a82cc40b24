"""Measures a head's acceptance length: in the engine, or teacher-forced if the engine cannot run the target.

The engine measures it at a fixed draft shape. The result then depends only on the head and the prompts, and not on
the machine or the batch, so the prompts can be decoded in batches.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.errors import UserError
from ...base.models.architecture import run_for_features
from ...base.stats import STANDARD_DEPTH, Stats, teacher_forced_rounds
from ...kernels.backends import activated, reference_kernels
from ..core import EngineCore
from ..drafting.models.heads import serve_head
from ..drafting.models.on_known_text import KnownTextDrafter
from ..loading import Models
from ..options import MAX_DEPTH, EngineOptions
from .diagnosis import CountedRound, rounds_of
from .estimate import Acceptance, PromptAcceptance
from .job import EvalJob
from .modes import Decoded
from .prompts import Exchange
from .reference import Answers, load_where_it_fits
from .results import NOT_COMPARED, Performance


class FixedShapeRun(NamedTuple):
    acceptance: Acceptance | None  # None if no prompt ran
    performance: Performance  # the replies and their acceptance, without any speeds
    problems: list[str]
    shape: str
    num_prompts: int  # including those that could not run
    rounds: list[CountedRound]

    @property
    def length(self) -> float | None:
        return self.acceptance.mean if self.acceptance else None


def measure_acceptance(
    job: EvalJob, models: Models, options: EngineOptions | None = None, at_least: int = 1
) -> FixedShapeRun:
    """Decode the prompts at the shape that `options` fix, by default the standard one, and count accepted drafts.

    Under a time limit, it decodes the first `at_least` prompts, and then as many as fit.
    """
    options = options or _fixed_shape_options(job, models)
    exchanges: list[Exchange[Decoded]] = []
    engine = EngineCore(models, replace(options, max_num_seqs=max(1, min(options.max_num_seqs, len(job.prompts)))))
    with engine, job.progress_bar("Measuring acceptance", None, len(job.prompts)) as bar:
        for batch in job.limit.batches_to_measure(job.prompts, at_least):
            started = [
                Exchange[Decoded](number, dialogue, engine.intake, job.settings.max_turns)
                for number, dialogue in enumerate(batch, len(exchanges) + 1)
            ]
            _decode_all_turns(job, engine, started, bar.update)
            exchanges += started
    return _summarize(exchanges, engine.max_depth, describe_shape(options, models.has_draft_model))


def deepest_draft(models: Models) -> int:
    with torch.no_grad(), activated(models.device):
        model = models.draft_model(page_size=1, requests=1)
    return MAX_DEPTH if model is None else model.max_depth


def describe_shape(options: EngineOptions, has_draft_model: bool) -> str:
    depth, nodes = options.num_speculative_tokens, options.tree_nodes if has_draft_model else "auto"
    if depth == 0 or not (has_draft_model or options.lookup):
        return "no drafts"
    if depth == "auto":
        shape = "auto shape" if nodes == "auto" else f"{nodes} drafts, auto depth"
    else:
        shape = f"chain of {depth}" if nodes in ("auto", depth) else f"tree of {nodes} drafts, {depth} deep"
    return f"{shape}, {'with' if options.lookup else 'no'} lookup"


def _fixed_shape_options(job: EvalJob, models: Models) -> EngineOptions:
    """Keep whatever the user set of the shape, and otherwise use a chain of the standard depth without lookup.

    Lookup stays on if nothing else drafts. It is never shared, because a prompt's result would depend on the others.
    """
    options = job.options
    depth, nodes = options.num_speculative_tokens, options.tree_nodes
    if isinstance(depth, str):
        depth = min(STANDARD_DEPTH, deepest_draft(models), STANDARD_DEPTH if isinstance(nodes, str) else nodes)
    lookup = bool(job.given_options.get("lookup")) if models.has_draft_model else options.lookup
    return replace(options, num_speculative_tokens=depth, lookup=lookup, shared_lookup=False)


def _decode_all_turns(
    job: EvalJob, engine: EngineCore, exchanges: list[Exchange[Decoded]], on_finish: Callable[[], object]
) -> None:
    """Decode all the first turns as one batch, then all the second turns, and so on."""
    owners = {}

    def ask_next(exchange: Exchange[Decoded]) -> None:
        if request := exchange.next_request(job.measured_params(exchange.number)):
            owners[request] = exchange, Decoded()
        else:
            on_finish()

    for exchange in exchanges:
        ask_next(exchange)
    while owners:
        for delta in engine.run(list(owners)):
            exchange, reply = owners[delta.request]
            reply.add(delta)
            if delta.finish_reason:
                del owners[delta.request]
                exchange.answer(reply, reply.output.token_ids, delta.error)
                ask_next(exchange)


def _summarize(exchanges: list[Exchange[Decoded]], depth: int, shape: str) -> FixedShapeRun:
    prompts, replies, overall = [], [], Stats(max_depth=depth)
    rounds_by_category: dict[str | None, Counter[int]] = defaultdict(Counter)
    for exchange in exchanges:
        replies += [decoded.as_reply(turn, NOT_COMPARED) for turn, decoded in exchange.turns]
        if rounds := sum((decoded.rounds for _, decoded in exchange.turns), Counter[int]()):
            first, own = exchange.turns[0][0], Stats(rounds)
            prompts.append(
                PromptAcceptance(
                    first.prompt, first.id, first.category, first.question, own.rounds, own.accepted_tokens
                )
            )
            overall.rounds_by_accepted += rounds
            rounds_by_category[first.category] += rounds
    return FixedShapeRun(
        acceptance=Acceptance.over(prompts, overall.accepted_by_position, shape) if prompts else None,
        performance=Performance.from_rounds(rounds_by_category, depth, replies=replies),
        problems=[exchange.problem for exchange in exchanges if exchange.problem],
        shape=shape,
        num_prompts=len(exchanges),
        rounds=[
            each
            for exchange in exchanges
            for turn, reply in exchange.turns
            for each in rounds_of(turn, reply.output, depth)
        ],
    )


class TransformersEnds:
    """The embedding and the output layer of a transformers model, in the form of the `TargetEnds` that a head needs.

    It leaves out any scale or cap on the logits, since neither changes a greedy choice.
    """

    def __init__(self, model: Any, models: Models) -> None:
        self.kernels, self.dtype, self.device = reference_kernels(), models.dtype, models.device
        self.num_layers = models.source.text_config.num_hidden_layers
        self.max_positions = models.max_model_len + STANDARD_DEPTH
        embedding = model.get_input_embeddings().weight.data.to(self.device)
        self.hidden_size = embedding.shape[1]
        self.embed: Callable[[Tensor], Tensor] = lambda tokens: embedding[tokens.clamp(max=len(embedding) - 1)]
        output = [tensor.data.to(self.device) for tensor in model.get_output_embeddings().parameters()]
        self.logits: Callable[[Tensor], Tensor] = lambda hidden: F.linear(hidden, *output).float()
        self.vocab_size = len(output[0])


@torch.no_grad()
def teacher_forced_acceptance(models: Models, answers: Answers) -> Stats:
    """Score the head's drafts against the reference's replies, with transformers supplying the features.

    The result equals what the engine would accept with a chain of the standard depth and no lookup.
    """
    assert models.head is not None
    if not answers.turns:
        raise UserError(f"no prompt fits the context of {models.source.name}, so there is nothing to measure.")
    model = load_where_it_fits(models.source, models.dtype, models.device)
    longest = max(len(turn.tokens) + len(reply.tokens) for turn, reply in answers.turns)
    page_size = longest + max(STANDARD_DEPTH, models.head.config.lookahead)
    head = serve_head(models.head, TransformersEnds(model, models), page_size, 1, rounded=False)
    stats = Stats(max_depth=min(STANDARD_DEPTH, head.max_depth))

    def count_rounds(prompt: list[int], reply: list[int]) -> Counter[int]:
        text = [*prompt, *reply]
        tokens = torch.tensor(text, device=models.device)
        drafter = KnownTextDrafter(head, tokens, run_for_features(model, tokens[None], head.taps)[0][0], page_size)
        positions = range(len(prompt), len(text))
        return teacher_forced_rounds(text, text, positions, lambda start: drafter.chain(start - 1, stats.max_depth))

    for turn, reply in answers.turns:
        stats.rounds_by_accepted += count_rounds(turn.tokens, reply.tokens)
    return stats
