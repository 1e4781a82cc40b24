"""Engines for tests, and ways to put them under stress: scripted drafters, a late device, poisoned KV and a ledger.

This is the only test file that reaches inside an engine.
"""

import contextlib
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch

from drafthead.kernels.cpu import replay
from drafthead.serve import Engine
from drafthead.serve.drafting.protocol import Drafter
from drafthead.serve.drafting.tree import Drafts
from drafthead.serve.execution import executor as executor_module

SMALL = {"dtype": "float64", "device": "cpu", "block_size": 4, "kv_cache_tokens": 4096, "lookup": False}


def engine(target, *args, drafter=None, **options):
    """Start a small engine on a model's folder or on loaded `Models`. `drafter` is a scripted one, such as `Oracle`."""
    if drafter:
        options["drafter"] = lambda *_: drafter
    return Engine(target, *args, **SMALL | options)


def executor_of(engine):
    """Return the device side of the engine. Its `graphs` maps each recorded layout to its replay."""
    return engine._loop.executor


def scheduler_of(engine):
    return engine._loop.scheduler


def target_of(engine):
    return executor_of(engine).runner.target


def drafter_of(engine):
    return executor_of(engine).runner.drafter


def force_shapes(engine, shapes=None):
    """Make the rounds cycle through `shapes`, which by default are all the shapes that the options allow."""
    planner = engine._loop.planner
    cycle = itertools.cycle(shapes or planner.shapes)
    planner.policies = [mock.Mock(choose=lambda *_: next(cycle))]


def preempt_every(engine, steps):
    """Preempt all running requests once in that many steps. Their pages stay in the prefix cache."""
    loop, counter = engine._loop, itertools.count(1)
    step = loop.step

    def interrupted_step():
        if next(counter) % steps == 0:
            loop.preempt_all()
        return step()

    loop.step = interrupted_step


def record_rounds(engine):
    """Return a list that receives the `RoundInput` of every round from here on."""
    executor, rounds = executor_of(engine), []
    launch = executor.launch
    executor.launch = lambda round_input: rounds.append(round_input) or launch(round_input)
    return rounds


class Oracle(Drafter):
    """Drafts `texts[i]` for the request with seed i. Its drafts are right, except at depth `wrong_at`.

    In a tree, the first nodes are wrong children of the root, so that the accepted nodes' KV has to move.
    """

    branches = True

    def __init__(self, texts, wrong_at=None, device="cpu"):
        width = max(map(len, texts)) + 20
        self.texts = torch.tensor([text + [0] * (width - len(text)) for text in texts], device=device)
        self.wrong_at = wrong_at

    def propose(self, batch, kv):
        depth, decoys = batch.shape.depth, batch.shape.drafts - batch.shape.depth
        steps = torch.arange(depth, device=self.texts.device)
        texts = self.texts[batch.sampling.seed.clamp(max=len(self.texts) - 1)]  # start-up checks have seeds too
        right = texts.gather(1, batch.prefix[:, None] + 1 + steps)
        wrong = right[:, :1] ^ (1 + torch.arange(decoys, device=steps.device))
        chain = right if self.wrong_at is None else right ^ (steps == self.wrong_at)
        parents = torch.cat((steps.new_zeros(decoys), (steps + decoys) * (steps > 0)))
        return Drafts(torch.cat((wrong, chain), 1), parents.expand(len(right), -1))


class Constant(Drafter):
    """Drafts the same tokens in every round."""

    branches = True

    def __init__(self, tokens, parents=None):
        self.tokens, self.parents = torch.tensor(tokens), torch.tensor(parents or range(len(tokens)))

    def propose(self, batch, kv):
        return Drafts(*(x.expand(len(batch), -1) for x in (self.tokens, self.parents)))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class LateQueue:
    """A device that works on a thread of its own and, like a GPU, never gives work back.

    Every third task starts at once, and races the host. The others start only when the host waits for them.
    """

    is_concurrent = True

    def __init__(self):
        self.thread, self.gates, self.futures, self.submitted = ThreadPoolExecutor(1), [], [], 0

    @property
    def unfinished(self):
        return sum(not future.done() for future in self.futures)

    def submit(self, work):
        gate, self.submitted = threading.Event(), self.submitted + 1
        if self.submitted % 3 == 0:
            gate.set()
        future = self.thread.submit(lambda: gate.wait(60) and torch.no_grad()(work)())
        self.gates, self.futures = [*self.gates, gate], [*self.futures, future]
        gates = self.gates

        def result():
            for earlier in gates:
                earlier.set()
            return future.result()

        return SimpleNamespace(result=result, seconds=1e-3)

    def withdraw_all(self):
        return False

    def clear(self):
        for gate, future in zip(self.gates, self.futures):
            gate.set()
            future.exception()
        self.gates, self.futures = [], []


@contextlib.contextmanager
def late_device():
    """Make the engines that start or swap their heads in this context run on one `LateQueue`, and yield that."""
    queue = LateQueue()

    def capture(function):
        queue.clear()  # a recording runs on this thread
        return replay.capture(function)

    with mock.patch.multiple(executor_module, queue_for=lambda _: queue, capture_for=lambda _: capture):
        try:
            yield queue
        finally:
            queue.clear()


def check_ledger(scheduler):
    """Assert that every page and every request index is accounted for exactly once."""
    tables = [(scheduler.pool, [sequence.pages for sequence in scheduler.running])]
    if scheduler.window:
        tables.append((scheduler.window.pool, [filter(None, sequence.window_pages) for sequence in scheduler.running]))
    for pool, by_request in tables:
        held = Counter(itertools.chain(*by_request))
        assert held == pool.holders
        assert sorted([*pool.free, *pool.cached, *held]) == list(range(1, pool.num_pages + 1))
        assert set(pool.cached) <= set(pool.key_of) <= {*pool.cached, *held}
        assert {page: key for key, page in pool.page_of.items()} == pool.key_of
    assert not any(sequence.pages or sequence.window_pages for sequence in scheduler.waiting)
    indices = [*scheduler.free_indices, *(sequence.request_index for sequence in scheduler.running)]
    assert sorted(indices) == list(range(len(indices)))


def poison(engine):
    """Before every launch, check the ledger and fill with NaN every slot that holds no final KV."""
    loop, launch = engine._loop, engine._loop._launch
    size = loop.scheduler.page_size

    def poisoned_launch():
        assert not getattr(loop.executor.queue, "unfinished", 0), "pages are handed out while the device may use them"
        check_ledger(loop.scheduler)
        for index, cache in enumerate((loop.executor.cache.target, loop.executor.cache.drafter)):
            window = index and loop.scheduler.window
            dead = torch.ones(cache.shape[1] // size, size, dtype=torch.bool)
            dead[list((window or loop.scheduler).pool.key_of)] = False
            for request in loop.scheduler.running:
                entries = torch.arange(request.observed if index else request.computed)
                pages = torch.tensor(request.window_pages if window else request.pages)
                dead[pages[entries // size], entries % size] = False
            cache[:, dead.flatten()] = torch.nan
            if window:  # the deeper layers' first rows attend to the scratch page, but no draft may depend on them
                cache[:, :size] = 100
        return launch()

    loop._launch = poisoned_launch
    return engine


def assert_same(results, expected, tolerance=1e-9):
    """Assert that the results are equal. By default, logprobs may differ by float64's rounding error."""
    assert len(results) == len(expected)
    for ours, theirs in zip(results, expected):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        assert (ours.logprobs is None) == (theirs.logprobs is None)
        for one, other in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
            assert (one.token_id, list(one.top)) == (other.token_id, list(other.top))
            pairs = zip([one.logprob, *one.top.values()], [other.logprob, *other.top.values()])
            assert all(abs(a - b) <= tolerance for a, b in pairs)
