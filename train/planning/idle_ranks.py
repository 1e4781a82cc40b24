"""Finds the ranks and the micro-batches that a recipe would leave without an example."""

from __future__ import annotations

import logging
import math

from ..data.split import HELD_OUT_SHARE
from ..recipe import TrainRecipe

logger = logging.getLogger(__name__)


def idle_rank_warnings(train: TrainRecipe, ranks: int, samples: int) -> list[str]:
    """Each step divides train.batch_size examples among the ranks, or all that are not held out if they are fewer."""
    training_examples = max(1, samples - math.ceil(samples * HELD_OUT_SHARE))
    warnings, per_step = [], min(train.batch_size, training_examples)
    if per_step < ranks:
        if train.batch_size < ranks:
            cause, remedy = f"train.batch_size is {train.batch_size}", f"Set train.batch_size={ranks} or a multiple"
        else:
            cause, remedy = f"only about {training_examples} of the samples are for training", "Take more samples"
        warnings.append(
            f"warning: {ranks - per_step} of the {ranks} ranks get no example in any step, because {cause}. {remedy}, "
            "or use fewer ranks."
        )
    per_rank, asked = math.ceil(train.batch_size / ranks), train.gradient_accumulation_steps
    if asked > per_rank:
        warnings.append(
            f"warning: train.gradient_accumulation_steps is {asked}, but a rank's share of train.batch_size is "
            f"{per_rank}, so it would get no example in {asked - per_rank} of its micro-batches. The run leaves those "
            "out."
        )
    return warnings


def warn_of_idle_ranks(train: TrainRecipe, ranks: int, samples: int) -> None:
    for warning in idle_rank_warnings(train, ranks, samples):
        logger.warning("%s", warning)
