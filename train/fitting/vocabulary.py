"""The draft vocabulary: the tokens that a head with an output layer of its own can propose."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...heads.modules import Head, build_head
from ..data.examples import REPLY, Example

LEAST_GROWTH = 4096  # tokens that a warm start may gain; a larger vocabulary may double


class TokenCounts(NamedTuple):
    """How often each of the target's tokens occurs."""

    in_replies: np.ndarray
    elsewhere: np.ndarray

    @staticmethod
    def of(chunks: Iterable[tuple[np.ndarray, np.ndarray]], vocab_size: int) -> TokenCounts:
        """`chunks` are tokens and their marks."""
        in_replies, elsewhere = np.zeros((2, vocab_size), dtype=np.int64)
        for tokens, marks in chunks:
            in_replies += np.bincount(tokens[marks == REPLY], minlength=vocab_size)
            elsewhere += np.bincount(tokens[marks != REPLY], minlength=vocab_size)
        return TokenCounts(in_replies, elsewhere)

    @staticmethod
    def in_dataset(dataset: Any, vocab_size: int) -> TokenCounts:
        tables = dataset.with_format("arrow").iter(1024)
        columns = (
            [table[name].combine_chunks().flatten().to_numpy() for name in ("tokens", "marks")] for table in tables
        )
        return TokenCounts.of(((tokens, marks) for tokens, marks in columns), vocab_size)

    @staticmethod
    def in_examples(examples: Iterable[Example], vocab_size: int) -> TokenCounts:
        return TokenCounts.of(((np.array(each.tokens), np.array(each.marks)) for each in examples), vocab_size)

    def commonest(self, count: int) -> Tensor:
        """Of the replies, then of the prompts, then the lowest ids; in order of id."""
        by_score = np.argsort(-(self.in_replies + 0.01 * self.elsewhere), kind="stable")
        return torch.from_numpy(np.sort(by_score[:count]))

    def coverage(self, token_ids: Tensor) -> float:
        """The share of the replies' tokens that are among `token_ids`."""
        is_known = np.isin(np.arange(len(self.in_replies)), token_ids.numpy())
        return float(self.in_replies[is_known].sum() / max(1, self.in_replies.sum()))

    def missing_from(self, token_ids: Tensor) -> Tensor:
        """The replies' tokens that `token_ids` should gain, commonest first."""
        by_count = np.argsort(-self.in_replies, kind="stable")[: np.count_nonzero(self.in_replies)]
        missing = by_count[~np.isin(by_count, token_ids.numpy())]
        return torch.from_numpy(missing[: most_growth(len(token_ids))])


def most_growth(size: int) -> int:
    return max(size, LEAST_GROWTH)


@torch.no_grad()
def with_more_tokens(head: Head, new_ids: Tensor, target_rows: Tensor) -> Head:
    """A copy whose output layers have rows for `new_ids` too. `target_rows` [V, H] is the target's output layer.

    The trained rows are kept, and all end up in order of id, as other engines need them.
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
    """The target's new rows, scaled and shifted as its old ones must be to come closest to the trained ones."""
    if trained.shape != old_target.shape:
        return trained.mean(0).expand(len(new_target), -1)
    centred = old_target - old_target.mean(0)
    scale = (centred * trained).sum() / centred.square().sum().clamp(min=1e-12)
    return trained.mean(0) + scale * (new_target - old_target.mean(0))
