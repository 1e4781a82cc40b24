"""Decides how many prompts an evaluation takes under a time limit. No other module reads the limit.

transformers is by far the slowest step, so it answers as many prompts as fit in a share of the time, and those are
compared and timed. Acceptance is measured last, on as many prompts as fit in the time that is left.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import TypeVar

Item = TypeVar("Item")

REFERENCE_SHARE = 1 / 3  # of the time that is left once the reference has loaded
MIN_COMPARED_TOKENS = 16  # these are compared however little time there is
TIMED_TOKENS = 4  # the length of the reply from which the reference's speed is first estimated
TIMED_PROMPTS = 2  # replies are shortened until this many fit, since an interval on the speed needs two
# The engine decodes several times faster than the reference, but each of its passes prefills a prompt hardly faster.
PREFILL_WEIGHT = 2.5  # so a second of the reference's prefill counts as this many of its share
GROWTH = 4  # a batch has at most this many times the prompts of those before it, from which its time is estimated


class TimeLimit:
    """Counts down `seconds` from when it is created. With None, every method allows all that is asked for."""

    def __init__(self, seconds: float | None) -> None:
        self._end = None if seconds is None else monotonic() + seconds
        self._reply_seconds = math.inf  # the longest that the reference takes to decode a reply, once that is known

    def tokens_to_compare(self, max_tokens: int, generate: Callable[[int], int]) -> int:
        """Return `max_tokens`, or fewer if two replies of that length would take the reference too long.

        `generate(n)` has the reference generate up to n tokens, and returns how many it did.
        """
        if self._end is None:
            return max_tokens
        started = monotonic()
        generated = generate(TIMED_TOKENS)
        seconds_per_token = (monotonic() - started) / generated
        affordable = _count_fitting(REFERENCE_SHARE * (self._end - monotonic()), seconds_per_token)
        tokens = min(max_tokens, max(affordable // TIMED_PROMPTS, MIN_COMPARED_TOKENS))
        self._reply_seconds = tokens * seconds_per_token
        return tokens

    def prompts_to_compare(self, prompts: Sequence[Item]) -> Iterator[Item]:
        """Yield prompts while the reference's share of the time lasts, and at least one.

        The caller answers each prompt before it asks for the next, which shows how long a prompt takes.
        """
        started = monotonic()
        for count, prompt in enumerate(prompts, 1):
            yield prompt
            if self._end is not None:
                share, spent = REFERENCE_SHARE * (self._end - started), monotonic() - started
                prefill_seconds = max(0.0, spent - count * self._reply_seconds)
                spent += (PREFILL_WEIGHT - 1) * prefill_seconds
                if not _count_fitting(share - spent, spent / count):
                    return

    def batches_to_measure(self, prompts: Sequence[Item], at_least: int) -> Iterator[Sequence[Item]]:
        """Yield batches of prompts until the time is up. The caller decodes each before it asks for the next.

        A batch always runs to its end, because cutting it off would leave only the short replies.
        """
        done, size = 0, len(prompts) if self._end is None else max(at_least, 1)
        while batch := prompts[done : done + size]:
            started = monotonic()
            yield batch
            done += len(batch)
            if self._end is not None:
                seconds_per_prompt = (monotonic() - started) / len(batch)
                size = min(_count_fitting(self._end - monotonic(), seconds_per_prompt), GROWTH * done)


def _count_fitting(seconds: float, seconds_each: float) -> int:
    """Return the number of pieces of work whose total time comes closest to `seconds`."""
    return max(0, round(seconds / max(seconds_each, 1e-6)))
