"""Tests of the scheduler and the page pool, which need no model."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from rigs import check_ledger

from drafthead.serve.scheduling.pages import PagePool
from drafthead.serve.scheduling.scheduler import Scheduler, SequenceState


def scheduler_with(*prompts, pages=20, budget=100, max_running=4):
    scheduler = Scheduler(PagePool(pages), 4, 3, max_running, budget, prefix_caching=True)
    sequences = [SequenceState(list(prompt)) for prompt in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler, *sequences


def step(scheduler, emitted=(9,)):
    plan = scheduler.schedule()
    for chunk in plan.prefill:
        scheduler.commit_prefill(chunk)
    for sequence in plan.decode:
        scheduler.commit_round(sequence, emitted, observed=True)
        scheduler.publish(sequence)
    return plan


def test_prefill_is_chunked_while_others_decode():
    scheduler, short, long = scheduler_with([1, 2], range(10, 21), budget=4)
    plans = [step(scheduler) for _ in range(3)]
    assert [[(chunk.start, chunk.count) for chunk in plan.prefill] for plan in plans] == [
        [(0, 1), (0, 3)],
        [(3, 4)],
        [(7, 3)],
    ]
    assert [plan.decode for plan in plans] == [[short], [short], [short, long]]


def test_the_newest_is_preempted_and_resumes_first():
    scheduler, first, second, third = scheduler_with([1] * 6, [2] * 6, [3] * 6, pages=4)
    assert step(scheduler).decode == [first, second]
    plan = step(scheduler)
    assert (plan.preempted, plan.decode, list(scheduler.waiting)) == (1, [first], [second, third])
    scheduler.remove(first)
    plan = step(scheduler)
    assert (plan.admitted, second.tokens) == ([second], [2] * 6 + [9, 9])
    assert [(chunk.start, chunk.count) for chunk in plan.prefill] == [(4, 2)]  # its first page survived in the cache


def test_a_prefix_hit_needs_the_next_token_too():
    scheduler, _ = scheduler_with(range(12))
    step(scheduler)
    for prompt, cached in (([*range(9), 0, 0], 8), ([*range(8), 0, 0, 0], 4), (range(9), 4)):
        scheduler.add(SequenceState(list(prompt)))
        assert step(scheduler).prefill[0].start == cached


def test_equal_prefixes_that_arrive_together_are_prefilled_once():
    scheduler, *_ = scheduler_with(range(14), range(14), [*range(9), 0, 0, 0], [7] * 6)
    chunks = [[(chunk.start, chunk.count) for chunk in step(scheduler).prefill] for _ in range(2)]
    assert chunks == [[(0, 13)], [(12, 1), (8, 3), (0, 5)]]


def test_a_smaller_budget_applies_while_a_reply_is_waiting():
    scheduler, first = scheduler_with(range(20), pages=40)
    scheduler.budget_beside_replies = 6
    assert step(scheduler).prefill[0].count == 19
    scheduler.add(SequenceState([3] * 40))
    assert step(scheduler).prefill[0].count == 6
    scheduler.remove(first)
    assert step(scheduler).prefill[0].count == 33


def test_pages_are_not_shared_before_they_are_written():
    scheduler, first, second = scheduler_with(range(12), range(12))
    scheduler.schedule()
    assert not set(first.pages) & set(second.pages)
    scheduler.remove(first)
    assert not scheduler.pool.cached


def test_max_running_limits_the_batch():
    scheduler, *sequences = scheduler_with(*[[1]] * 3, max_running=2)
    assert step(scheduler).decode == sequences[:2]


class Pressure(RuleBasedStateMachine):
    """Runs random traffic, and writes each token into its slot to show that no request ever gets a wrong page."""

    def __init__(self):
        super().__init__()
        self.scheduler, self.slots = scheduler_with(pages=9, budget=7)[0], {}

    @rule(prompt=st.lists(st.integers(0, 1), min_size=1, max_size=6), shared=st.integers(0, 12))
    def add(self, prompt, shared):
        self.scheduler.add(SequenceState([0] * shared + prompt))

    @rule(emitted=st.lists(st.integers(0, 1), min_size=1, max_size=3))
    def step(self, emitted):
        busy = bool(self.scheduler.running or self.scheduler.waiting)
        plan = step(self.scheduler, emitted)
        assert bool(plan.prefill or plan.decode) == busy
        spans = [(chunk.sequence, chunk.start, chunk.count) for chunk in plan.prefill]
        for sequence, start, count in spans + [(s, s.computed - len(emitted), len(emitted)) for s in plan.decode]:
            for at in range(start, start + count):
                assert self.scheduler.pool.holders[sequence.pages[at // 4]] == 1
                self.slots[sequence.pages[at // 4], at % 4] = sequence.tokens[: at + 2]
        for sequence in [sequence for sequence in plan.decode if len(sequence.tokens) > 28]:
            self.scheduler.remove(sequence)

    @precondition(lambda self: self.scheduler.running or self.scheduler.waiting)
    @rule(data=st.data())
    def abort(self, data):
        self.scheduler.remove(data.draw(st.sampled_from([*self.scheduler.running, *self.scheduler.waiting])))

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data())
    def preempt(self, data):
        self.scheduler.preempt(data.draw(st.sampled_from(self.scheduler.running)))

    @invariant()
    def every_page_is_accounted_for(self):
        check_ledger(self.scheduler)
        for sequence in self.scheduler.running:
            for at in range(sequence.computed):
                assert self.slots[sequence.pages[at // 4], at % 4] == sequence.tokens[: at + 2]


TestPressure = Pressure.TestCase
TestPressure.settings = settings(max_examples=60, stateful_step_count=60, derandomize=True, deadline=None)
