"""A head's training-time unroll, without a target."""

from types import SimpleNamespace

from drafthead.train.objectives import build_objective
from drafthead.train.recipe import TrainRecipe


def unroll(head, embedding, tokens, features, depth):
    teacher = SimpleNamespace(embedding=embedding, device=embedding.device, output_rows=lambda _: None)
    return build_objective(head, teacher, TrainRecipe()).unroll(tokens, features, depth)
