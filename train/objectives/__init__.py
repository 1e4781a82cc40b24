"""One file a kind of head: how it starts, how it unrolls and how it is scored."""

from ...heads.kinds import HeadType
from ...heads.modules import Head
from ..recipe import TrainRecipe
from ..teacher.transformers_model import Teacher
from .block import BlockObjective
from .eagle import EagleObjective
from .eagle3 import Eagle3Objective
from .medusa import MedusaObjective
from .objective import Objective

__all__ = ["OBJECTIVES", "Objective", "build_objective"]

OBJECTIVES: dict[HeadType, type[Objective]] = {
    "eagle3": Eagle3Objective,
    "eagle": EagleObjective,
    "medusa": MedusaObjective,
    "dflash": BlockObjective,
    "dspark": BlockObjective,
}


def build_objective(head: Head, teacher: Teacher, recipe: TrainRecipe) -> Objective:
    return OBJECTIVES[head.config.head_type](head, teacher, recipe)
