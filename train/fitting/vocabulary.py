"""Chooses and extends the draft vocabulary, which is the set of tokens that a head's own output layer covers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...heads.modules import Head, build_head
from ..data.examples import REPLY, Example
from ..data.shards import token_chunks

LEAST_GROWTH = 4096  # a warm start may gain this many tokens, or as many as it already has if that is more


class TokenCounts(NamedTuple):
    """The number of times that each of the target's tokens occurs in some text."""

    in_replies: np.ndarray
    elsewhere: np.ndarray

    @staticmethod
    def of(chunks: Iterable[tuple[np.ndarray, np.ndarray]], vocab_size: int) -> TokenCounts:
        """Count the tokens in `chunks`, each of which is a pair of arrays: tokens and their marks."""
        in_replies, elsewhere = np.zeros((2, vocab_size), dtype=np.int64)
        for tokens, marks in chunks:
            in_replies += np.bincount(tokens[marks == REPLY], minlength=vocab_size)
            elsewhere += np.bincount(tokens[marks != REPLY], minlength=vocab_size)
        return TokenCounts(in_replies, elsewhere)

    @staticmethod
    def in_dataset(dataset: Any, vocab_size: int) -> TokenCounts:
        return TokenCounts.of(token_chunks(dataset), vocab_size)

    @staticmethod
    def in_examples(examples: Iterable[Example], vocab_size: int) -> TokenCounts:
        return TokenCounts.of(((np.array(each.tokens), np.array(each.marks)) for each in examples), vocab_size)

    def commonest(self, count: int) -> Tensor:
        """Return the ids of the commonest tokens, sorted by id.

        A token in a prompt counts far less than one in a reply, and ties go to the lower id.
        """
        by_score = np.argsort(-(self.in_replies + 0.01 * self.elsewhere), kind="stable")
        return torch.from_numpy(np.sort(by_score[:count]))

    def coverage(self, token_ids: Tensor) -> float:
        """Return the share of the replies' tokens that are among `token_ids`."""
        is_known = np.isin(np.arange(len(self.in_replies)), token_ids.numpy())
        return float(self.in_replies[is_known].sum() / max(1, self.in_replies.sum()))

    def missing_from(self, token_ids: Tensor) -> Tensor:
        """Return the tokens of the replies that should be added to `token_ids`, commonest first."""
        by_count = np.argsort(-self.in_replies, kind="stable")[: np.count_nonzero(self.in_replies)]
        missing = by_count[~np.isin(by_count, token_ids.numpy())]
        return torch.from_numpy(missing[: most_growth(len(token_ids))])


def most_growth(size: int) -> int:
    return max(size, LEAST_GROWTH)


@torch.no_grad()
def with_more_tokens(head: Head, new_ids: Tensor, target_rows: Tensor) -> Head:
    """Return a copy of the head whose output layers also have rows for `new_ids`.

    `target_rows` [V, H] is the target's output layer. The trained rows are kept. All rows are sorted by token id,
    because other engines need that order.
    """
    assert head.token_ids is not None
    old_ids, weights = head.token_ids.long(), dict(head.state_dict())
    weights["token_ids"], order = torch.cat((old_ids, new_ids)).sort()
    old_target, new_target = (
        target_rows[ids.clamp(max=len(target_rows) - 1)].float().cpu() for ids in (old_ids, new_ids)
    )
    for name, trained in head.state_dict().items():
        if name.startswith("lm_head"):
            weights[name] = torch.cat((trained, _rows_like(trained, old_target, new_target)))[order]
        elif name == "markov_head.markov_w2.weight":
            weights[name] = torch.cat((trained, trained.mean(0).expand(len(new_ids), -1)))[order]
    extended = build_head(replace(head.config, draft_vocab_size=len(order)))
    extended.load_state_dict(weights)
    return extended


def _rows_like(trained: Tensor, old_target: Tensor, new_target: Tensor) -> Tensor:
    """Fit a scale and a shift that map the target's old rows to the trained ones, and apply them to its new rows."""
    if trained.shape != old_target.shape:
        return trained.mean(0).expand(len(new_target), -1)
    centred = old_target - old_target.mean(0)
    scale = (centred * trained).sum() / centred.square().sum().clamp(min=1e-12)
    return trained.mean(0) + scale * (new_target - old_target.mean(0))
