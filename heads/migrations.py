"""Migration of a head's config.json as earlier releases wrote it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

# Format version 1, and version 2 as it was first written, store the keys of every kind of head in each file. A key
# that belongs to another kind holds the value below.
_UNUSED_HEAD_KEYS: dict[str, Any] = {
    "intermediate_size": 0, "num_q_heads": 0, "num_kv_heads": 0, "head_dim": 0, "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}, "max_position_embeddings": 2048,
    "own_embedding": False, "qkv_bias": False, "fc_bias": False,
    "fc_norm": False, "norm_output": False, "norm_before_fc": False, "norm_before_residual": False,
    "medusa_depth": 0, "medusa_layers": 1, "shared_lm_head": True,
    "markov_rank": 0, "confidence_head": False, "confidence_head_with_markov": False,
}  # fmt: skip


def migrate_head_config(saved: dict[str, Any], own_keys: Collection[str]) -> dict[str, Any]:
    """Return `saved` without the unused keys of other kinds of head. `own_keys` are the keys of its own kind."""
    unused = {key: value for key, value in _UNUSED_HEAD_KEYS.items() if key not in own_keys}
    return {key: value for key, value in saved.items() if (key, value) not in unused.items()}
