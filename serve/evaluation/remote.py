"""The evaluation of a running OpenAI-compatible server: its greedy tokens, its acceptance and its speed."""

from __future__ import annotations

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from ...base.endpoint import Endpoint, EndpointRefusal, EndpointReply
from ...base.errors import UnservableError, first_line
from ..loading import Models
from ..params import SamplingParams
from ..scheduling.detokenizer import Detokenizer
from ..targets.precision import Precision
from .acceptance import PinnedRun, deepest_draft
from .estimate import Acceptance, PromptAcceptance, paired_difference
from .job import TOLERANCES, Trial, dtype_name
from .judge import NOT_COMPARED, Judge, first_difference
from .reference import AnsweredDialogue, AnsweredTurn
from .remote_metrics import DraftCounts, ServerMeter
from .report import Report
from .results import Reply

CLEARLY_LESS = 0.85  # of the drafts that our engine accepts a round
WARM_UP_TOKENS = 16
FOREIGN_SHARE = 0.05  # of our own tokens; beyond it, others' traffic spoils the figures


class ServerReply(NamedTuple):
    tokens: list[int]
    seconds: float
    counts: DraftCounts


def served_model(url: str, name: str | None) -> tuple[str, str]:
    """The name under which the server offers its model, and what it says it loaded. It fails if nobody answers."""
    with Endpoint(url, name) as endpoint:
        return endpoint.model, str(endpoint.card.get("root") or endpoint.model)


def compare_server(report: Report, models: Models, trial: Trial, url: str, served_name: str) -> None:
    source = models.source
    with Endpoint(url, served_name, source.tokenizer, source.eos_token_ids) as endpoint:
        report.server, report.settings = endpoint.url, {"server_model": served_name, **trial.settings(models)}
        report.settings["reference_device"] = report.settings.pop("device")
        precision = replace(Precision.of(_server_dtype(models, trial)), integer_inputs=models.source.uses_schemes)
        tolerance = trial.tolerance_for(precision)

        def replay(prompt: list[int]) -> str:
            return trial.replay_command(models, None, prompt, server=endpoint.url, tolerance=tolerance)

        comparison = ServerComparison(report, endpoint, models, trial, tolerance, replay)
        comparison.warm_up()  # before the slow part, in case the server refuses our requests
        answered = trial.ask_reference(models)
        comparison.start_counting()
        for dialogue in trial.bar(answered, "Asking the server"):
            comparison.add(dialogue)
        comparison.finish()
    if trial.options.dtype == "auto" and tolerance < report.largest_gap <= TOLERANCES["bfloat16"]:
        report.warnings.append("if the server computes in 16 bits, give its --dtype, so that its rounding is excused.")
    if report.acceptance and models.has_draft_model:
        _compare_acceptance(report, models, trial, comparison.counts.chain_depth)


def _server_dtype(models: Models, trial: Trial) -> torch.dtype:
    """The one that was given, or else the checkpoint's, which servers keep by default."""
    stored = dtype_name(getattr(models.source.config, "dtype", None))
    return getattr(torch, stored) if trial.options.dtype == "auto" and stored in TOLERANCES else models.dtype


class ServerComparison(Judge):
    def __init__(
        self,
        report: Report,
        endpoint: Endpoint,
        models: Models,
        trial: Trial,
        tolerance: float,
        replay: Callable[[list[int]], str],
    ) -> None:
        super().__init__(report, models.source.tokenizer, tolerance, trial.injection, replay)
        self.endpoint, self.source, self.trial = endpoint, models.source, trial
        self._context = min(models.max_model_len, endpoint.card.get("max_model_len") or models.max_model_len)
        self.counts = DraftCounts()  # of the timed replies
        self._by_category: dict[str, DraftCounts] = defaultdict(DraftCounts)
        self._prompts: list[PromptAcceptance] = []
        self._tokens, self._seconds = 0, 0.0
        self._gives_ids = True
        # A server may cache prefixes and draft from earlier replies. Salts keep those of earlier evaluations, of
        # untimed requests and of a prompt that comes twice away from the timed ones.
        self._salt: str | None = secrets.token_hex(8)
        self._copies: Counter[tuple[int, ...]] = Counter()

    def warm_up(self) -> None:
        prompt, params = self.tokenizer.encode("Hello"), replace(self.trial.greedy, max_tokens=WARM_UP_TOKENS)
        try:
            self._complete(prompt, params, "untimed")
        except EndpointRefusal as refusal:
            if "cache_salt" not in refusal.cause:
                raise
            self._salt = None
            self._complete(prompt, params, "untimed")

    def start_counting(self) -> None:
        self._meter = ServerMeter(self.endpoint)

    def _complete(self, prompt: list[int], params: SamplingParams, partition: str) -> EndpointReply:
        """The settings that transformers was given are spelled out, whatever the server's defaults are."""
        resolved = params.resolved(self.source.generation_config)
        fields: dict[str, object] = {"cache_salt": f"{self._salt} {partition}"} if self._salt else {}
        if resolved.repetition_penalty != 1:
            fields["repetition_penalty"] = resolved.repetition_penalty
        if params.temperature:
            cutoffs = {"top_p": resolved.top_p, "top_k": resolved.top_k, "min_p": resolved.min_p}
            fields |= {name: value for name, value in cutoffs.items() if value}
        assert params.max_tokens is not None
        reply = self.endpoint.complete(prompt, params.max_tokens, params.temperature or 0, params.seed, **fields)
        self._gives_ids &= not reply.is_retokenized
        return reply

    def _ask(self, prompt: list[int], params: SamplingParams, partition: str, expected: list[int]) -> ServerReply:
        """A server that gives only text is credited with the `expected` tokens if its text is theirs."""
        started = time.perf_counter()
        reply = self._complete(prompt, params, partition)
        seconds, tokens = time.perf_counter() - started, reply.token_ids
        if reply.is_retokenized and reply.text == self.tokenizer.decode(expected, skip_special_tokens=True):
            tokens = expected
        return ServerReply(tokens, seconds, self._meter.count_reply(None if reply.is_retokenized else len(tokens)))

    def add(self, dialogue: AnsweredDialogue) -> None:
        self._prompt_counts = DraftCounts()
        super().add(dialogue)
        counts, number = self._prompt_counts, self.report.num_prompts
        self.counts.add(counts)
        if counts.length:
            rounds, accepted, question = counts.totals["rounds"], counts.totals["accepted"], dialogue.turns[0].question
            self._prompts.append(PromptAcceptance(number, dialogue.id, dialogue.category, question, rounds, accepted))
        if counts.length and dialogue.category:
            self._by_category[dialogue.category].add(counts)

    def _turn(self, dialogue: AnsweredDialogue, turn: AnsweredTurn, number: int) -> str:
        trial, prompt_number, expected = self.trial, self.report.num_prompts, turn.reply.tokens
        self._copies[tuple(turn.prompt)] += 1
        partition = f"copy {self._copies[tuple(turn.prompt)]}"
        room = self._context - len(turn.prompt)
        params = replace(trial.measured(prompt_number), max_tokens=max(len(expected), min(trial.max_tokens, room)))
        try:
            timed = self._ask(turn.prompt, params, partition, expected)
            differences, length = self._follow(turn, None if trial.temperature else timed.tokens)
        except EndpointRefusal as refusal:
            if refusal.status not in (400, 413, 422):
                raise
            self.report.problems.append(f"{self._where(number)} could not run: {refusal}")
            return "mismatch"
        status = self._judge(turn, number, differences, length)
        self._prompt_counts.add(timed.counts)
        self._tokens, self._seconds = self._tokens + len(timed.tokens), self._seconds + timed.seconds
        self.report.replies.append(
            Reply(
                prompt=prompt_number,
                turn=number,
                category=dialogue.category,
                question=turn.question,
                status=NOT_COMPARED if trial.temperature else status,
                pieces=self._pieces(turn.prompt, timed.tokens),
                sources=["server"] * len(timed.tokens),
                id=dialogue.id,
                acceptance_length=timed.counts.length,
                seconds=timed.seconds,
            )
        )
        return status

    def _follow(self, turn: AnsweredTurn, tokens: list[int] | None) -> tuple[dict[int, int], int]:
        """The server's token wherever it is not the reference's, and how many positions were compared.

        `tokens` is its greedy reply, if that is at hand. A server takes no forced tokens, so after a difference at
        position 5, it is asked again with the reference's first 6 tokens appended to the prompt.
        """
        expected, start = turn.reply.tokens, 0
        differences: dict[int, int] = {}
        while start < len(expected):
            rest = expected[start:]
            if start or tokens is None:
                params = replace(self.trial.greedy, max_tokens=len(rest))
                tokens = self._ask(turn.prompt + expected[:start], params, "untimed", rest).tokens
            at = first_difference(tokens, rest)
            if at is None:
                return differences, start + len(tokens)
            differences[start + at] = tokens[at]
            start += at + 1
            if not self.injection:
                break
        return differences, start

    def _pieces(self, prompt: list[int], tokens: list[int]) -> list[str]:
        detokenizer = Detokenizer(self.tokenizer, prompt[-1])
        pieces = [detokenizer.push(token) for token in tokens]
        return [*pieces[:-1], pieces[-1] + detokenizer.flush()] if pieces else []

    def finish(self) -> None:
        super().finish()
        report = self.report
        if self._tokens:
            report.tokens_per_second["server"] = self._tokens / self._seconds
        if self._prompts:
            self._record_acceptance()
        elif self._tokens and self._meter.is_available:
            report.warnings.append("the server's /metrics count no drafts: it is not decoding speculatively.")
        elif self._tokens:
            report.warnings.append(
                "acceptance is unknown: the server has no /metrics with vLLM's counters (vllm:spec_decode_*). Start "
                "vLLM without --disable-log-stats, and give the URL of the server itself, not of a gateway."
            )
        if self._meter.foreign_tokens > FOREIGN_SHARE * self._tokens:
            report.warnings.append(
                f"the server generated {self._meter.foreign_tokens} tokens for others meanwhile, which count in its "
                "acceptance and its speed. Evaluate it while it is idle."
            )
        if report.divergences and not self._gives_ids:
            report.warnings.append(
                "the server gives no token ids, so its text was tokenized again, and a divergence may be only that."
            )

    def _record_acceptance(self) -> None:
        report, counts = self.report, self.counts
        positions = range(len(counts.by_position))
        depth = counts.chain_depth
        shape = f"the server's chain of {depth}" if depth else "the server's own shapes, in rounds with a draft"
        report.acceptance = Acceptance.over(self._prompts, [counts.by_position[at] for at in positions], shape)
        report.settings["draft_shape"] = shape
        report.mean_acceptance_length = report.acceptance.mean
        report.acceptance_by_position = report.acceptance.by_position
        report.by_category = {
            name: {
                "mean_acceptance_length": own.length,
                "acceptance_by_position": [own.by_position[at] / own.totals["rounds"] for at in positions],
            }
            for name, own in self._by_category.items()
        }


def _compare_acceptance(report: Report, models: Models, trial: Trial, depth: int | None) -> None:
    """A server that reads a head wrongly still gives the right tokens. Only its acceptance shows it."""
    assert report.acceptance is not None
    skipped = "the server's acceptance was not compared with drafthead's engine, since"
    try:
        deepest = deepest_draft(models)
    except UnservableError as error:
        report.warnings.append(f"{skipped} {first_line(error)}")
        return
    if depth is None or depth > deepest:
        report.warnings.append(f"{skipped} it does not draft a fixed chain of at most {deepest}.")
        return
    pinned = PinnedRun(
        models, replace(trial.options, num_speculative_tokens=depth, tree_nodes="auto", lookup=False), trial
    )
    pinned.measure(trial.limit)
    theirs, ours = report.acceptance, pinned.acceptance()
    report.engine_acceptance = ours
    if ours is None or (difference := paired_difference(theirs, ours)) is None:
        return
    is_beyond_chance = difference.interval is None or difference.interval[1] < 0
    if is_beyond_chance and theirs.mean - 1 < CLEARLY_LESS * (ours.mean - 1):
        report.warnings.append(
            f"the server accepts clearly less than drafthead's engine does with a chain of {depth}: {theirs.mean:.2f} "
            f"against {ours.mean:.2f}, a difference of {difference}. It may have another head, or read this one "
            "differently (taps, rotary base, norms). Export the head for that engine with export-head, and check the "
            "engine's version."
        )
