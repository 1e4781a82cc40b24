"""Lets a warm-started run resume, whatever has become of the folder that head.init_from names."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...base.errors import UserError
from ...base.models.source import ModelSource
from ...heads.config import HeadConfig
from ...heads.formats.checkpoint import save_head
from ...heads.modules import Head, build_head
from ..recipe import HeadRecipe, Recipe
from ..state.run_folder import RunFolder
from ..teacher.transformers_model import TeacherModel
from .new_head import new_head, plan_head


def plan_run_head(recipe: Recipe, source: ModelSource) -> tuple[HeadConfig, Head | None]:
    """Plan the head. Once a warm start has weights, the head that it began with comes from its own folder."""
    folder, head = RunFolder(recipe.folder), recipe.head
    if head.init_from is None or not folder.has_weights():
        return plan_head(head, source)
    own_copy = folder.head if folder.is_finished() and not folder.start.exists() else folder.start
    if own_copy.exists():
        return plan_head(head.model_copy(update={"init_from": str(own_copy)}), source)
    try:  # Earlier releases kept no copy.
        return plan_head(head, source)
    except UserError as error:
        raise _start_has_changed(head, folder) from error


def keep_warm_start(warm_start: Head | None, folder: RunFolder) -> None:
    if warm_start is not None and not folder.has_weights():
        save_head(warm_start, folder.start)


def starting_head(
    config: HeadConfig, warm_start: Head | None, recipe: HeadRecipe, teacher: TeacherModel, text: Any, folder: RunFolder
) -> Head:
    """Build the head that training starts from. A resumed warm start is built from its checkpoint."""
    # An extended run keeps its draft vocabulary, although its text may have grown.
    saved = {} if warm_start is None and not folder.is_extended() else folder.checkpoint_tensors()
    if not saved:
        return new_head(config, warm_start, recipe, teacher, text)
    if "token_ids" in saved:  # The run may have extended its draft vocabulary.
        config = replace(config, draft_vocab_size=len(saved["token_ids"]))
    head = build_head(config)
    shapes = {name: tensor.shape for name, tensor in head.state_dict().items()}
    if any(tensor.shape != shapes.get(name) for name, tensor in saved.items()):
        raise _start_has_changed(recipe, folder)
    head.load_state_dict(saved, strict=False)  # The objective reads the draft vocabulary before the rest is restored.
    return head.to(teacher.device)


def _start_has_changed(recipe: HeadRecipe, folder: RunFolder) -> UserError:
    return UserError(
        f"{folder.path} cannot resume, because head.init_from ({recipe.init_from}) no longer holds the head that it "
        f"began with. Its checkpoint is sound: copy that head to {folder.start} and add --resume."
    )
