"""The independent arm: greedy decoding by transformers, which shares no code with the engine."""

from __future__ import annotations

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from ...base.source import ModelSource
from ..request import Request


@dataclass(frozen=True)
class ReferenceReply:
    tokens: list[int]
    logprobs: Tensor  # [tokens, V] after the repetition penalty, which is what greedy decoding ranks
    seconds: float

    def gap(self, index: int, token: int) -> float:
        """How far `token` lies below the reference's choice, in logprob."""
        row = self.logprobs[index]
        return float(row[self.tokens[index]] - row[token]) if token < len(row) else float("inf")

    def probability(self, index: int, token: int) -> float:
        return float(self.logprobs[index, token].exp()) if token < self.logprobs.shape[1] else 0.0


class Reference:
    def __init__(self, source: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        from transformers import GenerationConfig

        self.model = source.load_transformers(dtype).to(device)
        self.model.generation_config = GenerationConfig()  # every setting comes from the engine's resolved request

    def reply(self, request: Request) -> ReferenceReply:
        ids = torch.tensor([request.tokens], device=self.model.device)
        started = time.perf_counter()
        result = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=request.max_tokens,
            repetition_penalty=float(request.params.repetition_penalty or 1),
            eos_token_id=sorted(request.stop_ids) or None,
            pad_token_id=0,
            output_scores=True,
            return_dict_in_generate=True,
        )
        tokens = result.sequences[0, ids.shape[1] :].tolist()
        seconds = time.perf_counter() - started
        return ReferenceReply(tokens, torch.cat(result.scores).log_softmax(-1).cpu(), seconds)
