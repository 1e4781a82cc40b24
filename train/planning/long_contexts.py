"""Sizes a head's sliding window for its text, and lets such a head learn from rows of any length."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.errors import UserError
from ...base.stats import STANDARD_DEPTH
from ...heads.config import HeadConfig
from ...heads.modules import Head
from ..data.corpus import Corpus
from ..data.examples import FILLS_MAX_LENGTH
from ..data.excerpts import WHOLE_EXAMPLES, Excerpts
from ..objectives import OBJECTIVES
from ..recipe import Recipe

logger = logging.getLogger(__name__)
WINDOW_STEP = 32
# The window is this share of the length that a quarter of the examples exceed. The head then learns from many full
# windows, which do not reach back to the text's first token.
WINDOW_SHARE, LENGTH_PERCENTILE = 0.75, 75


def with_window_for(lengths: np.ndarray, config: HeadConfig, recipe: Recipe, warm_start: Head | None) -> HeadConfig:
    """Shorten an automatic window to suit examples of these lengths. A warm start keeps a window that it has."""
    planned: Any = config
    is_inherited = warm_start is not None and getattr(warm_start.config, "sliding_window", None)
    if recipe.head.sliding_window != "auto" or is_inherited or not getattr(config, "sliding_window", None):
        return config
    fitting = int(WINDOW_SHARE * np.percentile(lengths, LENGTH_PERCENTILE)) // WINDOW_STEP * WINDOW_STEP
    window = min(planned.sliding_window, max(fitting, WINDOW_STEP, config.lookahead))
    logger.info("The head attends to the last %d tokens, which suits the lengths of its examples.", window)
    return replace(planned, sliding_window=window)


def excerpts_for(config: HeadConfig, recipe: Recipe, is_split_over_ranks: bool) -> Excerpts:
    """Ranks that share the target must run it equally often, so they cannot take long examples one at a time."""
    if config.context_tokens is None or not recipe.train.excerpts or is_split_over_ranks:
        return WHOLE_EXAMPLES
    depth = max(STANDARD_DEPTH, OBJECTIVES[config.head_type].trained_depth(config, recipe.train))
    return Excerpts(config.context_tokens + depth + 1)


def read_long_rows(read: Callable[[int], Corpus], recipe: Recipe, usual: int, context: int) -> Corpus:
    """Read the data with the `usual` limit on an example's length, or with the target's `context` if a row needs more.

    The limit is part of what identifies stored text, so it stays as it is for data that have no long row.
    """
    if recipe.data.path is None or "max_length" in recipe.data.model_fields_set or context <= usual:
        return read(usual)
    try:
        corpus = read(usual)
    except UserError as error:  # Every row may have been dropped.
        if FILLS_MAX_LENGTH not in str(error):
            raise
    else:
        longest = corpus.encoder.longest + (recipe.data.max_new_tokens if corpus.generates else 0)
        if longest < usual and not any(FILLS_MAX_LENGTH in reason for reason in corpus.dropped):
            return corpus
    logger.info("Some rows need over %d tokens, so data.max_length is the target's context of %d.", usual, context)
    return read(context)
