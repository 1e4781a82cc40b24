"""The training objectives. Each one says how a kind of head is initialised, unrolled and scored."""

from ...heads.modules import Head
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


def build_objective(head: Head, teacher: TeacherModel, recipe: TrainRecipe, low_memory: bool = False) -> Objective:
    objective = OBJECTIVES[head.config.head_type](head, teacher, recipe)
    objective.low_memory = low_memory
    return objective
