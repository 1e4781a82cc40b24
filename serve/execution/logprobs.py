"""Computing the logprobs that requests ask for, a few rows at a time, so that their logits take little memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .records import Logprobs, PrefillChunk
from .runner import RoundTensors, Runner

LOGPROB_ROWS = 64  # the most rows whose logprobs are computed at once


def round_logprobs(
    runner: Runner, tensors: RoundTensors, counts: Sequence[int], alternatives: Sequence[int | None]
) -> list[list[Logprobs] | None]:
    """Return the logprobs of each request's emitted tokens, or None for a request whose `alternatives` is None."""
    if alternatives.count(None) == len(alternatives):
        return [None] * len(alternatives)
    results: list[list[Logprobs] | None] = [None if count is None else [] for count in alternatives]
    wanted = [(row, at) for row, own in enumerate(results) if own is not None for at in range(counts[row] + 1)]
    for first in range(0, len(wanted), LOGPROB_ROWS):
        some = wanted[first : first + LOGPROB_ROWS]
        cells = tuple(torch.tensor(some).T.to(runner.target.device))
        hidden, tokens = tensors.hidden[tensors.accepted.rows[cells]], tensors.accepted.emitted[cells]
        scores = _score(runner, hidden, tokens, [alternatives[row] or 0 for row, _ in some])
        for (row, _), logprobs in zip(some, scores):
            own = results[row]
            assert own is not None
            own.append(logprobs)
    return results


def chunk_logprobs(runner: Runner, chunk: PrefillChunk, hidden: Tensor) -> list[Logprobs]:
    """Return the logprobs at a chunk's scored positions. `hidden` starts with the chunk's rows."""
    scores, end = [], chunk.scored.stop - chunk.start
    for first in range(chunk.scored.start - chunk.start, end, LOGPROB_ROWS):
        last = min(first + LOGPROB_ROWS, end)
        next_tokens = torch.tensor(chunk.tokens[first + 1 : last + 1]).to(hidden.device)
        states = hidden[first:last].clone()  # the copy is aligned, which the kernels were compiled to expect
        scores += _score(runner, states, next_tokens, [chunk.alternatives] * (last - first))
    return scores


def _score(runner: Runner, hidden: Tensor, tokens: Tensor, alternatives: list[int]) -> list[Logprobs]:
    """Return each row's logprob for its token, with as many of the likeliest tokens as `alternatives` asks for."""
    scores, columns = [], [column.tolist() for column in runner.logprobs(hidden, tokens)]
    for count, own, top, top_ids in zip(alternatives, *columns):
        ranked = sorted(zip(top_ids, top), key=lambda pair: (-pair[1], pair[0]))
        # An infinite logit makes its own logprob NaN, and those of all other tokens -inf.
        scores.append(Logprobs(math.nan if math.isnan(top[0]) else own, dict(ranked[:count])))
    return scores
