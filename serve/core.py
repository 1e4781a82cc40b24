"""The engine's loop: schedule, run, hand out the tokens. One thread at a time may drive it."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral

import torch

from ..base.errors import UserError
from ..kernels.records import NO_TOKEN
from .batch import Layout, Verdict
from .costs import CostModel
from .drafters.lookup import NO_HINT, Hint, NgramIndex
from .graphs import EagerRounds, GraphRounds
from .hardware import activated
from .loading import Models, measure_capacity
from .options import EngineOptions
from .pages import PagePool
from .params import SamplingParams
from .policy import GOOD_HINTS, Outcome, Policy, shapes_allowed
from .request import Output, Request
from .runner import Runner
from .scheduler import Chunk, Scheduler
from .scheduling.detokenizer import Detokenizer
from .stats import Stats
from .tree import Shape

logger = logging.getLogger(__name__)


class Core:
    def __init__(self, models: Models, options: EngineOptions, with_model: bool = True) -> None:
        """`with_model=False` leaves the head or draft model out, for a baseline on the same weights."""
        self.models, self.options, self.stats = models, options, Stats()
        self.tokenizer, page_size = models.source.tokenizer, options.block_size
        with torch.no_grad(), activated(models.device):
            self.runner = models.build_runner(options, with_model and options.num_speculative_tokens != 0)
            families = _shapes(self.runner, options)
            self.policies = [Policy(family, None) for family in families]
            shapes = {shape for family in families for shape in family}
            self.capacity = options.kv_cache_tokens or measure_capacity(
                self.runner, self.policies, options, models.max_model_len
            )
            lookahead = max(shape.lookahead for shape in shapes)
            pool = PagePool(-(-(self.capacity + lookahead) // page_size))
            try:
                self.caches = self.runner.allocate(pool.num_pages + 1)
            except RuntimeError as error:
                raise UserError(f"{self.capacity} tokens of KV do not fit in memory. Lower kv_cache_tokens.") from error
            graphs = models.kernels.capturable and not options.enforce_eager
            self.rounds = GraphRounds(self.runner) if graphs else EagerRounds(self.runner)
            self.costs = None
            if len(shapes) > 1:
                self.costs = CostModel.measure(self.rounds.time_round, self.rounds.time_drafting, shapes)
            for policy in self.policies:
                policy.costs = self.costs
        self.scheduler: Scheduler[Request] = Scheduler(
            pool,
            page_size,
            lookahead,
            options.max_num_seqs,
            options.max_num_batched_tokens,
            options.enable_prefix_caching,
        )
        self.depth = max(shape.depth for shape in shapes)
        self._warned_of_nan = False

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def new_request(self, prompt: Sequence[int], params: SamplingParams) -> Request:
        """Check a request and resolve its settings. Changes nothing, so any thread may call it."""
        source, limit = self.models.source, self.models.max_model_len
        if not len(prompt):
            raise UserError("the prompt is empty.")
        if len(prompt) >= limit:
            raise UserError(
                f"the prompt has {len(prompt)} tokens, and the context holds {limit} with the reply. Shorten it."
            )
        tokens = self.check_tokens("the prompt", prompt)
        self.check_tokens("logit_bias", params.logit_bias or ())
        stop_ids = frozenset(self.check_tokens("stop_token_ids", params.stop_token_ids or ()))
        if not params.ignore_eos:
            stop_ids |= {token for token in source.eos_token_ids if token < self.runner.target.vocab_size}
        max_tokens = min(params.max_tokens or max(self.capacity - len(tokens), 1), limit - len(tokens))
        if len(tokens) + max_tokens > self.capacity:
            raise UserError(
                f"the request needs {len(tokens) + max_tokens} tokens of KV, and the pool holds {self.capacity}. "
                "Shorten the prompt, lower max_tokens or raise kv_cache_tokens."
            )
        seed = secrets.randbits(63) if params.seed is None else (int(params.seed) + 2**63) % 2**64 - 2**63
        options = self.options
        lookup = (
            NgramIndex(options.prompt_lookup_min, options.prompt_lookup_max) if options.lookup and self.depth else None
        )
        params = params.resolved(source.generation_config)
        return Request(tokens, params, max_tokens, seed, stop_ids, Detokenizer(self.tokenizer, tokens[-1]), lookup)

    def check_tokens(self, what: str, tokens: Iterable[int]) -> list[int]:
        vocab_size, checked = self.runner.target.vocab_size, []
        for token in tokens:
            if (
                not (type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool)))
                or not 0 <= token < vocab_size
            ):
                raise UserError(f"{what} holds {token!r:.40}, but token ids are integers from 0 to {vocab_size - 1}.")
            checked.append(int(token))
        return checked

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        if not request.finished:
            request.fail(request.new_delta(), "abort")
        self.scheduler.remove(request)

    def step(self) -> list[Request]:
        """Prefill what the budget allows, then run a round. Returns the requests that have a new delta."""
        plan = self.scheduler.schedule()
        self.stats.preemptions += plan.preempted
        try:
            with torch.no_grad(), activated(self.models.device):
                for request in plan.admitted:
                    self._admit(request)
                if plan.prefill:
                    self._prefill(plan.prefill)
                if plan.decode:
                    self._decode(plan.decode, timed=not plan.prefill or self.models.device.type == "cpu")
        except BaseException:
            # Ctrl-C may leave device state half updated. Those who stay start again from their tokens.
            for request in self.scheduler.running[::-1]:
                (self.scheduler.remove if request.finished else self.scheduler.preempt)(request)
            raise
        return plan.decode

    def complete(self, requests: list[Request], on_finish: Callable[[], object] = lambda: None) -> list[Output]:
        """Run `requests` to their ends, calling `on_finish()` for each."""
        outputs = {request: Output() for request in requests}
        try:
            for request in requests:
                self.add(request)
            unfinished = len(requests)
            while unfinished:
                for request in self.step():
                    if request in outputs:
                        outputs[request].extend(request.deltas.popleft())
                        unfinished -= request.finished
                        if request.finished:
                            on_finish()
        finally:
            for request in requests:
                self.abort(request)
        return list(outputs.values())

    def _admit(self, request: Request) -> None:
        self.runner.penalties.admit(request)
        if request.cached_tokens is None:
            request.cached_tokens, request.admitted_at = request.computed, time.monotonic()
            self.stats.prompt_tokens += request.prompt_length
            self.stats.cached_tokens += request.computed

    def _prefill(self, chunks: list[Chunk[Request]]) -> None:
        self.runner.prefill(chunks)
        for chunk in chunks:
            chunk.sequence.computed = chunk.sequence.observed = chunk.start + chunk.count
            self.scheduler.publish(chunk.sequence)

    def _catch_up(self, requests: list[Request]) -> None:
        """Show the drafter the tokens of rounds that it slept through."""
        for request in requests:
            while count := min(request.computed - request.observed, self.options.max_num_batched_tokens):
                self.runner.prefill([Chunk(request, request.observed, count)], run_target=False)
                request.observed += count

    def _decode(self, requests: list[Request], timed: bool) -> None:
        """`timed` is false while a GPU is still busy with prefill, which would count as the round's cost."""
        hints = [request.lookup.hint(request.tokens, self.depth) if request.lookup else NO_HINT for request in requests]
        grades, drafter = [hint.grade for hint in hints], self.runner.drafter
        policy = self.policies[-1 if sum(grades) >= GOOD_HINTS * len(grades) else 0]
        shape = policy.choose(grades)
        if drafter.observes(shape):
            self._catch_up(requests)
        adjusts = any(request.params.adjusts_logits for request in requests)
        logprobs = any(request.params.logprobs is not None for request in requests)
        pages = max(len(request.pages) for request in requests)
        layout = self.rounds.fit(Layout(len(requests), pages, shape, adjusts, logprobs))
        timed, started = timed and self.rounds.is_ready(layout), time.perf_counter()
        verdicts = [Verdict(row, shape.depth) for row in self.rounds.run(layout, requests, hints)]
        seconds = time.perf_counter() - started
        outcomes = [
            Outcome(tuple(verdict.path), hint.foretold(verdict.sampled)) for verdict, hint in zip(verdicts, hints)
        ]
        policy.record(shape, grades, outcomes)
        if timed and self.costs:
            self.costs.record(len(requests), shape, seconds)
        for request, hint, verdict in zip(requests, hints, verdicts):
            self._hand_out(request, hint, verdict, shape)
            request.computed = len(request.tokens) - 1
            if drafter.observes(shape) or not drafter.can_lag:
                request.observed = request.computed
            self.scheduler.publish(request)
            if request.finished:
                self.scheduler.remove(request)

    def _hand_out(self, request: Request, hint: Hint, verdict: Verdict, shape: Shape) -> None:
        delta, stats, on_hint = request.new_delta(), self.stats, bool(hint.tokens)
        for index, token in enumerate(verdict.sampled):
            if token == NO_TOKEN:
                stats.failed_requests += 1
                request.fail(delta, "error", "the target's logits hold NaN or infinity; float16 may have overflowed.")
                break
            if request.generated < len(request.forced) and token != request.forced[request.generated]:
                request.overridden[request.generated], token = token, request.forced[request.generated]
            drafted = index < len(verdict.path)
            on_hint = on_hint and drafted and token == hint.tokens[index]
            alternatives = request.params.logprobs
            logprob = None if alternatives is None else verdict.logprob(index, token, alternatives)
            request.emit(delta, token, "lookup" if on_hint else "head" if drafted else "target", logprob)
            if request.finished:
                break
        accepted = max(len(delta.token_ids) - 1, 0)  # a draft that ends the reply stands in for the target's own token
        request.rounds[accepted] += 1
        stats.rounds_by_accepted[accepted] += 1
        stats.generated_tokens += len(delta.token_ids)
        stats.max_depth = max(stats.max_depth, shape.depth)
        if shape.depth and (hint.tokens or (shape.steps and self.runner.drafter.branches)):
            stats.drafts += 1
            stats.draft_tokens += shape.drafts
        if verdict.broken_drafts and not self._warned_of_nan:
            self._warned_of_nan = True
            logger.warning("warning: the drafter produced NaN. The output is unaffected, but slower; try bfloat16.")


def _shapes(runner: Runner, options: EngineOptions) -> list[list[Shape]]:
    drafter, depth = runner.drafter, options.num_speculative_tokens
    max_depth = drafter.max_depth if drafter.branches or options.lookup else 0
    if isinstance(depth, int) and depth > max_depth > 0:
        raise UserError(f"num_speculative_tokens is {depth}, but this head drafts {max_depth} tokens deep. Lower it.")
    return shapes_allowed(depth, options.tree_nodes, max_depth, drafter.branches, options.lookup)
