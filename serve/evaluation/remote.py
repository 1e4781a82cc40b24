"""Evaluates a running OpenAI-compatible server: its greedy tokens, its acceptance and its speed."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import replace

import torch

from ...base.endpoint import Endpoint, EndpointRefusal
from ...base.errors import UnservableError, UserError, first_line
from ...heads.formats.checkpoint import recorded_target
from ...heads.modules import Head
from ..loading import Models, Name
from ..remote_replies import ServerCheck
from ..scheduling.detokenizer import Detokenizer
from ..targets.precision import Precision
from .acceptance import deepest_draft, measure_acceptance
from .estimate import Acceptance, PromptAcceptance, paired_difference
from .job import TOLERANCES, EvalJob, dtype_name
from .prompts import PromptTurn, copy_of
from .reference import Answers, Judge, ask_reference, first_difference
from .report import Report
from .results import NOT_COMPARED, Findings, Performance, Setup
from .server_client import DraftCounts, ServerClient, TimedTurn

CLEARLY_LESS = 0.85  # warn if the server accepts less than this share of the drafts that our engine accepts


def evaluate_server(job: EvalJob, target: Name | None, head: Name | Head | None) -> Report:
    """Compare the server's replies with the reference's, and its acceptance with that of our engine."""
    assert job.settings.server is not None
    with Endpoint(job.settings.server, job.settings.server_model) as endpoint:  # this fails early if nobody answers
        url, served_name, is_llama_cpp = endpoint.url, endpoint.model, endpoint.is_llama_cpp
        models = _open_models(job, target, head, str(endpoint.card.get("root") or served_name))
    precision = replace(Precision.of(_server_dtype(job, models)), integer_inputs=models.source.uses_schemes)
    if is_llama_cpp:  # its KV cache has 16 bits by default, whatever the weights have
        precision = replace(precision, kv_cache=torch.float16)
    job = job.with_settings(server=url, server_model=served_name).with_tolerance_for(precision)
    judge = Judge(models.source.tokenizer, job.settings, functools.partial(job.replay_command, models, None))

    with Endpoint(url, served_name, models.source.tokenizer, models.source.eos_token_ids) as endpoint:
        client = ServerClient(endpoint, models)
        client.warm_up()  # before the slow reference, in case the server refuses our requests
        server_check = ServerCheck(endpoint)
        for where, request in job.check_requests(models):
            server_check.check(where, request)
        answers = ask_reference(job, models)
        client.start_counting()
        timed = _compare_turns(job, client, judge, answers)
    agreement, problems = judge.conclude(answers)

    counts = DraftCounts.sum(turn.counts for turn in timed)
    acceptance = _server_acceptance(timed, counts, client.counts_from_timings)
    warnings = client.warnings(timed, has_divergences=bool(agreement.divergences))
    if job.options.dtype == "auto" and judge.tolerance < agreement.largest_gap <= TOLERANCES["bfloat16"]:
        warnings.append("if the server computes in 16 bits, give its --dtype, so that its rounding is tolerated.")
    if is_llama_cpp and agreement.mismatches and not models.source.uses_schemes:
        warnings.append("if the server runs a quantized GGUF file, give that file as --target.")
    if agreement.mismatches and not client.is_ours and any(turn.request.grammar for turn, _ in answers.turns):
        warnings.append(
            "the reference follows drafthead's masks, and this server's grammars may allow other white space or other "
            "tokens for the same text. To compare without them, add --ignore-fields response_format,structured_outputs."
        )
    ours = None
    if acceptance and models.has_draft_model:
        ours, warning = _compare_acceptance(job, models, acceptance, counts.chain_depth)
        warnings += filter(None, [warning, models.head_warning])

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


def _compare_turns(job: EvalJob, client: ServerClient, judge: Judge, answers: Answers) -> list[TimedTurn]:
    """Time the server's reply to each turn, and have the judge compare its greedy reply with the reference's."""
    timed, copies = [], Counter[tuple[int, ...]]()
    for exchange in job.progress_bar("Asking the server", answers.exchanges):
        for turn, expected in exchange.turns:
            copies[tuple(turn.tokens)] += 1
            max_tokens = max(len(expected.tokens), min(turn.request.max_tokens, client.context - len(turn.tokens)))
            request, can_inject = copy_of(turn.request, max_tokens=max_tokens), _can_inject(turn)
            try:
                served = client.ask(turn, request, f"copy {copies[tuple(turn.tokens)]}", expected.tokens)
                greedy, injection = None if turn.is_sampled else served.tokens, judge.injection and can_inject
                differences, length = _find_differences(client, turn, expected.tokens, greedy, injection)
            except EndpointRefusal as refusal:
                if refusal.status not in (400, 413, 422):  # these blame the request, such as one that is too long
                    raise
                judge.reject(turn, f"could not run: {refusal}")
                continue
            status = judge.compare(turn, expected, differences, length, can_inject=can_inject)
            reply = turn.reply(
                NOT_COMPARED if turn.is_sampled else status,
                pieces=_pieces(Detokenizer(judge.tokenizer, turn.tokens[-1]), served.tokens),
                sources=["server"] * len(served.tokens),
                acceptance_length=served.counts.length,
                seconds=served.seconds,
            )
            timed.append(TimedTurn(reply, served.counts))
    return timed


def _can_inject(turn: PromptTurn) -> bool:
    """Return whether part of a reply may join the prompt. Grammars, stops and some penalties tell the two apart."""
    request, params = turn.request, turn.request.params
    has_stops = params.stop_strings or request.new_stop_rule or params.min_tokens
    return not (turn.own and (request.grammar or has_stops or params.presence_penalty or params.frequency_penalty))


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
            request = copy_of(turn.request, temperature=0, max_tokens=len(rest))
            request = replace(request, prompt=(*turn.tokens, *expected[:start]))
            tokens = client.ask(turn, request, "untimed", rest).tokens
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


def _server_acceptance(timed: list[TimedTurn], overall: DraftCounts, counts_all_rounds: bool) -> Acceptance | None:
    """Return the acceptance that the server's counts show, or None if they show no drafts."""
    by_prompt = defaultdict(list)
    for turn in timed:
        by_prompt[turn.reply.prompt].append(turn)
    prompts = []
    for number, turns in by_prompt.items():
        first, counts = turns[0].reply, DraftCounts.sum(turn.counts for turn in turns)
        if counts.length:
            rounds, accepted = counts.totals["rounds"], counts.totals["accepted"]
            prompts.append(PromptAcceptance(number, str(first.id), first.category, first.question, rounds, accepted))
    if not prompts or not overall.totals["drafted"]:
        return None
    depth = overall.chain_depth
    own_shapes = "the server's own shapes" + ("" if counts_all_rounds else ", in rounds with a draft")
    shape = f"the server's chain of {depth}" if depth else own_shapes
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
