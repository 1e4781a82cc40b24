"""The head's gain over lookup alone, and the minimum that a user may set for it.

Lookup needs no training, so a head is only worth what it adds to lookup. That is often a few percent, and timing on a
busy machine varies by as much. The minimum therefore also asks for evidence that the gain is real.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...base.stats import Ratio
from .results import Performance

LEAST_SHARE = 0.02  # a head that drafts a smaller share of the tokens cannot be the cause of a measurable gain


def with_gain(performance: Performance, seconds_by_prompt: Sequence[Mapping[str, float]]) -> Performance:
    """Add the gain if lookup alone was timed. Its interval comes from each prompt's seconds in each mode.

    A stall in one mode moves the gain, but it also widens the interval, since the other prompts do not show it.
    """
    rates = performance.tokens_per_second
    if "lookup" not in rates:
        return performance
    gain = rates["speculative"] / rates["lookup"]
    margin = Ratio.of([(seconds["lookup"], seconds["speculative"]) for seconds in seconds_by_prompt]).margin
    interval = None if margin is None else [max(gain - margin, 0.0), gain + margin]
    return replace(performance, gain=gain, gain_interval=interval)


def _doubt_about_gain(performance: Performance) -> str | None:
    """Return the reason why the timing does not prove that the head is faster than lookup alone, if there is one."""
    sources = [source for reply in performance.replies for source in reply.sources]
    if (drafted := sources.count("head")) < LEAST_SHARE * len(sources):
        return f"the head drafted only {drafted} of {len(sources)} tokens, so any gain is timing noise"
    if performance.gain_interval is None:
        return "one prompt cannot tell a gain from timing noise, so use more prompts"
    low, high = performance.gain_interval
    if low <= 1:
        return f"its 95% interval, {low:.2f} to {high:.2f}, does not rule out timing noise, so use more prompts"
    return None


def check_gain(performance: Performance, minimum: float) -> dict[str, Any]:
    """Return the check for `min_gain`. A minimum below 1 allows a head that gains nothing, so it needs no proof."""
    if performance.gain is None:
        return {"passed": False, "summary": f"not measured, and the minimum is {minimum:g}"}
    summary = f"{performance.gain:.3f}, and the minimum is {minimum:g}"
    is_met = bool(performance.gain >= minimum)
    if is_met and minimum >= 1 and (doubt := _doubt_about_gain(performance)):
        return {"passed": False, "summary": f"{summary}, but {doubt}"}
    return {"passed": is_met, "summary": summary}
