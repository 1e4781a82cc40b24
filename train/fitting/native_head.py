"""What a run does differently if its target ships with a head, which is an MTP layer."""

from __future__ import annotations

import logging

from ...base.models.source import ModelSource
from ...heads.config import HeadConfig
from ...heads.formats.checkpoint import assemble
from ...heads.formats.mtp import has_mtp_layer, read
from ...heads.kinds import KINDS
from ...heads.modules import Head
from ..recipe import Recipe, Settings

logger = logging.getLogger(__name__)


def native_start(config: HeadConfig, source: ModelSource) -> Head | None:
    """Load the target's own head, if the planned one is of that kind. The plan itself reads no weights."""
    return assemble(*read(source)) if KINDS[config.head_type].is_native else None


def defaults_of_kind(given: Recipe, config: HeadConfig) -> Settings:
    """Return the kind's training defaults for the keys that `given` does not set. A warm start may decide the kind."""
    defaults = KINDS[config.head_type].training_defaults
    return {key: value for key, value in defaults.items() if key.partition(".")[2] not in given.train.model_fields_set}


def suggest_native_head(recipe: Recipe, source: ModelSource) -> None:
    if recipe.head.start is None and has_mtp_layer(source):
        logger.warning(
            "note: %s ships with a trained MTP layer, which is a better start than a new %s head. To fine-tune that "
            "layer instead, use --head-type mtp.",
            source.name, recipe.head.type,
        )  # fmt: skip
