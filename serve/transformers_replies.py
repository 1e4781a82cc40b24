"""Has a transformers model answer the engine's requests, under their grammars, penalties, sampling and stops.

The evaluation's reference uses this for rows that have settings of their own, and so does training when the engine
cannot run the target. A seeded request draws the same noise as in the engine.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..base.errors import UserError
from ..kernels.records import Sampling
from ..kernels.reference.sampling import sample
from .execution.inputs import GREEDY_BELOW
from .request import Request
from .scheduling.reply import NAN_LOGITS, ReplyBuilder


class Generated(NamedTuple):
    replies: list[list[int]]
    scores: Sequence[Tensor]  # one [B, V] per step, after the penalties and masks of greedy requests


def generate_replies(model: Any, tokenizer: Any, requests: Sequence[Request], keep_scores: bool = False) -> Generated:
    """Answer the requests as one batch. The model's own generation settings must already be part of each."""
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

    replies = [_RuledReply(request, tokenizer) for request in requests]
    width = max(len(request.prompt) for request in requests)
    rows = [[-1] * (width - len(request.prompt)) + list(request.prompt) for request in requests]
    padded = torch.tensor(rows, device=model.device)

    def choose(_tokens: Tensor, logits: Tensor) -> Tensor:
        return torch.stack([reply.scores(row) for reply, row in zip(replies, logits)])

    def have_ended(tokens: Tensor, _scores: Any, **_: Any) -> Tensor:
        ended = [reply.take(token) for reply, token in zip(replies, tokens[:, -1].tolist())]
        return torch.tensor(ended, device=tokens.device)

    longest = max(request.max_tokens for request in requests)
    config = GenerationConfig(
        max_new_tokens=longest, pad_token_id=0, use_cache=True, output_scores=keep_scores, return_dict_in_generate=True
    )
    own_config, model.generation_config = model.generation_config, GenerationConfig()
    try:
        result = model.generate(
            padded.clamp(min=0),
            config,
            LogitsProcessorList([choose]),
            StoppingCriteriaList([have_ended]),
            attention_mask=(padded >= 0).long(),
        )
    finally:
        model.generation_config = own_config
    return Generated([reply.tokens for reply in replies], result.scores or ())


class _RuledReply:
    """One reply so far. The penalties are written out here, so that they are a check on the engine's kernels."""

    def __init__(self, request: Request, tokenizer: Any) -> None:
        self.tokens: list[int] = []
        self._request, self._builder, self._has_ended = request, ReplyBuilder(request, tokenizer), False

    def take(self, token: int) -> bool:
        """Add a token unless the reply has ended, and return whether it has now."""
        if not self._has_ended:
            self.tokens.append(token)
            self._has_ended = self._builder.take([token], None, 0).finish_reason is not None
        return self._has_ended

    def scores(self, logits: Tensor) -> Tensor:
        """Return scores [V] whose largest is that of the next token."""
        if self._has_ended:
            return logits
        scores = self._masked(self._penalized(logits))
        if not scores.amax().isfinite():
            cursor = self._builder.cursor
            raise UserError(f"transformers could not generate a reply: {(cursor and cursor.error(())) or NAN_LOGITS}")
        if (self._request.params.temperature or 0) < GREEDY_BELOW:
            return scores
        return torch.full_like(scores, -torch.inf).index_fill_(0, self._sample(scores), 0)

    def _penalized(self, logits: Tensor) -> Tensor:
        request, params, scores = self._request, self._request.params, logits.clone()
        for token, bias in (params.logit_bias or {}).items():
            scores[token] += bias
        if (factor := params.repetition_penalty or 1) != 1:
            seen = list({*request.prompt, *self.tokens})
            scores[seen] = torch.where(scores[seen] > 0, scores[seen] / factor, scores[seen] * factor)
        counts = torch.tensor(self.tokens, dtype=torch.long, device=scores.device).bincount(minlength=len(scores))
        scores -= (params.frequency_penalty or 0) * counts + (params.presence_penalty or 0) * (counts > 0)
        is_too_early = len(self.tokens) < params.min_tokens and request.grammar is None  # A grammar's mask sees to it.
        scores[[*(params.suppress_tokens or ()), *(request.stop_ids if is_too_early else ())]] = -torch.inf
        return scores

    def _masked(self, scores: Tensor) -> Tensor:
        if (cursor := self._builder.cursor) is None:
            return scores
        while not cursor.is_ready:
            cursor.prepare(in_background=True)
        (mask,) = cursor.tree_masks([0], [0])
        assert mask is not None
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(scores), bitorder="little")
        return scores.masked_fill(torch.from_numpy(allowed == 0).to(scores.device), -torch.inf)

    def _sample(self, scores: Tensor) -> Tensor:
        request, params = self._request, self._request.params

        def column(value: Any, dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.tensor([value], dtype=dtype, device=scores.device)

        sampling = Sampling(
            temperature=column(params.temperature),
            top_k=column(max(params.top_k or 0, 0), torch.long),
            top_p=column(params.top_p),
            min_p=column(params.min_p),
            seed=column(request.seed, torch.long),
        )
        position = column(len(request.prompt) + len(self.tokens), torch.long)
        return sample(scores[None, None], sampling, position[None])[0]
