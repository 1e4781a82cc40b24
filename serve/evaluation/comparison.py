"""Runs each prompt in every decoding mode, compares the tokens with the reference's, and measures the speeds."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from tqdm import tqdm

from ...base.errors import UserError
from ..loading import Models
from ..options import MAX_DEPTH
from ..request import Request
from .gain import with_gain
from .job import EvalJob
from .modes import Decoded, DecodingModes, StressCase, stress_check
from .prompts import PromptTurn
from .reference import Answers, Judge, ReferenceReply, first_difference
from .results import NOT_COMPARED, Agreement, Findings, Performance, Reply

# Up to five other turns run between two turns of one mode. With room for those, each mode finds its last prompt cached.
CACHED_TURNS = 6
DRAFT_ROOM = MAX_DEPTH + 1  # in tokens of KV, since lookup alone may draft deeper than the engine whose cache it uses


class Comparison(NamedTuple):
    agreement: Agreement
    performance: Performance
    findings: Findings
    exact: bool  # whether the engine promises the same bits with and without drafts


def compare_modes(job: EvalJob, models: Models, answers: Answers, head_argument: str | None) -> Comparison:
    """Compare and time the prompts that the reference answered. `head_argument` names the head in replay commands."""
    settings, requests = job.settings, [turn.request for turn, _ in answers.turns]
    modes = _start_modes(job, models, requests)
    judge = Judge(models.source.tokenizer, settings, functools.partial(job.replay_command, models, head_argument))

    timer, cases, identical_to_plain = _Timer(modes), [], 0
    for exchange in job.progress_bar("Evaluating", answers.exchanges):
        turns = [_compare_turn(timer, judge, turn, expected) for turn, expected in exchange.turns]
        cases += [turn.case for turn in turns]
        identical_to_plain += not exchange.problem and all(turn.equals_plain for turn in turns)
    agreement, problems = judge.conclude(answers, identical_to_plain)

    checks, batch_sweep = {}, []
    if requests:
        checks["sampling"] = modes.sampling_check(requests)
        is_shown = settings.progress and len(settings.batch_sizes)
        for size in tqdm(settings.batch_sizes, "Sweeping batch sizes", disable=not is_shown):
            batch_sweep.append(modes.time_batch(requests, int(size)))
    if any(turn.is_sampled for turn, _ in answers.turns):  # the greedy replies proved the output, but time the samples
        statuses, timer = [reply.status for reply in timer.replies], _Timer(modes)
        problems += _time_sampled_replies(job, timer, answers, statuses)
    modes.close()
    if requests and settings.stress:
        checks["stress"] = stress_check(models, job.options, cases)
    return Comparison(agreement, timer.performance(answers, batch_sweep), Findings(checks, problems), modes.exact)


def _start_modes(job: EvalJob, models: Models, requests: list[Request]) -> DecodingModes:
    """Start the engines and warm them up. Their caches hold what these requests need, if the memory allows."""
    longest = max((len(request.prompt) + request.max_tokens for request in requests), default=1)
    given = job.options.kv_cache_tokens
    options = replace(
        job.options,
        max_num_seqs=max([CACHED_TURNS, *job.settings.batch_sizes]),
        max_model_len=longest + DRAFT_ROOM,
        kv_cache_tokens=given and given + DRAFT_ROOM,
    )
    modes = DecodingModes(models, options)
    if (capacity := min(engine.intake.capacity for engine in modes.engines.values())) < longest:
        raise UserError(
            f"the free memory holds {capacity} tokens of KV, but a prompt and its reply need {longest}. Free some, "
            "use shorter prompts, or set kv_cache_tokens yourself."
        )
    modes.warm_up(requests[:1])
    return modes


class _Timer:
    """Decodes one turn at a time in every mode, from empty caches, and adds up the tokens and the time."""

    def __init__(self, modes: DecodingModes) -> None:
        modes.reset_caches()
        self.modes = modes
        self.replies: list[Reply] = []  # the caller adds one for each turn, once it knows the status
        self._rounds: dict[str | None, Counter[int]] = defaultdict(Counter)  # by category
        self._tokens, self._seconds = dict.fromkeys(modes.engines, 0), dict.fromkeys(modes.engines, 0.0)
        self._seconds_by_prompt: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def decode(self, turn: PromptTurn, request: Request) -> tuple[Decoded, Decoded]:
        """Return the speculative reply and the plain one."""
        names, decoded = list(self.modes.engines), {}
        first = len(self.replies) % len(names)  # the modes take turns at going first
        for name in names[first:] + names[:first]:
            (decoded[name],), seconds = self.modes.run(name, [request])
            self._tokens[name] += len(decoded[name].output.token_ids)
            self._seconds[name] += seconds
            self._seconds_by_prompt[turn.prompt][name] += seconds
        self._rounds[turn.category] += decoded["speculative"].rounds
        return decoded["speculative"], decoded["plain"]

    def performance(self, answers: Answers, batch_sweep: list[dict[str, float]]) -> Performance:
        rates, speedup = answers.tokens_per_second, None
        if self._tokens["plain"]:
            rates |= {mode: tokens / self._seconds[mode] for mode, tokens in self._tokens.items()}
            speedup = rates["speculative"] / rates["plain"]
        depth = self.modes.engines["speculative"].stats.max_depth
        performance = Performance.from_rounds(
            self._rounds, depth, replies=self.replies, tokens_per_second=rates, speedup=speedup, batch_sweep=batch_sweep
        )
        return with_gain(performance, list(self._seconds_by_prompt.values()))


class _ComparedTurn(NamedTuple):
    equals_plain: bool
    case: StressCase


def _compare_turn(timer: _Timer, judge: Judge, turn: PromptTurn, expected: ReferenceReply) -> _ComparedTurn:
    """Compare the speculative reply to one turn with the reference's, and with plain decoding's."""
    is_exact = timer.modes.exact
    ours, plain = timer.decode(turn, turn.greedy(expected.tokens if judge.injection else ()))
    tokens, differences = ours.output.token_ids, ours.overridden
    if not judge.injection and (position := first_difference(tokens, expected.tokens)) is not None:
        differences = {position: tokens[position]}
    status = judge.compare(turn, expected, differences, len(tokens), ours.output.error)

    # An exact engine must equal its own plain decoding. Any other engine may differ from it at near-ties.
    equals_plain = ours.output == plain.output and ours.overridden == plain.overridden
    near_ties = expected.near_ties(judge.tolerance)
    if not equals_plain and (is_exact or not set(plain.overridden.items()) <= near_ties):
        status = judge.reject(turn, f"differs from plain decoding. Replay: {judge.replay(turn)}")
    timer.replies.append(ours.as_reply(turn, status))

    if is_exact and judge.injection:  # under stress, it may differ from the reference only where it did here
        near_ties &= set(differences.items())
    return _ComparedTurn(equals_plain, StressCase(turn.greedy(expected.tokens), near_ties))


def _time_sampled_replies(job: EvalJob, timer: _Timer, answers: Answers, statuses: list[str]) -> list[str]:
    """Time every turn at its own temperature, and return any problems, such as drafts that change a sample.

    `statuses` has the result of each turn's comparison, which still holds for a turn that is not sampled.
    """
    problems = []
    for exchange in job.progress_bar("Timing", answers.exchanges):
        for turn, _ in exchange.turns:
            ours, plain = timer.decode(turn, turn.request)
            status = NOT_COMPARED if turn.is_sampled else statuses[len(timer.replies)]
            timer.replies.append(ours.as_reply(turn, status))
            if ours.output.error:
                problems.append(f"{turn} is truncated: {ours.output.error}")
            elif timer.modes.exact and ours.output != plain.output:
                problems.append(f"{turn} differs from plain decoding at temperature {turn.request.params.temperature}.")
    return problems
