"""The training objectives. Each one says how a kind of head is initialised, unrolled and scored."""

from typing import Any

from ...heads.modules import Head
from ..data.shards import token_chunks
from ..fitting.vocabulary import TokenCounts
from ..recipe import TrainRecipe
from ..teacher.transformers_model import TeacherModel
from .block import DFlashObjective, DSparkObjective
from .eagle import Eagle3Objective, EagleObjective
from .medusa import MedusaObjective
from .mtp import MtpObjective
from .objective import Objective

__all__ = ["OBJECTIVES", "Objective", "build_objective"]

OBJECTIVES: dict[str, type[Objective]] = {
    "eagle3": Eagle3Objective,
    "eagle": EagleObjective,
    "medusa": MedusaObjective,
    "dflash": DFlashObjective,
    "dspark": DSparkObjective,
    "mtp": MtpObjective,
}


def build_objective(
    head: Head, teacher: TeacherModel, recipe: TrainRecipe, low_memory: bool = False, text: Any = None
) -> Objective:
    """`text` is the training text, whose commoner tokens a sampled vocabulary favours."""
    objective = OBJECTIVES[head.config.head_type](head, teacher, recipe)
    objective.low_memory = low_memory
    if recipe.sampled_vocab_size:
        counts = TokenCounts.of(() if text is None else token_chunks(text), len(teacher.weight))
        objective.sample_vocabulary(recipe.sampled_vocab_size, counts.in_replies + counts.elsewhere // 3)
    return objective
