"""The host's side of drafting: finding n-gram drafts, choosing each round's shape, and catching the drafter up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from ...base.errors import UserError
from ..grammar.cursor import GrammarCursor
from ..options import EngineOptions
from ..shape import PLAIN, Shape
from .costs import CostModel, Timer
from .lookup.chains import DraftArrays, NgramChains
from .lookup.ngram_drafts import Lookup, Text
from .policy import GOOD_GRADE, Outcome, Policy, shapes_allowed
from .protocol import Drafter

LONGEST_PAUSE = 15  # the most plain rounds that may pass without looking for n-gram drafts
NO_TEXT = Text([], 0, None, 0)  # this stands for a request without a grammar while lookup is off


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
    chains: NgramChains | None  # None if no n-grams were looked up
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
        self._families = shapes_allowed(
            depth, options.tree_nodes, max_depth, drafter.branches, bool(options.lookup), drafter.drafts_block
        )
        self.shapes = sorted({shape for family in self._families for shape in family}, key=lambda shape: shape.nodes)
        self.depth = max(shape.depth for shape in self.shapes)
        self.policies: list[Policy] = []  # one for weak n-gram drafts, and possibly another for good ones
        self.fixed_shape: Shape | None = None  # if this is set, every round has it
        self._lookup = Lookup(options) if self.depth else None
        self._texts: dict[PlannedRequest, Text] = {}
        self._last_depth = 0
        self._paused_rounds = 0  # the number of plain rounds to run before the policy is asked again

    def measure_costs(self, time_round: Timer, time_drafting: Timer) -> None:
        if len(self.shapes) > 1:
            costs = CostModel.measure(time_round, time_drafting, self.shapes)
            self.policies = [Policy(family, costs) for family in self._families]

    def add(self, request: PlannedRequest, cursor: GrammarCursor | None) -> None:
        """Start drafting for a request, which so far holds only its prompt."""
        if self._lookup and (self.options.lookup or cursor):
            self._texts[request] = self._lookup.open(request.tokens, request.partition, cursor)

    def inherit_lookup(self, earlier: DraftPlanner) -> None:
        """Take over an earlier planner's n-gram indexes and hit rates, and the n-gram state of its requests."""
        if earlier._lookup:
            self._lookup, self._texts = earlier._lookup, earlier._texts

    def forget(self, request: PlannedRequest) -> None:
        if self._lookup and request in self._texts:
            self._lookup.close(self._texts.pop(request))

    def forget_replies(self) -> None:
        if self._lookup:
            self._lookup.forget_replies()

    def index(self, requests: Sequence[PlannedRequest]) -> None:
        """Index the tokens that these requests have so far. Call this while the device is busy."""
        if self._lookup and self._texts:
            self._lookup.index([self._texts[request] for request in requests if request in self._texts])

    def plan(self, requests: Sequence[T], padded: int) -> DraftPlan[T]:
        """Choose the round's shape, and build n-gram drafts of that depth. `padded` also counts the batch's padding.

        The choice depends on how good the drafts are, so they are first built as deep as in the last round. When drafts
        do not pay, the batch runs about as many plain rounds as it has requests before looking for any again.
        """
        if fixed := self.fixed_shape or (None if self.policies else self.shapes[0]):
            return self._complete(requests, padded, fixed, self._draft(requests, fixed.depth), [], None)
        if self._paused_rounds:
            self._paused_rounds -= 1
            return self._complete(requests, padded, PLAIN, None, [], self.policies[0])
        chains = self._draft(requests, max(self._last_depth, 1))
        grades = chains.grades if chains else [0] * len(requests)
        policy = self.policies[-1 if sum(grades) >= GOOD_GRADE * len(grades) else 0]
        shape = policy.choose(grades, padded)
        self._last_depth = shape.depth
        if chains:
            chains.extend(shape.depth)
        if shape == PLAIN == policy.best:
            self._paused_rounds = min(len(requests) - 1, LONGEST_PAUSE)
        return self._complete(requests, padded, shape, chains, grades, policy)

    def _draft(self, requests: Sequence[T], depth: int) -> NgramChains | None:
        if not (self._lookup and self._texts and depth):
            return None
        return self._lookup.draft([self._texts.get(request, NO_TEXT) for request in requests], depth)

    def _complete(
        self,
        requests: Sequence[T],
        padded: int,
        shape: Shape,
        chains: NgramChains | None,
        grades: list[int],
        policy: Policy | None,
    ) -> DraftPlan[T]:
        arrays = chains.arrays(shape.depth) if chains and shape.depth else None
        observed = self.drafter.keeps_up(shape)
        catch_up = self._missed(requests) if observed else []
        return DraftPlan(shape, catch_up, observed, padded, arrays, chains, grades, policy)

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
        hits = plan.chains.review(samples) if plan.chains else [0] * len(paths)
        if not plan.shape.depth:
            return [Attribution(False, 0, False)] * len(paths)
        if plan.policy:
            plan.policy.record(plan.shape, plan.grades, list(map(Outcome, paths, hits)))
        model_ran = bool(plan.shape.steps) and self.drafter.branches
        if plan.ngram_drafts is None:
            return [Attribution(model_ran, 0, model_ran)] * len(paths)
        first_hit_rates = plan.ngram_drafts.hit_rates[:, 0].tolist()
        return [Attribution(model_ran or rate > 0, count, model_ran) for rate, count in zip(first_hit_rates, hits)]
