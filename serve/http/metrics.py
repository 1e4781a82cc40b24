"""Prometheus metrics under vLLM's names, and the periodic log line."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...base.stats import Stats
from ..engine import Engine
from ..request import Delta, Request

logger = logging.getLogger(__name__)
LABELS = ["model_name", "engine"]
_SECONDS = [scale * step for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [scale * step for scale in (1, 10, 100, 1000, 10_000, 100_000) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between rounds of one request.",
    "request_time_per_output_token_seconds": "A request's mean time a token, after the first round.",
    "request_queue_time_seconds": "From arrival to admission.",
    "request_prefill_time_seconds": "From admission to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_prompt_tokens": "Tokens a prompt.",
    "request_generation_tokens": "Tokens a reply.",
}
DRAFTS_TO_JUDGE = 500


class Metrics:
    """The engine's thread writes; scrapes read the snapshot that `refresh` leaves."""

    def __init__(self, engine: Engine, model_name: str, log_interval: float) -> None:
        self.engine, self.model_name, self.log_interval = engine, model_name, log_interval
        self._labels = [model_name, "0"]
        self.registry = CollectorRegistry()
        self._histograms = {
            name: Histogram(
                f"vllm:{name}", text, LABELS, registry=self.registry, buckets=_SECONDS if "seconds" in name else _TOKENS
            ).labels(*self._labels)
            for name, text in _HISTOGRAMS.items()
        }
        self._finished = Counter(
            "vllm:request_success", "Finished requests.", [*LABELS, "finished_reason"], registry=self.registry
        )
        self.advice: object = "Train it on yours, with train-head --data."  # for a head that does poorly
        self._judged_head = engine.head_config
        self._token_times: dict[Request, tuple[float, float]] = {}  # the first and the latest
        self._logged_at, self._logged, self._judged = time.monotonic(), Stats(), Stats()
        self.refresh()
        self.registry.register(self)  # type: ignore[arg-type]
        ProcessCollector(registry=self.registry)

    def observe(self, delta: Delta) -> None:
        request, now, values = delta.request, time.monotonic(), dict[str, float]()
        first, latest = self._token_times.pop(request, (now, None))
        if delta.token_ids and latest is None:
            values["time_to_first_token_seconds"] = now - request.arrived_at
            values["request_queue_time_seconds"] = delta.admitted_at - request.arrived_at
            values["request_prefill_time_seconds"] = now - delta.admitted_at
        elif delta.token_ids and latest is not None:
            values["inter_token_latency_seconds"] = now - latest
        if delta.finish_reason:
            self._finished.labels(*self._labels, delta.finish_reason).inc()
            values["e2e_request_latency_seconds"] = now - request.arrived_at
            values["request_prompt_tokens"], values["request_generation_tokens"] = (
                len(request.prompt),
                delta.generated,
            )
            if latest is not None:
                values["request_decode_time_seconds"] = now - first
                values["request_time_per_output_token_seconds"] = (now - first) / max(delta.generated - 1, 1)
        else:
            self._token_times[request] = first, now
        for name, value in values.items():
            self._histograms[name].observe(value)

    def refresh(self) -> None:
        self.running, self.waiting, self.kv_usage = self.engine.load
        self.stats = self.engine.stats.copy()
        self.stats.max_depth = self.engine.max_depth
        if (elapsed := time.monotonic() - self._logged_at) >= self.log_interval:
            self._log(self.stats.since(self._logged), elapsed)
            self._logged_at, self._logged = time.monotonic(), self.stats
        if self.engine.head_config is not self._judged_head:  # a new head does not answer for the old one's rounds
            self._judged_head, self._judged = self.engine.head_config, self.stats
        if self.stats.model_rounds - self._judged.model_rounds >= DRAFTS_TO_JUDGE:
            self._judge(self.stats.since(self._judged))
            self._judged = self.stats

    def _log(self, recent: Stats, seconds: float) -> None:
        if recent.rounds:
            logger.info(
                "%.1f tok/s, %d running, %d waiting, KV %.0f%% | draft acceptance rate %.1f%%, mean "
                "acceptance length %.2f, "
                "accepted %d of %d drafted, by position %s",
                recent.generated_tokens / seconds, self.running, self.waiting, 100 * self.kv_usage,
                100 * recent.accepted_tokens / max(recent.draft_tokens, 1), recent.mean_acceptance_length,
                recent.accepted_tokens, recent.draft_tokens,
                " ".join(f"{rate:.2f}" for rate in recent.acceptance_by_position),
            )  # fmt: skip

    def _judge(self, recent: Stats) -> None:
        """Compares first drafts only, because "auto" may rightly draft less deep than the head was measured.

        Rounds that lookup foretold are left out, since its hits would hide a useless head.
        """
        head = self._judged_head
        if head is None or head.acceptance_length is None:
            return
        recorded, seen = head.acceptance_length, recent.model_hits / recent.model_rounds
        expected = min(
            (rate / 100 for rate in range(101)), key=lambda rate: abs(1 + rate + rate**2 + rate**3 - recorded)
        )
        if seen < expected / 2:
            logger.warning(
                "warning: %.0f%% of the last %d first drafts were accepted, where the head's recorded acceptance "
                "length (%.2f) implies about %.0f%%. This traffic may be unlike its training data. %s",
                100 * seen, recent.model_rounds, recorded, 100 * expected, self.advice,
            )  # fmt: skip

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        values = [
            (GaugeMetricFamily, "num_requests_running", "Requests that hold KV pages.", self.running),
            (GaugeMetricFamily, "num_requests_waiting", "Requests in the queue.", self.waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "Share of KV pages held, from 0 to 1.", self.kv_usage),
            (GaugeMetricFamily, "gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", self.kv_usage),
            (CounterMetricFamily, "prompt_tokens", "Prompt tokens admitted.", stats.prompt_tokens),
            (CounterMetricFamily, "generation_tokens", "Tokens emitted.", stats.generated_tokens),
            (CounterMetricFamily, "prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prompt_tokens),
            (CounterMetricFamily, "prefix_cache_hits", "Tokens found in the prefix cache.", stats.cached_tokens),
            (CounterMetricFamily, "num_preemptions", "Requests sent back to the queue.", stats.preemptions),
            (CounterMetricFamily, "corrupted_requests", "Requests failed for NaN logits.", stats.failed_requests),
            (CounterMetricFamily, "spec_decode_num_drafts", "Rounds that had a draft.", stats.drafts),
            (CounterMetricFamily, "spec_decode_num_draft_tokens", "Draft tokens verified.", stats.draft_tokens),
            (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Draft tokens accepted.", stats.accepted_tokens),
        ]
        for kind, name, text, value in values:
            family = kind(f"vllm:{name}", text, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family
        family = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Drafts accepted, by depth.", labels=[*LABELS, "position"]
        )
        for position, count in enumerate(stats.accepted_by_position):
            family.add_metric([*self._labels, str(position)], count)
        yield family
