"""The host's side of drafting: it finds hints, chooses each round's shape, and knows when a drafter has to catch up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from ...base.errors import UserError
from ..grammar.cursor import GrammarCursor
from ..options import EngineOptions
from ..shape import MAX_ROWS, PLAIN, Shape
from .costs import CostModel, Timer
from .lookup.drafter import HintBuffer
from .lookup.ngram_drafts import NO_HINT, Hint, Hinter, Lookup
from .policy import GOOD_HINTS, Outcome, Policy, shapes_allowed
from .protocol import Drafter

LONGEST_PAUSE = 15  # rounds


class Text(Protocol):
    """A request, as far as the planner reads it."""

    tokens: list[int]
    partition: bytes
    computed: int  # leading tokens with the target's KV
    observed: int  # those with the drafter's too


T = TypeVar("T", bound=Text)


class DraftPlan(NamedTuple, Generic[T]):
    shape: Shape
    catch_up: list[tuple[T, int, int]]  # the start and count of tokens that the drafter must be shown first
    observed: bool  # whether the drafter's KV is current after the round
    padded: int
    hints: list[Hint]
    grades: list[int]
    policy: Policy | None  # that chose the shape, if there was a choice


class Credit(NamedTuple):
    """Who drafted for one request in a round."""

    had_draft: bool
    by_lookup: int  # how many of its first tokens the hint foretold
    model_ran: bool


class DraftPlanner:
    def __init__(self, drafter: Drafter, hints: HintBuffer, options: EngineOptions) -> None:
        self.drafter, self.hint_buffer, self.options = drafter, hints, options
        depth = options.num_speculative_tokens
        max_depth = drafter.max_depth if drafter.branches or options.lookup else 0
        if isinstance(depth, int) and depth > max_depth > 0:
            raise UserError(
                f"num_speculative_tokens is {depth}, but this head drafts {max_depth} tokens deep. Lower it."
            )
        self._families = shapes_allowed(depth, options.tree_nodes, max_depth, drafter.branches, bool(options.lookup))
        self.shapes = sorted({shape for family in self._families for shape in family}, key=lambda shape: shape.nodes)
        self.depth = max(shape.depth for shape in self.shapes)
        self.policies: list[Policy] = []  # for poor hints, and perhaps another for good ones
        self._lookup = Lookup(options) if self.depth else None
        self._hinters: dict[Text, Hinter] = {}
        self._paused_rounds = 0  # that will be plain before the policy is asked again

    def measure_costs(self, time_round: Timer, time_drafting: Timer) -> None:
        if len(self.shapes) > 1:
            costs = CostModel.measure(time_round, time_drafting, self.shapes)
            self.policies = [Policy(family, costs) for family in self._families]

    def add(self, text: Text, cursor: GrammarCursor | None) -> None:
        """`text` holds only its prompt so far."""
        if self._lookup and (self.options.lookup or cursor):
            self._hinters[text] = Hinter(self._lookup, text.tokens, text.partition, cursor)

    def inherit_lookup(self, earlier: DraftPlanner) -> None:
        """Go on with its requests' hints, and with what lookup has learned."""
        if earlier._lookup:
            self._lookup, self._hinters = earlier._lookup, earlier._hinters

    def forget(self, text: Text) -> None:
        if hinter := self._hinters.pop(text, None):
            hinter.learn()  # from its last round

    def forget_replies(self) -> None:
        if self._lookup and self._lookup.replies:
            self._lookup.replies.clear()

    def plan(self, texts: Sequence[T], padded: int) -> DraftPlan[T]:
        """Choose the round's shape, and give the drafter its hints. `padded` counts the requests with their padding.

        Building hints takes time for each request. So when drafts do not pay, a batch goes on without any for
        about as many plain rounds as it has requests.
        """
        if self._paused_rounds:
            self._paused_rounds -= 1
            return self._complete(texts, padded, PLAIN, [], [], self.policies[0])
        hinters, depth = self._hinters, min(self.depth, MAX_ROWS // padded - 1)
        hints = [hinters[text].hint(depth) if text in hinters else NO_HINT for text in texts]
        if not self.policies:
            return self._complete(texts, padded, self.shapes[0], hints, [], None)
        grades = [hint.grade for hint in hints]
        policy = self.policies[-1 if sum(grades) >= GOOD_HINTS * len(grades) else 0]
        shape = policy.choose(grades, padded)
        if shape == PLAIN == policy.best:
            self._paused_rounds = min(len(texts) - 1, LONGEST_PAUSE)
        return self._complete(texts, padded, shape, hints, grades, policy)

    def _complete(
        self, texts: Sequence[T], padded: int, shape: Shape, hints: list[Hint], grades: list[int], policy: Policy | None
    ) -> DraftPlan[T]:
        if shape.depth:
            self.hint_buffer.write(hints)
        observed = self.drafter.keeps_up(shape)
        return DraftPlan(shape, self._missed(texts) if observed else [], observed, padded, hints, grades, policy)

    def _missed(self, texts: Sequence[T]) -> list[tuple[T, int, int]]:
        """The tokens of the rounds that the drafter sat out, in chunks."""
        size = self.options.max_num_batched_tokens
        return [
            (text, start, min(size, text.computed - start))
            for text in texts
            if text.observed < text.computed
            for start in range(text.observed, text.computed, size)
        ]

    def review(
        self, plan: DraftPlan, paths: Sequence[tuple[int, ...]], samples: Sequence[list[int]], seconds: float
    ) -> list[Credit]:
        """Learn from each request's accepted drafts and the target's samples along them."""
        if plan.policy:
            plan.policy.costs.record(plan.padded, plan.shape, seconds)
        if not plan.shape.depth:
            return [Credit(False, 0, False)] * len(paths)
        foretold = [hint.foretold(sampled) for hint, sampled in zip(plan.hints, samples)]
        if plan.policy:
            plan.policy.record(plan.shape, plan.grades, list(map(Outcome, paths, foretold)))
        model_ran = bool(plan.shape.steps) and self.drafter.branches
        return [Credit(model_ran or bool(hint.tokens), count, model_ran) for hint, count in zip(plan.hints, foretold)]
