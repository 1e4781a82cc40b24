"""The independent arm: greedy decoding by transformers, which shares no code with the engine.

It answers every turn before the engine loads, so that the target is never in memory twice.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...base.data.conversations import Dialogue
from ...base.data.turns import Turns
from ...base.errors import UserError
from ...base.hardware import exceeds, without_cudnn_attention
from ...base.models.source import ModelSource
from ..params import SamplingParams
from ..request import Request
from ..scheduling.intake import Intake
from .prompts import question_of, row_id
from .time_limit import Deadline

KEPT_LOGPROBS = 512  # at each position; any other token counts as infinitely far behind
SHORTEST_CUT_REPLY = 16  # tokens, however late it is


@dataclass(frozen=True)
class ReferenceReply:
    tokens: list[int]
    top_logprobs: Tensor  # [tokens, KEPT_LOGPROBS] best first, after the repetition penalty, as greedy decoding ranks
    top_ids: Tensor
    seconds: float
    is_cut: bool = False  # by the time limit

    def logprob(self, index: int, token: int) -> float:
        found = self.top_logprobs[index][self.top_ids[index] == token]
        return float(found) if len(found) else -math.inf

    def gap(self, index: int, token: int) -> float:
        """How far `token` lies below the reference's choice, in logprob."""
        return self.logprob(index, self.tokens[index]) - self.logprob(index, token)

    def near_ties(self, tolerance: float) -> set[tuple[int, int]]:
        """The positions and tokens within `tolerance` of the reference's choice."""
        is_near = self.top_logprobs >= self.top_logprobs[:, :1] - tolerance
        return set(zip(is_near.nonzero()[:, 0].tolist(), self.top_ids[is_near].tolist()))


@dataclass(frozen=True)
class AnsweredTurn:
    question: str
    prompt: list[int]
    reply: ReferenceReply


@dataclass
class AnsweredDialogue:
    id: str
    category: str | None
    turns: list[AnsweredTurn] = field(default_factory=list)
    failure: str | None = None  # why the turn after these could not run


def load_where_it_fits(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    """On `device`, or else spread over all GPUs and the host's memory."""
    if device.type != "cpu" and exceeds(source.skeleton.num_parameters() * dtype.itemsize, device):
        return source.load_transformers(dtype, device_map="auto")
    return source.load_transformers(dtype).to(device)


class Reference:
    def __init__(self, source: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        from transformers import GenerationConfig

        self.model = load_where_it_fits(source, dtype, device)
        self.model.generation_config = GenerationConfig()  # every setting comes from the engine's resolved request

    def answer(
        self,
        dialogues: Collection[Dialogue],
        max_turns: int | None,
        intake: Intake,
        params: SamplingParams,
        limit: Deadline,
    ) -> list[AnsweredDialogue]:
        """As many as leave the engine its part of `limit`, and at least one. The last may be cut short."""
        self.reply(intake.new_request([0], replace(params, max_tokens=1)))  # to warm up
        answered: list[AnsweredDialogue] = []
        deadline, clock = limit.for_reference(), Deadline()
        for number, dialogue in enumerate(dialogues, 1):
            answered.append(self._answer_turns(number, dialogue, max_turns, intake, params, deadline))
            seconds_each = clock.spent / number
            deadline = limit.for_reference(seconds_each * len(dialogues))
            if not deadline.fitting(seconds_each) or any(turn.reply.is_cut for turn in answered[-1].turns):
                break
        return answered

    def _answer_turns(
        self,
        number: int,
        dialogue: Dialogue,
        max_turns: int | None,
        intake: Intake,
        params: SamplingParams,
        deadline: Deadline,
    ) -> AnsweredDialogue:
        """Later turns follow the reference's own replies."""
        tokenizer = intake.source.tokenizer
        turns, done = Turns(tokenizer, dialogue), AnsweredDialogue(row_id(dialogue, number), dialogue.category)
        try:
            while turns and len(done.turns) != max_turns and not (done.turns and deadline.left <= 0):
                prompt = turns.prompt()
                reply = self.reply(intake.new_request(prompt, params), deadline)
                done.turns.append(AnsweredTurn(question_of(turns, prompt), prompt, reply))
                turns.answer(tokenizer.decode(reply.tokens, skip_special_tokens=True))
        except UserError as error:
            done.failure = str(error)
        return done

    def reply(self, request: Request, deadline: Deadline | None = None) -> ReferenceReply:
        def is_late(so_far: Tensor, *_: object, **__: object) -> Tensor:
            may_stop = so_far.shape[1] - len(request.prompt) >= SHORTEST_CUT_REPLY
            return torch.tensor([may_stop and deadline is not None and deadline.left <= 0], device=so_far.device)

        ids = torch.tensor([request.prompt], device=self.model.device)
        started = time.perf_counter()
        with without_cudnn_attention():
            result = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=request.max_tokens,
                repetition_penalty=float(request.params.repetition_penalty or 1),
                eos_token_id=sorted(request.stop_ids) or None,
                pad_token_id=0,
                stopping_criteria=[is_late] if deadline and deadline.is_set else None,
                use_cache=True,
                output_scores=True,
                return_dict_in_generate=True,
            )
        tokens = result.sequences[0, ids.shape[1] :].tolist()
        seconds = time.perf_counter() - started
        logprobs = torch.cat(result.scores).log_softmax(-1)
        top_logprobs, top_ids = logprobs.topk(min(KEPT_LOGPROBS, logprobs.shape[1]))
        is_cut = len(tokens) < request.max_tokens and tokens[-1] not in request.stop_ids
        return ReferenceReply(tokens, top_logprobs.cpu(), top_ids.int().cpu(), seconds, is_cut)
