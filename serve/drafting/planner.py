"""The host's side of drafting: finding n-gram drafts, choosing each round's shape, and catching the drafter up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ...base.errors import UserError
from ..grammar.cursor import GrammarCursor
from ..options import EngineOptions
from ..shape import MAX_ROWS, PLAIN, Shape
from .costs import CostModel, Timer
from .lookup.ngram_drafts import NO_DRAFT, DraftArrays, Lookup, NgramDraft, NgramProposer
from .policy import GOOD_GRADE, Outcome, Policy, shapes_allowed
from .protocol import Drafter

LONGEST_PAUSE = 15  # the most plain rounds that may pass without looking for n-gram drafts


class PlannedRequest(Protocol):
    """The parts of a request that the planner reads."""

    tokens: list[int]
    partition: bytes
    computed: int  # how many leading tokens have the target's KV
    observed: int  # how many of those have the drafter's KV too


T = TypeVar("T", bound=PlannedRequest)


class DraftPlan(NamedTuple, Generic[T]):
    shape: Shape
    catch_up: list[tuple[T, int, int]]  # the request, start and count of tokens that the drafter must process first
    observed: bool  # whether the drafter's KV is up to date after the round
    padded: int
    ngram_drafts: DraftArrays | None
    chains: list[NgramDraft]
    grades: list[int]
    policy: Policy | None  # the policy that chose the shape, if there was a choice


class Attribution(NamedTuple):
    """Where one request's drafts came from in a round."""

    had_draft: bool
    by_lookup: int  # how many of the round's first tokens the n-gram draft predicted
    model_ran: bool


class DraftPlanner:
    def __init__(self, drafter: Drafter, options: EngineOptions) -> None:
        self.drafter, self.options = drafter, options
        depth = options.num_speculative_tokens
        max_depth = drafter.max_depth if drafter.branches or options.lookup else 0
        if isinstance(depth, int) and depth > max_depth > 0:
            raise UserError(
                f"num_speculative_tokens is {depth}, but this head drafts {max_depth} tokens deep. Lower it."
            )
        self._families = shapes_allowed(depth, options.tree_nodes, max_depth, drafter.branches, bool(options.lookup))
        self.shapes = sorted({shape for family in self._families for shape in family}, key=lambda shape: shape.nodes)
        self.depth = max(shape.depth for shape in self.shapes)
        self.policies: list[Policy] = []  # one for weak n-gram drafts, and possibly another for good ones
        self.fixed_shape: Shape | None = None  # if this is set, every round has it
        self._lookup = Lookup(options) if self.depth else None
        self._proposers: dict[PlannedRequest, NgramProposer] = {}
        self._paused_rounds = 0  # the number of plain rounds to run before the policy is asked again

    def measure_costs(self, time_round: Timer, time_drafting: Timer) -> None:
        if len(self.shapes) > 1:
            costs = CostModel.measure(time_round, time_drafting, self.shapes)
            self.policies = [Policy(family, costs) for family in self._families]

    def add(self, request: PlannedRequest, cursor: GrammarCursor | None) -> None:
        """Start drafting for a request, which so far holds only its prompt."""
        if self._lookup and (self.options.lookup or cursor):
            self._proposers[request] = NgramProposer(self._lookup, request.tokens, request.partition, cursor)

    def inherit_lookup(self, earlier: DraftPlanner) -> None:
        """Take over an earlier planner's n-gram indexes and hit rates, and the n-gram state of its requests."""
        if earlier._lookup:
            self._lookup, self._proposers = earlier._lookup, earlier._proposers

    def forget(self, request: PlannedRequest) -> None:
        if proposer := self._proposers.pop(request, None):
            proposer.learn()  # its last round has not been learned from yet

    def forget_replies(self) -> None:
        if self._lookup and self._lookup.replies:
            self._lookup.replies.clear()

    def index(self, requests: Sequence[PlannedRequest]) -> None:
        """Index the tokens that these requests have so far. Call this while the device is busy."""

    def plan(self, requests: Sequence[T], padded: int) -> DraftPlan[T]:
        """Choose the round's shape, and pass the n-gram drafts to the drafter.

        `padded` is the batch size including padding. Finding n-gram drafts takes time for every request. So when drafts
        do not pay, the batch runs about as many plain rounds as it has requests before looking for any again.
        """
        if self._paused_rounds and not self.fixed_shape:
            self._paused_rounds -= 1
            return self._complete(requests, padded, PLAIN, [], [], self.policies[0])
        proposers, depth = self._proposers, min(self.depth, MAX_ROWS // padded - 1)
        ngram_drafts = [proposers[request].propose(depth) if request in proposers else NO_DRAFT for request in requests]
        if self.fixed_shape or not self.policies:
            return self._complete(requests, padded, self.fixed_shape or self.shapes[0], ngram_drafts, [], None)
        grades = [draft.grade for draft in ngram_drafts]
        policy = self.policies[-1 if sum(grades) >= GOOD_GRADE * len(grades) else 0]
        shape = policy.choose(grades, padded)
        if shape == PLAIN == policy.best:
            self._paused_rounds = min(len(requests) - 1, LONGEST_PAUSE)
        return self._complete(requests, padded, shape, ngram_drafts, grades, policy)

    def _complete(
        self,
        requests: Sequence[T],
        padded: int,
        shape: Shape,
        ngram_drafts: list[NgramDraft],
        grades: list[int],
        policy: Policy | None,
    ) -> DraftPlan[T]:
        size = (len(requests), shape.depth)
        arrays = DraftArrays(np.zeros(size, np.int64), np.zeros(size, np.float32)) if shape.depth else None
        for row, draft in enumerate(ngram_drafts if arrays else ()):
            for array, values in zip(arrays or (), draft):
                array[row, : len(values)] = values[: shape.depth]
        observed = self.drafter.keeps_up(shape)
        catch_up = self._missed(requests) if observed else []
        return DraftPlan(shape, catch_up, observed, padded, arrays, ngram_drafts, grades, policy)

    def _missed(self, requests: Sequence[T]) -> list[tuple[T, int, int]]:
        """Return the tokens of the rounds that the drafter skipped, in chunks."""
        size = self.options.max_num_batched_tokens
        return [
            (request, start, min(size, request.computed - start))
            for request in requests
            if request.observed < request.computed
            for start in range(request.observed, request.computed, size)
        ]

    def review(
        self, plan: DraftPlan, paths: Sequence[tuple[int, ...]], samples: Sequence[list[int]], seconds: float
    ) -> list[Attribution]:
        """Learn from each request's accepted drafts and the target's samples, and say where the drafts came from."""
        if plan.policy:
            plan.policy.costs.record(plan.padded, plan.shape, seconds)
        if not plan.shape.depth:
            return [Attribution(False, 0, False)] * len(paths)
        hits = [draft.count_hits(sampled) for draft, sampled in zip(plan.chains, samples)]
        if plan.policy:
            plan.policy.record(plan.shape, plan.grades, list(map(Outcome, paths, hits)))
        model_ran = bool(plan.shape.steps) and self.drafter.branches
        return [
            Attribution(model_ran or bool(draft.tokens), count, model_ran) for draft, count in zip(plan.chains, hits)
        ]
