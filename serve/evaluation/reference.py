"""The independent arm: greedy decoding by transformers, which shares no code with the engine.

It answers every turn before the engine loads, so that the target is never in memory twice.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...base.conversations import Dialogue
from ...base.errors import UserError
from ...base.source import ModelSource
from ...base.turns import Turns
from ..hardware import exceeds, without_cudnn_attention
from ..params import SamplingParams
from ..request import Request
from ..scheduling.intake import Intake

KEPT_LOGPROBS = 512  # at each position; any other token counts as infinitely far behind


@dataclass(frozen=True)
class ReferenceReply:
    tokens: list[int]
    top_logprobs: Tensor  # [tokens, KEPT_LOGPROBS] best first, after the repetition penalty, as greedy decoding ranks
    top_ids: Tensor
    seconds: float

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
        self, dialogues: Iterable[Dialogue], max_turns: int | None, intake: Intake, params: SamplingParams
    ) -> list[AnsweredDialogue]:
        """Later turns follow the reference's own replies."""
        tokenizer, answered = intake.source.tokenizer, []
        self.reply(intake.new_request([0], replace(params, max_tokens=1)))  # to warm up
        for dialogue in dialogues:
            turns, done = Turns(tokenizer, dialogue), AnsweredDialogue(dialogue.category)
            answered.append(done)
            try:
                while turns and len(done.turns) != max_turns:
                    prompt = turns.prompt()
                    reply = self.reply(intake.new_request(prompt, params))
                    done.turns.append(
                        AnsweredTurn(turns.history[-1]["content"] or tokenizer.decode(prompt), prompt, reply)
                    )
                    turns.answer(tokenizer.decode(reply.tokens, skip_special_tokens=True))
            except UserError as error:
                done.failure = str(error)
        return answered

    def reply(self, request: Request) -> ReferenceReply:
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
                use_cache=True,
                output_scores=True,
                return_dict_in_generate=True,
            )
        tokens = result.sequences[0, ids.shape[1] :].tolist()
        seconds = time.perf_counter() - started
        logprobs = torch.cat(result.scores).log_softmax(-1)
        top_logprobs, top_ids = logprobs.topk(min(KEPT_LOGPROBS, logprobs.shape[1]))
        return ReferenceReply(tokens, top_logprobs.cpu(), top_ids.int().cpu(), seconds)
