"""Everything that affects a text. Stored runs find theirs by a hash of it, so no part may change its meaning."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from ...base.models.source import ModelSource
from ..recipe import Recipe
from .row_digest import RowDigest
from .self_prompts import SELF_PROMPT_SETTINGS
from .shards import FORMAT_VERSION


def text_identity(
    recipe: Recipe, source: ModelSource, rows: RowDigest, size: int, max_length: int, generator: str | None
) -> dict[str, Any]:
    """`generator` names the code and the dtype that generate the replies. It is None if the rows have their own."""
    data = recipe.data
    identity = {
        "format_version": FORMAT_VERSION,
        "rows": rows.hexdigest(),
        "size": size,
        "tokenizer": source.tokenizer_fingerprint,
        "chat_template": template_hash(source),
        "eos": sorted(source.eos_token_ids),
        "max_length": max_length,
        "shard_size": data.shard_size,
    }
    if data.chat_template_kwargs:
        identity["chat_template_kwargs"] = data.chat_template_kwargs
    # These two keep a new run from reusing text that earlier rules produced differently. The engine's replies to
    # plain prompts are the same under all rules, so they get neither.
    if not (generator and generator.startswith("engine") and rows.are_plain):
        identity["text_rules"] = 2
    if rows.rendering:
        identity["rendering"] = rows.rendering
    if generator is None:
        return identity
    settings = {"temperature", "max_new_tokens"}
    if data.path is None:
        settings |= set(SELF_PROMPT_SETTINGS)
    # Text of data.quantization gets the same fingerprint as that of a target that is rounded in the same way.
    weights, rounding = source.fingerprint or source.recorded_name, text_rounding(recipe, source)
    return {
        **identity,
        **data.model_dump(include=settings),
        "target": f"{weights}+{rounding}" if rounding else weights,
        "target_config": hashlib.sha256(source.config_bytes).hexdigest(),
        "generator": generator,
        "seed": recipe.seed,
    }


def text_rounding(recipe: Recipe, source: ModelSource) -> str | None:
    """Return the format to which the target is rounded only to generate text."""
    return None if source.rounding or recipe.data.endpoint else recipe.data.quantization


def template_hash(source: ModelSource) -> str:
    return hashlib.sha256(str(source.tokenizer.chat_template).encode()).hexdigest()


def identity_key(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
