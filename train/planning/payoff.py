"""Warns, from a run's first examples, if a head cannot pay on such traffic.

Counting tokens clears ordinary chat in milliseconds. Only where the counts leave a doubt is the forecast measured.
"""

from __future__ import annotations

import itertools
import logging
import os
import shlex
import time
from collections.abc import Sequence

from ...base.errors import UserError
from ...serve.evaluation.forecast.forecaster import Forecaster
from ...serve.evaluation.forecast.lookup_replay import LookupReplay
from ...serve.evaluation.forecast.prediction import SampledTurn
from ...serve.evaluation.forecast.result import TRAIN, Outlook
from ...serve.evaluation.forecast.run import untrained_head
from ...serve.loading import Models
from ...serve.options import EngineOptions
from ...serve.params import SamplingParams
from ..data.examples import REPLY, Example
from ..data.stored_text import StoredText
from ..progress import stage
from ..teacher.teacher import Teacher
from .plan import Plan

logger = logging.getLogger(__name__)
Turn = tuple[list[int], list[int]]  # a prompt and its reply
MIN_TURNS, MIN_TOKENS = 4, 400  # fewer say too little about the traffic
MAX_TURNS, MAX_REPLY = 24, 128
# A head is in doubt if lookup drafts this share of the tokens, or if this many are prefilled per token that it leaves.
LOOKUP_SHARE, PREFILL_RATIO = 0.75, 8
SECONDS, SWEEPS, TIMED_PROMPTS = 5, 3, 2


def warn_if_head_cannot_pay(plan: Plan, teacher: Teacher, examples: Sequence[Example]) -> None:
    """Give the verdict of `eval-head --forecast` for a single client, unless that is to train."""
    turns = _whole_turns(plan, examples)
    if not turns or not _is_in_doubt(turns) or (models := teacher.engine_models) is None:
        return
    try:
        with stage("Checking that a head can pay"):
            outlook = _forecast(plan, models.with_head(untrained_head(plan.head_config)), turns)
    except UserError as error:  # The engines may not fit beside the run, which does not depend on them.
        logger.debug("There is no forecast: %s", error)
        return
    if outlook.verdict != TRAIN:
        logger.warning(
            "warning: a head is unlikely to pay on this traffic, judging by its first %d replies on this machine. %s\n"
            "Training continues. For a fuller forecast: %s",
            len(turns), outlook.advice, _forecast_command(plan),
        )  # fmt: skip


def _whole_turns(plan: Plan, examples: Sequence[Example]) -> list[Turn]:
    """Return the first prompts and replies, or nothing if they do not show what the user's requests are like."""
    data, turns = plan.recipe.data, list[Turn]()
    for example in examples[:MAX_TURNS] if data.path is not None else ():
        start = 0
        for mark, span in itertools.groupby(example.marks):
            end = start + len(list(span))
            if mark == REPLY and start:
                turns.append((example.tokens[:start], example.tokens[start:end]))
            start = end
    turns = turns[:MAX_TURNS]
    # Replies that the run's own limits cut off would make prefill look larger than it is.
    limit = data.max_new_tokens if plan.corpus.generates else None
    cut_off = sum(
        len(reply) < MAX_REPLY and (len(reply) == limit or len(prompt) + len(reply) >= plan.max_length)
        for prompt, reply in turns
    )
    is_enough = len(turns) >= MIN_TURNS and sum(len(prompt) + len(reply) for prompt, reply in turns) >= MIN_TOKENS
    return turns if is_enough and cut_off <= len(turns) / 4 else []


def _is_in_doubt(turns: Sequence[Turn]) -> bool:
    """Judge by all turns except the first, which finds the prefix cache and lookup's index empty."""
    replay = LookupReplay(EngineOptions())
    later = [replay.drafts_along(prompt, reply[:MAX_REPLY]) for prompt, reply in turns][1:]
    hit_rate = sum(hits > 0 for reply in later for _, hits in reply) / sum(map(len, later))
    prefilled = sum(
        len(prompt) - len(os.path.commonprefix([prompt, earlier]))  # noqa: RUF071 (these are not paths)
        for (earlier, _), (prompt, _) in itertools.pairwise(turns)
    )
    draftable = sum(len(reply) - 1 for _, reply in turns[1:])
    return hit_rate >= LOOKUP_SHARE or prefilled >= PREFILL_RATIO * draftable * (1 - hit_rate)


def _forecast(plan: Plan, models: Models, turns: Sequence[Turn]) -> Outlook:
    forecaster = Forecaster(models, EngineOptions(), [1], seconds_per_prompt=SECONDS / 5)
    deadline, sampled = time.monotonic() + SECONDS, list[SampledTurn]()
    for prompt, reply in turns:
        request = forecaster.engine.intake.new_request(prompt, SamplingParams(temperature=0, max_tokens=1))
        sampled.append(SampledTurn(forecaster.prefill(request, timed=len(sampled) < TIMED_PROMPTS), reply))
    while forecaster.sweeps < SWEEPS and forecaster.has_time_to_sweep(deadline):
        forecaster.sweep([turn.prompt for turn in sampled[:TIMED_PROMPTS]], deadline)
    return forecaster.outlooks(sampled, scale=max(plan.corpus.size / len(turns), 1))[0]


def _forecast_command(plan: Plan) -> str:
    recipe = plan.recipe
    rounding = ["--quantization", recipe.quantization] if recipe.quantization else []
    prompts = ["--prompts", "PROMPTS" if isinstance(plan.corpus, StoredText) else str(recipe.data.path)]
    return shlex.join(["eval-head", "--target", recipe.target, *rounding, *prompts, "--forecast"])
