"""Sends an evaluation's requests to a server, and finds out how many drafts each reply accepted.

vLLM, serve-head and llama.cpp count drafts in Prometheus counters, which are read around each request. llama.cpp does
so only with --metrics, but it also gives the counts of each reply in its `timings`.
"""

from __future__ import annotations

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.endpoint import DraftTimings, Endpoint, EndpointRefusal, EndpointReply
from ..loading import Models
from ..params import SamplingParams
from ..remote_replies import remote_reply
from ..request import Request
from .prompts import PromptTurn
from .results import Reply

OTHERS_SHARE = 0.05  # warn if the server generated more than this share of our tokens for other clients
WARM_UP_TOKENS = 16
CATCH_UP_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.3, 1, 2)  # the counters move a little after the reply has been sent
PREFIXES = ("vllm:", "llamacpp:")
COUNTERS = {
    "generation_tokens_total": "generated",
    "tokens_predicted_total": "generated",  # llama.cpp's name
    "spec_decode_num_drafts_total": "rounds",  # only those that had a draft
    "spec_decode_num_draft_tokens_total": "drafted",
    "spec_decode_num_accepted_tokens_total": "accepted",
}
BY_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
LLAMA_CPP_EXACT_COUNT = 900_000  # it prints six digits, so its counters are rounded once they reach a million


@dataclass
class DraftCounts:
    """The values of a server's counters, or how far they moved during some replies."""

    totals: Counter[str] = field(default_factory=Counter)  # under the short names of COUNTERS
    by_position: Counter[int] = field(default_factory=Counter)  # the rounds that accepted draft 0, draft 1, and so on

    @staticmethod
    def sum(parts: Iterable[DraftCounts]) -> DraftCounts:
        total = DraftCounts()
        for part in parts:
            total.totals.update(part.totals)
            total.by_position.update(part.by_position)
        return total

    @staticmethod
    def from_timings(timings: DraftTimings) -> DraftCounts:
        """Count a reply's rounds, with or without drafts.

        The prefill gives the first token, and every round gives one token besides the drafts that it accepts.
        """
        rounds = max(timings.generated - 1 - timings.accepted, 1 if timings.drafted else 0)
        return DraftCounts(Counter(rounds=rounds, **timings._asdict()))

    def since(self, earlier: DraftCounts) -> DraftCounts:
        """Return the change. Positions that did not move are kept, because their number is the server's depth."""
        change = DraftCounts.sum([self])
        change.totals.subtract(earlier.totals)
        change.by_position.subtract(earlier.by_position)
        return change

    @property
    def length(self) -> float | None:
        return 1 + self.totals["accepted"] / self.totals["rounds"] if self.totals["rounds"] > 0 else None

    @property
    def chain_depth(self) -> int | None:
        """Return the depth if the server drafts the same chain in every round, allowing for shorter last rounds."""
        drafts_per_round = self.totals["drafted"] / self.totals["rounds"]
        depth = len(self.by_position) or round(drafts_per_round)
        most = depth if self.by_position else 1.1 * depth  # timings miss a last round whose own token was cut off
        return depth if depth and 0.8 * depth <= drafts_per_round <= most else None


def parse_counts(text: str) -> DraftCounts | None:
    """Read the counters from a /metrics page, summed over the server's engines. Return None if it has none."""
    from prometheus_client.parser import text_string_to_metric_families

    counts = DraftCounts()
    wanted = tuple(prefix + name for prefix in PREFIXES for name in (*COUNTERS, BY_POSITION))
    lines = "\n".join(line for line in text.splitlines() if line.startswith(wanted))
    try:
        for sample in (sample for family in text_string_to_metric_families(lines) for sample in family.samples):
            name = sample.name.partition(":")[2]
            if name == BY_POSITION:
                counts.by_position[int(sample.labels["position"])] += int(sample.value)
            elif name in COUNTERS:
                counts.totals[COUNTERS[name]] += int(sample.value)
    except (ValueError, LookupError, OverflowError):
        return None
    return counts if counts.totals else None


class ServerReply(NamedTuple):
    tokens: list[int]
    seconds: float
    counts: DraftCounts


class TimedTurn(NamedTuple):
    reply: Reply
    counts: DraftCounts


class ServerClient:
    """Sends one request at a time, and attributes the movement of the server's counters to it."""

    def __init__(self, endpoint: Endpoint, models: Models) -> None:
        self._endpoint, self._source = endpoint, models.source
        self.context = min(models.max_model_len, endpoint.context or models.max_model_len)
        # A server may cache prefixes, and draft from earlier replies. Cache salts keep a timed request from using
        # what earlier evaluations, untimed requests or another copy of its prompt left behind.
        self._salt: str | None = secrets.token_hex(8)
        self._latest: DraftCounts | None = None  # stays None if the server has no counters
        self._others_tokens = 0  # that the server generated for other clients in the meantime
        self._gives_ids = True
        self.is_ours = endpoint.card.get("owned_by") == "drafthead"
        self.counts_from_timings = False  # if so, the counts include the rounds without a draft

    def warm_up(self) -> None:
        """Send a short request, and stop sending cache salts if the server refuses them."""
        prompt = self._source.tokenizer.encode("Hello")
        params = SamplingParams(temperature=0, max_tokens=WARM_UP_TOKENS)
        try:
            self._complete(prompt, params, "untimed")
        except EndpointRefusal as refusal:
            if "cache_salt" not in refusal.cause:
                raise
            self._salt = None
            self._complete(prompt, params, "untimed")

    def start_counting(self) -> None:
        counts = parse_counts(self._endpoint.metrics() or "")
        is_rounded = counts and self._endpoint.is_llama_cpp and max(counts.totals.values()) > LLAMA_CPP_EXACT_COUNT
        self._latest = None if is_rounded else counts

    def ask(self, turn: PromptTurn, request: Request, partition: str, expected: list[int]) -> ServerReply:
        """Time one request. A server that returns only text is credited with the `expected` tokens if its text fits."""
        started = time.perf_counter()
        if turn.own:
            reply = remote_reply(self._endpoint, self._source.tokenizer, request, **self._salted(partition))
        else:
            reply = self._complete(request.prompt, request.params, partition)
        self._gives_ids &= not reply.is_retokenized
        seconds, tokens = time.perf_counter() - started, reply.token_ids
        if reply.is_retokenized and reply.text == self._source.tokenizer.decode(expected, skip_special_tokens=True):
            tokens = expected
        counts = self._count_reply(None if reply.is_retokenized else len(tokens))
        if reply.timings and "rounds" not in counts.totals:
            counts, self.counts_from_timings = DraftCounts.from_timings(reply.timings), True
        return ServerReply(tokens, seconds, counts)

    def _salted(self, partition: str) -> dict[str, object]:
        return {"cache_salt": f"{self._salt} {partition}"} if self._salt else {}

    def _complete(self, prompt: Sequence[int], params: SamplingParams, partition: str) -> EndpointReply:
        """Send a request with the settings that transformers had, since the server's defaults may differ."""
        resolved = params.resolved(self._source.generation_config)
        extra = self._salted(partition)
        if resolved.repetition_penalty != 1:
            extra["repetition_penalty"] = resolved.repetition_penalty
        penalties = {"presence_penalty": resolved.presence_penalty, "frequency_penalty": resolved.frequency_penalty}
        extra |= {name: value for name, value in penalties.items() if value}
        if params.temperature:
            cutoffs = {"top_p": resolved.top_p, "top_k": resolved.top_k, "min_p": resolved.min_p}
            extra |= {name: value for name, value in cutoffs.items() if value}
        assert params.max_tokens is not None
        seed = params.seed if params.temperature else None
        return self._endpoint.complete(prompt, params.max_tokens, params.temperature or 0, seed, **extra)

    def _count_reply(self, length: int | None) -> DraftCounts:
        """Wait until the counters include the latest reply, whose `length` may be unknown, and return their change."""
        earlier = self._latest
        if earlier is None:
            return DraftCounts()
        for pause in CATCH_UP_SECONDS:
            time.sleep(pause)
            self._latest = parse_counts(self._endpoint.metrics() or "") or earlier
            change = self._latest.since(earlier)
            if "generated" not in change.totals or change.totals["generated"] >= (length or 1):
                break
        self._others_tokens += max(0, change.totals["generated"] - length) if length else 0
        return change

    def warnings(self, timed: list[TimedTurn], has_divergences: bool) -> list[str]:
        """Say what about this server makes the figures missing or unreliable."""
        tokens, warnings = sum(len(turn.reply.pieces) for turn in timed), []
        if tokens and self._latest is None and not self.counts_from_timings:
            warnings.append(
                "acceptance is unknown: the server has no /metrics with counters of drafts (spec_decode_*), and its "
                "replies have no timings. Start vLLM without --disable-log-stats, and give the URL of the server "
                "itself, not of a gateway."
            )
        elif tokens and not any(turn.counts.totals["drafted"] for turn in timed):
            warnings.append("the server counts no drafts, so it is not decoding speculatively.")
        if self._others_tokens > OTHERS_SHARE * tokens:
            warnings.append(
                f"the server generated {self._others_tokens} tokens for others during the evaluation, and they count "
                "in its acceptance and its speed. Evaluate it while it is idle."
            )
        if has_divergences and not self._gives_ids:
            warnings.append(
                "the server returns no token ids, so its text was tokenized again. That alone can cause a divergence."
            )
        return warnings
