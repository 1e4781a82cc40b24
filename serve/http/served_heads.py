"""The heads that a server has drafted with: what identifies each, and how many of its drafts were accepted."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...base.stats import Stats

if TYPE_CHECKING:
    from ...heads.modules import Head

MAX_LISTED_HEADS = 8  # /metrics forgets older heads, so that a nightly refresh does not grow it without end


def head_id(head: Head) -> str:
    """Return a short hash of the head's settings and weights. Every copy of a head has the same one."""
    import torch

    settings = {key: value for key, value in head.config.to_json().items() if key != "target"}  # exports rename it
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for _, tensor in sorted(head.state_dict().items()):
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


@dataclass(frozen=True)
class HeadIdentity:
    id: str
    type: str
    source: str  # the folder that it was read from, with links resolved, or its name on the Hub

    @staticmethod
    def of(head: Head, name: str) -> HeadIdentity:
        path = os.path.expanduser(name)
        return HeadIdentity(
            head_id(head), head.config.head_type, os.path.realpath(path) if os.path.isdir(path) else name
        )


@dataclass(frozen=True)
class Counts:
    """What one head has done, or what all heads have done together."""

    rounds: int = 0
    accepted_tokens: int = 0  # including those that lookup drafted
    first_drafts: int = 0  # rounds in which the head ran, and lookup did not have the next token
    first_drafts_accepted: int = 0
    requests: int = 0

    @staticmethod
    def of(stats: Stats, requests: int) -> Counts:
        return Counts(stats.rounds, stats.accepted_tokens, stats.model_rounds, stats.model_hits, requests)

    def __add__(self, other: Counts) -> Counts:
        return Counts(**{name: count + getattr(other, name) for name, count in vars(self).items()})

    def __sub__(self, other: Counts) -> Counts:
        return Counts(**{name: count - getattr(other, name) for name, count in vars(self).items()})

    @property
    def first_draft_rate(self) -> float:
        return self.first_drafts_accepted / max(self.first_drafts, 1)


@dataclass(frozen=True)
class ServedHeads:
    """Which head is in use, and what each head has done. A swap replaces it whole, so any thread may read it.

    The engine counts only totals. The current head's share is what has been added to them since its turn began.
    """

    current: HeadIdentity
    since: float = field(default_factory=time.time)
    totals_at_swap: Counts = Counts()
    earlier_turns: dict[str, Counts] = field(default_factory=dict)  # by head id, with the most recent head last

    def after_swap(self, new: HeadIdentity, totals: Counts) -> ServedHeads:
        recent_heads = list(self.counts_by_head(totals).items())[1 - MAX_LISTED_HEADS :]
        return ServedHeads(new, time.time(), totals, dict(recent_heads))

    def this_turn(self, totals: Counts) -> Counts:
        return totals - self.totals_at_swap

    def counts_by_head(self, totals: Counts) -> dict[str, Counts]:
        counts = dict(self.earlier_turns)
        counts[self.current.id] = counts.pop(self.current.id, Counts()) + self.this_turn(totals)
        return counts

    def to_json(self) -> dict[str, Any]:
        return vars(self.current) | {"since": int(self.since)}

    def metrics(self, labels: dict[str, str], totals: Counts) -> Iterator[Metric]:
        head = self.current
        identity = labels | {"head": head.id, "type": head.type, "source": head.source}
        info = GaugeMetricFamily("drafthead:head_info", "The head in use.", labels=list(identity))
        info.add_metric(list(identity.values()), 1)
        yield info
        texts = {
            "rounds": "Rounds of one request while this head was in use.",
            "accepted_tokens": "Draft tokens accepted in those rounds, including lookup's.",
            "first_drafts": "Rounds in which this head ran, and lookup did not have the next token.",
            "first_drafts_accepted": "Those of the first drafts that were accepted.",
        }
        for name, text in texts.items():
            family = CounterMetricFamily(f"drafthead:head_{name}", text, labels=[*labels, "head"])
            for each_id, counts in self.counts_by_head(totals).items():
                family.add_metric([*labels.values(), each_id], getattr(counts, name))
            yield family
