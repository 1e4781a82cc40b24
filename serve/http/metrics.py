"""Prometheus metrics under vLLM's names, the periodic statistics line, and the warning about a poor head."""

from __future__ import annotations

import logging
import os
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...base.stats import Stats
from ..core import EngineCore
from ..request import Delta, Request
from .served_heads import Counts, ServedHeads

logger = logging.getLogger(__name__)
LABELS = ["model_name", "engine"]
_SECONDS = [scale * step for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [scale * step for scale in (1, 10, 100, 1000, 10_000, 100_000) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "Time from a request's arrival to its first token.",
    "inter_token_latency_seconds": "Time between two rounds of the same request.",
    "request_time_per_output_token_seconds": "A request's mean time per token, after its first round.",
    "request_queue_time_seconds": "Time that a request waited in the queue.",
    "request_prefill_time_seconds": "Time from leaving the queue to the first token.",
    "request_decode_time_seconds": "Time from a request's first token to its last.",
    "e2e_request_latency_seconds": "Time from a request's arrival to its last token.",
    "request_prompt_tokens": "Number of tokens per prompt.",
    "request_generation_tokens": "Number of tokens per reply.",
}
ROUNDS_PER_ACCEPTANCE_CHECK = 500


@dataclass(frozen=True)
class RetrainingAdvice:
    """The end of the warning about a poor head: a command that trains the head on this server's traffic."""

    target: str
    head: str
    records: str | None = None
    is_watched: bool = False
    quantization: str | None = None
    trust_remote_code: bool = False
    is_overridden: bool = False  # whether --taps or --rope-theta corrects the head, which train-head cannot do

    def __str__(self) -> str:
        # The name is new each time, because train-head refuses a folder that already holds a run.
        output = time.strftime("runs/refreshed-%Y%m%d-%H%M%S")
        target, head = _from_anywhere(self.target), _from_anywhere(self.head)
        records = _from_anywhere(self.records) if self.records else "records"
        words = ["train-head", "--target", target, "--data", records, "--time", "10m", "--output", output]
        words += [] if self.is_overridden else [f"head.init_from={head}"]
        words += [f"quantization={self.quantization}"] if self.quantization else []
        words += ["trust_remote_code=true"] if self.trust_remote_code else []
        commands = [words]
        if self.is_overridden:
            then = f", and serve {output}/head without --taps and --rope-theta"
        elif self.is_watched and _can_copy_into(Path(head)):
            then = f", keep a copy of it in {output}/previous-head, and swap the new one in"
            commands += [["cp", "-R", f"{head}/.", f"{output}/previous-head"], ["cp", "-R", f"{output}/head/.", head]]
        else:
            then = f", and serve {output}/head"
        first = "Train it on this traffic" if self.records else "Serve with --record records for a while, then train it"
        return f"{first}{then}:\n  {' && '.join(map(shlex.join, commands))}"


def _from_anywhere(name: str) -> str:
    """Make a path absolute, since the command will be run in another terminal. A Hub name stays as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def _can_copy_into(folder: Path) -> bool:
    """Return whether cp can write there, without changing other files through links, as in the Hub's cache."""
    try:
        files = [path for path in folder.iterdir() if not path.is_dir()]
        has_links = any(path.is_symlink() or path.stat().st_nlink > 1 for path in files)
    except OSError:
        return False
    return not has_links and all(os.access(path, os.W_OK) for path in (folder, *files))


class Metrics:
    """The server's metrics. The engine's thread updates them, and a scrape reads the snapshot that `refresh` took."""

    def __init__(self, engine: EngineCore, model_name: str, log_interval: float) -> None:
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
        self.advice: RetrainingAdvice | str = "Train it on your traffic with train-head --data."
        self.heads: ServedHeads | None = None  # This is set once the head has been identified, if there is one.
        self.rollbacks, self._finished_requests = 0, 0
        # This holds the times of each open request's first and latest token.
        self._token_times: dict[Request, tuple[float, float]] = {}
        self._logged_at, self._stats_at_log = time.monotonic(), Stats()
        self._checked_head, self._stats_at_check = engine.head_config, Stats()
        self.refresh()
        self.registry.register(self)  # type: ignore[arg-type]
        ProcessCollector(registry=self.registry)

    @property
    def totals(self) -> Counts:
        return Counts.of(self.stats, self._finished_requests)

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
            self._finished_requests += 1
            values["e2e_request_latency_seconds"] = now - request.arrived_at
            values["request_prompt_tokens"] = len(request.prompt)
            values["request_generation_tokens"] = delta.generated
            if latest is not None:
                values["request_decode_time_seconds"] = now - first
                values["request_time_per_output_token_seconds"] = (now - first) / max(delta.generated - 1, 1)
        else:
            self._token_times[request] = first, now
        for name, value in values.items():
            self._histograms[name].observe(value)

    def refresh(self) -> None:
        """Take a snapshot of the engine's statistics, and log the statistics line or the warning if one is due."""
        self.running, self.waiting, self.kv_usage = self.engine.load
        self.stats = self.engine.stats.copy()
        self.stats.max_depth = self.engine.max_depth
        if (elapsed := time.monotonic() - self._logged_at) >= self.log_interval:
            self._log_statistics(self.stats.since(self._stats_at_log), elapsed)
            self._logged_at, self._stats_at_log = time.monotonic(), self.stats
        if self.engine.head_config is not self._checked_head:  # A new head is not blamed for the old head's rounds.
            self._checked_head, self._stats_at_check = self.engine.head_config, self.stats
        if self.stats.model_rounds - self._stats_at_check.model_rounds >= ROUNDS_PER_ACCEPTANCE_CHECK:
            self._warn_of_low_acceptance(self.stats.since(self._stats_at_check))
            self._stats_at_check = self.stats

    def _log_statistics(self, recent: Stats, seconds: float) -> None:
        if recent.rounds:
            logger.info(
                "%.1f tok/s, %d running, %d waiting, KV %.0f%% | draft acceptance rate %.1f%%, "
                "mean acceptance length %.2f, accepted %d of %d drafted, by position %s",
                recent.generated_tokens / seconds, self.running, self.waiting, 100 * self.kv_usage,
                100 * recent.accepted_tokens / max(recent.draft_tokens, 1), recent.mean_acceptance_length,
                recent.accepted_tokens, recent.draft_tokens,
                " ".join(f"{rate:.2f}" for rate in recent.acceptance_by_position),
            )  # fmt: skip

    def _warn_of_low_acceptance(self, recent: Stats) -> None:
        """Warn if the head's first draft token is accepted less than half as often as it was after training.

        Only the first position counts, because "auto" may rightly draft less deeply than the evaluation did. Rounds
        won by an n-gram draft are left out, because their hits would hide a useless head.
        """
        head = self._checked_head
        if head is None or head.acceptance_length is None:
            return
        observed_rate = recent.model_hits / recent.model_rounds
        expected_rate = _implied_acceptance_rate(head.acceptance_length)
        if observed_rate < expected_rate / 2:
            logger.warning(
                "warning: only %.0f%% of the head's last %d first drafts were accepted, although its recorded "
                "acceptance length (%.2f) implies about %.0f%%. This traffic may be unlike its training data. %s",
                100 * observed_rate, recent.model_rounds, head.acceptance_length, 100 * expected_rate, self.advice,
            )  # fmt: skip

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges and counters. The Prometheus registry calls this on every scrape."""
        stats = self.stats
        values = [
            (GaugeMetricFamily, "num_requests_running", "Requests that hold KV pages.", self.running),
            (GaugeMetricFamily, "num_requests_waiting", "Requests in the queue.", self.waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "Share of KV pages in use, from 0 to 1.", self.kv_usage),
            (GaugeMetricFamily, "gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", self.kv_usage),
            (CounterMetricFamily, "prompt_tokens", "Prompt tokens received.", stats.prompt_tokens),
            (CounterMetricFamily, "generation_tokens", "Tokens generated.", stats.generated_tokens),
            (CounterMetricFamily, "prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prompt_tokens),
            (CounterMetricFamily, "prefix_cache_hits", "Tokens found in the prefix cache.", stats.cached_tokens),
            (CounterMetricFamily, "num_preemptions", "Requests sent back to the queue.", stats.preemptions),
            (CounterMetricFamily, "corrupted_requests", "Requests that ended in an error.", stats.failed_requests),
            (CounterMetricFamily, "spec_decode_num_drafts", "Rounds that had a draft.", stats.drafts),
            (CounterMetricFamily, "spec_decode_num_draft_tokens", "Draft tokens verified.", stats.draft_tokens),
            (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Draft tokens accepted.", stats.accepted_tokens),
        ]
        for kind, name, text, value in values:
            family = kind(f"vllm:{name}", text, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family
        family = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted at each position.",
            labels=[*LABELS, "position"],
        )
        for position, count in enumerate(stats.accepted_by_position):
            family.add_metric([*self._labels, str(position)], count)
        yield family
        if (heads := self.heads) is not None:
            yield from heads.metrics(dict(zip(LABELS, self._labels)), self.totals)
            family = CounterMetricFamily("drafthead:head_rollbacks", "Returns to the previous head.", labels=LABELS)
            family.add_metric(self._labels, self.rollbacks)
            yield family


def _implied_acceptance_rate(acceptance_length: float) -> float:
    """Return the acceptance rate per token, to the nearest 1%, at which a chain of 3 has this acceptance length."""
    rates = (percent / 100 for percent in range(101))
    return min(rates, key=lambda rate: abs(1 + rate + rate**2 + rate**3 - acceptance_length))
