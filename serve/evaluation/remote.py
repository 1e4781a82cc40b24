"""Evaluates a running OpenAI-compatible server: its greedy tokens, its acceptance and its speed.

Acceptance comes from the Prometheus counters that vLLM and serve-head publish, which are read around each request.
"""

from __future__ import annotations

import functools
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ...base.endpoint import Endpoint, EndpointRefusal, EndpointReply
from ...base.errors import UnservableError, UserError, first_line
from ...heads.formats.checkpoint import recorded_target
from ...heads.modules import Head
from ..loading import Models, Name
from ..params import SamplingParams
from ..scheduling.detokenizer import Detokenizer
from ..targets.precision import Precision
from .acceptance import deepest_draft, measure_acceptance
from .estimate import Acceptance, PromptAcceptance, paired_difference
from .job import TOLERANCES, EvalJob, dtype_name
from .prompts import PromptTurn
from .reference import Answers, Judge, ask_reference, first_difference
from .report import Report
from .results import NOT_COMPARED, Findings, Performance, Reply, Setup

CLEARLY_LESS = 0.85  # warn if the server accepts less than this share of the drafts that our engine accepts
OTHERS_SHARE = 0.05  # warn if the server generated more than this share of our tokens for other clients
WARM_UP_TOKENS = 16
CATCH_UP_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.3, 1, 2)  # the counters move a little after the reply has been sent
COUNTERS = {
    "vllm:generation_tokens_total": "generated",
    "vllm:spec_decode_num_drafts_total": "rounds",  # only those that had a draft
    "vllm:spec_decode_num_draft_tokens_total": "drafted",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
}
BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"


def evaluate_server(job: EvalJob, target: Name | None, head: Name | Head | None) -> Report:
    """Compare the server's replies with the reference's, and its acceptance with that of our engine."""
    assert job.settings.server is not None
    with Endpoint(job.settings.server, job.settings.server_model) as endpoint:  # this fails early if nobody answers
        url, served_name = endpoint.url, endpoint.model
        models = _open_models(job, target, head, str(endpoint.card.get("root") or served_name))
    precision = replace(Precision.of(_server_dtype(job, models)), integer_inputs=models.source.uses_schemes)
    job = job.with_settings(server=url, server_model=served_name).with_tolerance_for(precision)
    judge = Judge(models.source.tokenizer, job.settings, functools.partial(job.replay_command, models, None))

    with Endpoint(url, served_name, models.source.tokenizer, models.source.eos_token_ids) as endpoint:
        client = ServerClient(endpoint, models)
        client.warm_up()  # before the slow reference, in case the server refuses our requests
        answers = ask_reference(job, models)
        client.start_counting()
        timed = _compare_turns(job, client, judge, answers)
    agreement, problems = judge.conclude(answers)

    counts = DraftCounts.sum(turn.counts for turn in timed)
    acceptance = _server_acceptance(timed, counts)
    warnings = client.warnings(timed, has_divergences=bool(agreement.divergences))
    if job.options.dtype == "auto" and judge.tolerance < agreement.largest_gap <= TOLERANCES["bfloat16"]:
        warnings.append("if the server computes in 16 bits, give its --dtype, so that its rounding is tolerated.")
    ours = None
    if acceptance and models.has_draft_model:
        ours, warning = _compare_acceptance(job, models, acceptance, counts.chain_depth)
        warnings += [warning] if warning else []

    settings = job.settings_for_report(models) | ({"draft_shape": acceptance.shape} if acceptance else {})
    settings["reference_device"] = settings.pop("device")
    setup = Setup(models.source.name, None if head is None else models.head_name, job.prompt_source, settings, url)
    findings = Findings(job.check_minimums(acceptance.mean if acceptance else None, None), problems, warnings)
    return Report(setup, acceptance, agreement, _performance(timed, counts, answers), findings, ours)


def _open_models(job: EvalJob, target: Name | None, head: Name | Head | None, served_target: str) -> Models:
    """Open the target that the user named, or else the one that the head records, or else the server's."""
    if target is None and head is not None:
        target = head.config.target if isinstance(head, Head) else recorded_target(head)
    try:
        return Models(target or served_target, head, job.draft_model, job.options, refuse_early=False)
    except UserError as error:
        if target is not None:
            raise
        advice = "That is the model that the server names. Give a local copy of it with --target."
        raise UserError(f"{error}\n{advice}") from None


def _server_dtype(job: EvalJob, models: Models) -> torch.dtype:
    """Return the dtype that the user gave, or else the checkpoint's, which servers keep by default."""
    stored = dtype_name(getattr(models.source.config, "dtype", None))
    return getattr(torch, stored) if job.options.dtype == "auto" and stored in TOLERANCES else models.dtype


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
        return depth if 0.8 * depth <= drafts_per_round <= depth else None


def parse_counts(text: str) -> DraftCounts | None:
    """Read the counters from a /metrics page, summed over the server's engines. Return None if it has none."""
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
        self.context = min(models.max_model_len, endpoint.card.get("max_model_len") or models.max_model_len)
        # A server may cache prefixes, and draft from earlier replies. Cache salts keep a timed request from using
        # what earlier evaluations, untimed requests or another copy of its prompt left behind.
        self._salt: str | None = secrets.token_hex(8)
        self._latest: DraftCounts | None = None  # stays None if the server has no counters
        self._others_tokens = 0  # that the server generated for other clients in the meantime
        self._gives_ids = True

    def warm_up(self) -> None:
        """Send a short request, and stop sending cache salts if the server refuses them."""
        prompt, params = (
            self._source.tokenizer.encode("Hello"),
            SamplingParams(temperature=0, max_tokens=WARM_UP_TOKENS),
        )
        try:
            self._complete(prompt, params, "untimed")
        except EndpointRefusal as refusal:
            if "cache_salt" not in refusal.cause:
                raise
            self._salt = None
            self._complete(prompt, params, "untimed")

    def start_counting(self) -> None:
        self._latest = parse_counts(self._endpoint.metrics() or "")

    def ask(self, prompt: list[int], params: SamplingParams, partition: str, expected: list[int]) -> ServerReply:
        """Time one request. A server that returns only text is credited with the `expected` tokens if its text fits."""
        started = time.perf_counter()
        reply = self._complete(prompt, params, partition)
        seconds, tokens = time.perf_counter() - started, reply.token_ids
        if reply.is_retokenized and reply.text == self._source.tokenizer.decode(expected, skip_special_tokens=True):
            tokens = expected
        return ServerReply(tokens, seconds, self._count_reply(None if reply.is_retokenized else len(tokens)))

    def _complete(self, prompt: list[int], params: SamplingParams, partition: str) -> EndpointReply:
        """Send a request with the settings that transformers had, since the server's defaults may differ."""
        resolved = params.resolved(self._source.generation_config)
        extra: dict[str, object] = {"cache_salt": f"{self._salt} {partition}"} if self._salt else {}
        if resolved.repetition_penalty != 1:
            extra["repetition_penalty"] = resolved.repetition_penalty
        if params.temperature:
            cutoffs = {"top_p": resolved.top_p, "top_k": resolved.top_k, "min_p": resolved.min_p}
            extra |= {name: value for name, value in cutoffs.items() if value}
        assert params.max_tokens is not None
        reply = self._endpoint.complete(prompt, params.max_tokens, params.temperature or 0, params.seed, **extra)
        self._gives_ids &= not reply.is_retokenized
        return reply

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
        if tokens and self._latest is None:
            warnings.append(
                "acceptance is unknown: the server has no /metrics with vLLM's counters (vllm:spec_decode_*). Start "
                "vLLM without --disable-log-stats, and give the URL of the server itself, not of a gateway."
            )
        elif tokens and not any(turn.counts.length for turn in timed):
            warnings.append("the server's /metrics count no drafts, so it is not decoding speculatively.")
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


def _compare_turns(job: EvalJob, client: ServerClient, judge: Judge, answers: Answers) -> list[TimedTurn]:
    """Time the server's reply to each turn, and have the judge compare its greedy reply with the reference's."""
    timed, copies, is_sampled = [], Counter[tuple[int, ...]](), bool(job.settings.temperature)
    for exchange in job.progress_bar("Asking the server", answers.exchanges):
        for turn, expected in exchange.turns:
            copies[tuple(turn.tokens)] += 1
            max_tokens = max(len(expected.tokens), min(job.settings.max_tokens, client.context - len(turn.tokens)))
            params = replace(job.measured_params(turn.prompt), max_tokens=max_tokens)
            try:
                served = client.ask(turn.tokens, params, f"copy {copies[tuple(turn.tokens)]}", expected.tokens)
                greedy = None if is_sampled else served.tokens
                differences, length = _find_differences(client, turn, expected.tokens, greedy, judge.injection)
            except EndpointRefusal as refusal:
                if refusal.status not in (400, 413, 422):  # these blame the request, such as one that is too long
                    raise
                judge.reject(turn, f"could not run: {refusal}")
                continue
            status = judge.compare(turn, expected, differences, length)
            reply = turn.reply(
                NOT_COMPARED if is_sampled else status,
                pieces=_pieces(Detokenizer(judge.tokenizer, turn.tokens[-1]), served.tokens),
                sources=["server"] * len(served.tokens),
                acceptance_length=served.counts.length,
                seconds=served.seconds,
            )
            timed.append(TimedTurn(reply, served.counts))
    return timed


def _find_differences(
    client: ServerClient, turn: PromptTurn, expected: list[int], tokens: list[int] | None, injection: bool
) -> tuple[dict[int, int], int]:
    """Return the server's token wherever it is not the expected one, and the number of positions compared.

    `tokens` is the server's greedy reply, if we have it already. A server cannot be made to emit a given token, so
    after a difference at position 5, it is asked again with the first 6 expected tokens appended to the prompt.
    """
    start, differences = 0, dict[int, int]()
    while start < len(expected):
        rest = expected[start:]
        if start or tokens is None:
            params = SamplingParams(temperature=0, max_tokens=len(rest))
            tokens = client.ask(turn.tokens + expected[:start], params, "untimed", rest).tokens
        at = first_difference(tokens, rest)
        if at is None:
            return differences, start + len(tokens)
        differences[start + at] = tokens[at]
        start += at + 1
        if not injection:
            break
    return differences, start


def _pieces(detokenizer: Detokenizer, tokens: list[int]) -> list[str]:
    pieces = [detokenizer.push(token) for token in tokens]
    return [*pieces[:-1], pieces[-1] + detokenizer.flush()] if pieces else []


def _server_acceptance(timed: list[TimedTurn], overall: DraftCounts) -> Acceptance | None:
    """Return the acceptance that the server's counters show, or None if they show no drafts."""
    by_prompt = defaultdict(list)
    for turn in timed:
        by_prompt[turn.reply.prompt].append(turn)
    prompts = []
    for number, turns in by_prompt.items():
        first, counts = turns[0].reply, DraftCounts.sum(turn.counts for turn in turns)
        if counts.length:
            rounds, accepted = counts.totals["rounds"], counts.totals["accepted"]
            prompts.append(PromptAcceptance(number, str(first.id), first.category, first.question, rounds, accepted))
    if not prompts:
        return None
    depth = overall.chain_depth
    shape = f"the server's chain of {depth}" if depth else "the server's own shapes, in rounds with a draft"
    return Acceptance.over(prompts, [overall.by_position[at] for at in range(len(overall.by_position))], shape)


def _performance(timed: list[TimedTurn], overall: DraftCounts, answers: Answers) -> Performance:
    replies, rates = [turn.reply for turn in timed], answers.tokens_per_second
    if tokens := sum(len(reply.pieces) for reply in replies):
        rates["server"] = tokens / sum(reply.seconds or 0 for reply in replies)
    if not overall.length:
        return Performance(replies=replies, tokens_per_second=rates)

    def by_position(counts: DraftCounts) -> list[float]:
        return [counts.by_position[at] / counts.totals["rounds"] for at in range(len(overall.by_position))]

    by_category = {}
    for category in dict.fromkeys(reply.category for reply in replies):
        counts = DraftCounts.sum(turn.counts for turn in timed if turn.reply.category == category)
        if category and counts.length:
            by_category[category] = {
                "mean_acceptance_length": counts.length,
                "acceptance_by_position": by_position(counts),
            }
    return Performance(overall.length, by_position(overall), by_category, replies, rates)


def _compare_acceptance(
    job: EvalJob, models: Models, theirs: Acceptance, depth: int | None
) -> tuple[Acceptance | None, str | None]:
    """Return what our engine accepts at the server's depth, and a warning if the server accepts clearly less.

    A server that misreads a head still generates the right tokens, so only its acceptance shows the fault.
    """
    skipped = "the server's acceptance was not compared with drafthead's engine, since"
    try:
        deepest = deepest_draft(models)
    except UnservableError as error:
        return None, f"{skipped} {first_line(error)}"
    if depth is None or depth > deepest:
        return None, f"{skipped} it does not draft a fixed chain of at most {deepest}."
    chain = replace(job.options, num_speculative_tokens=depth, tree_nodes="auto", lookup=False)
    ours = measure_acceptance(job, models, chain).acceptance
    if ours is None or (difference := paired_difference(theirs, ours)) is None:
        return ours, None
    is_beyond_chance = difference.interval is None or difference.interval[1] < 0
    if not is_beyond_chance or theirs.mean - 1 >= CLEARLY_LESS * (ours.mean - 1):
        return ours, None
    return ours, (
        f"the server accepts clearly less than drafthead's engine does with a chain of {depth}: {theirs.mean:.2f} "
        f"against {ours.mean:.2f}, a difference of {difference}. It may have another head, or read this one "
        "differently (taps, rotary base, norms). Export the head for that engine with export-head, and check the "
        "engine's version."
    )
