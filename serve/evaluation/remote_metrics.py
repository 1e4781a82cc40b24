"""What a server's Prometheus counters, under vLLM's names, say about one reply."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field

from ...base.endpoint import Endpoint

CATCH_UP_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.3, 1, 2)  # counters move a little after the reply has been sent
COUNTERS = {
    "vllm:generation_tokens_total": "generated",
    "vllm:spec_decode_num_drafts_total": "rounds",
    "vllm:spec_decode_num_draft_tokens_total": "drafted",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
}
BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"


@dataclass
class DraftCounts:
    totals: Counter[str] = field(default_factory=Counter)  # under the values of COUNTERS. Rounds had a draft
    by_position: Counter[int] = field(default_factory=Counter)  # rounds that accepted that draft, from 0

    def add(self, other: DraftCounts) -> None:
        self.totals.update(other.totals)
        self.by_position.update(other.by_position)

    def since(self, earlier: DraftCounts) -> DraftCounts:
        """Positions that did not move stay, since their number is the server's depth."""
        change = DraftCounts(self.totals.copy(), self.by_position.copy())
        change.totals.subtract(earlier.totals)
        change.by_position.subtract(earlier.by_position)
        return change

    @property
    def length(self) -> float | None:
        return 1 + self.totals["accepted"] / self.totals["rounds"] if self.totals["rounds"] > 0 else None

    @property
    def chain_depth(self) -> int | None:
        """The depth, if the server drafts one chain in every round. A reply's last chains may be shorter."""
        drafts_a_round = self.totals["drafted"] / self.totals["rounds"]
        depth = len(self.by_position) or round(drafts_a_round)
        return depth if 0.8 * depth <= drafts_a_round <= depth else None


def parse_counts(text: str) -> DraftCounts | None:
    """Summed over the server's engines. None if `text` has none of the counters."""
    from prometheus_client.parser import text_string_to_metric_families

    counts = DraftCounts()
    lines = "\n".join(line for line in text.splitlines() if line.startswith((*COUNTERS, BY_POSITION)))
    try:
        for sample in (sample for family in text_string_to_metric_families(lines) for sample in family.samples):
            if sample.name == BY_POSITION:
                counts.by_position[int(sample.labels["position"])] += int(sample.value)
            elif sample.name in COUNTERS:
                counts.totals[COUNTERS[sample.name]] += int(sample.value)
    except (ValueError, LookupError, OverflowError):
        return None
    return counts if counts.totals else None


class ServerMeter:
    """Must be told of every reply that the server gives us, so that it can tell when the counters have caught up."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._latest = self._read()
        self.is_available = self._latest is not None
        self.foreign_tokens = 0  # that the server generated for others in the meantime

    def _read(self) -> DraftCounts | None:
        return parse_counts(self._endpoint.metrics() or "")

    def count_reply(self, tokens: int | None) -> DraftCounts:
        """The counts since the last reply. `tokens` is this one's length, if that is known."""
        earlier = self._latest
        if earlier is None:
            return DraftCounts()
        for pause in CATCH_UP_SECONDS:
            time.sleep(pause)
            self._latest = self._read() or earlier
            change = self._latest.since(earlier)
            if "generated" not in change.totals or change.totals["generated"] >= (tokens or 1):
                break
        self.foreign_tokens += max(0, change.totals["generated"] - tokens) if tokens else 0
        return change
