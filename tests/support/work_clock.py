"""A clock that only the target's work advances, with about the costs of a small model on a CPU."""

import time

from drafthead.serve.targets.llama import LlamaTarget

PASS, ROW, ATTENTION = 5e-3, 1e-3, 1e-6  # the seconds per pass, per row, and per position before each row


def use_work_clock(monkeypatch, *others):
    """Replace `time.perf_counter` and the clocks named in `others`, and return the new clock."""
    seconds, forward = [0.0], LlamaTarget.__call__

    def counted(self, tokens, rows, *args, **options):
        seconds[0] += PASS + ROW * len(tokens) + ATTENTION * int(rows.positions.sum())
        return forward(self, tokens, rows, *args, **options)

    def clock():
        seconds[0] += 1e-9  # no work takes no time at all
        return seconds[0]

    monkeypatch.setattr(LlamaTarget, "__call__", counted)
    for name in ("perf_counter", *others):
        monkeypatch.setattr(time, name, clock)
    return clock
