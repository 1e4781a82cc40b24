"""Brings the files that earlier releases stored up to date: a head's config.json, run.json and report.json.

Each function takes parsed JSON and returns it as today's code would have written it. Records, training_facts.json and
plan.json have had only one format. tests/stored has the files of each release.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from .errors import UserError

REPORT_VERSION = 2

# Head format 1, and format 2 as it was first written, store the keys of every kind of head in each file. A key
# that belongs to another kind holds the value below.
_UNUSED_HEAD_KEYS: dict[str, Any] = {
    "intermediate_size": 0, "num_q_heads": 0, "num_kv_heads": 0, "head_dim": 0, "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}, "max_position_embeddings": 2048,
    "own_embedding": False, "qkv_bias": False, "fc_bias": False,
    "fc_norm": False, "norm_output": False, "norm_before_fc": False, "norm_before_residual": False,
    "medusa_depth": 0, "medusa_layers": 1, "shared_lm_head": True,
    "markov_rank": 0, "confidence_head": False, "confidence_head_with_markov": False,
}  # fmt: skip

# The first release lacked these recipe keys. The values say what it did, whatever today's defaults are.
_FIRST_RELEASE_SETTINGS: dict[str, Any] = {
    "time": None,
    "quantization": None,
    "head.extend_vocab": False,
    "head.num_kv_heads": None,
    "data.chat_template_kwargs": {},
    "data.endpoint": None,
    "data.endpoint_model": None,
    "train.schedule": "linear",
    "size": "full",
    "data.quantization": None,
}
# Until train.excerpts was added, these kinds of head ignored these keys. The values say what they did.
_ONCE_IGNORED_SETTINGS: dict[str, dict[str, Any]] = {
    "eagle3": {"head.num_layers": 1, "head.sliding_window": None},
    "eagle": {"head.sliding_window": None},
}


def migrate_head_config(saved: dict[str, Any], own_keys: Collection[str]) -> dict[str, Any]:
    """Return `saved` without the unused keys of other kinds of head. `own_keys` are the keys of its own kind."""
    unused = {key: value for key, value in _UNUSED_HEAD_KEYS.items() if key not in own_keys}
    return {key: value for key, value in saved.items() if (key, value) not in unused.items()}


def migrate_run(run: dict[str, Any], has_schedule: bool) -> dict[str, Any]:
    """Return a parsed run.json in the current form. `has_schedule` says whether the run has stored its plan.json."""
    settings = _FIRST_RELEASE_SETTINGS | run["settings"]
    if "train.excerpts" not in settings:
        ignored = _ONCE_IGNORED_SETTINGS.get(settings["head.type"], {})
        settings = {"head.sliding_window": None} | settings | ignored | {"train.excerpts": False}
    if "text_rules" not in run and settings.get("train.feature_cache_gb") == 0:
        settings["train.feature_cache_gb"] = None  # 0 was the default, and did not yet turn off the cache on disk.
    if run.get("text_rules") == 2 and settings["time"] is not None and not has_schedule:
        # While a time budget was still timing its first batch, that batch's size was stored as the number of samples.
        first_batch = min(settings["data.max_num_seqs"], settings["data.shard_size"])
        if settings["data.num_samples"] == first_batch:
            settings["data.num_samples"] = None
    return {"text_rules": 1, "split_rules": 1, "working_folder": None, **run, "settings": settings}


def migrate_report(saved: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a parsed report in the current format. `name` stands for the file in error messages.

    Version 1 has no "format_version". Its first release also lacks the keys that are filled in here. Reports of both
    versions may lack the gain and the diagnosis.
    """
    version = saved.get("format_version", 1)
    if version not in range(1, REPORT_VERSION + 1):
        raise UserError(
            f"{name} has report format {version!r}, but this release reads formats up to {REPORT_VERSION}. "
            "Upgrade drafthead to open it."
        )
    if version == 1:
        absent = ("acceptance", "engine_acceptance", "server", "prompt_source", "cut_short", "learning")
        replies = [dict.fromkeys(("id", "acceptance_length", "seconds")) | reply for reply in saved["replies"]]
        saved = dict.fromkeys(absent) | {"acceptance_only": False, "warnings": []} | saved | {"replies": replies}
    rates = saved["tokens_per_second"]
    gain = rates["speculative"] / rates["lookup"] if "lookup" in rates else None
    added: dict[str, Any] = {"gain": gain, "gain_interval": None, "diagnosis": None, "advice": []}
    return added | saved | {"format_version": REPORT_VERSION}
