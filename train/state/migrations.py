"""Brings the run.json of an earlier release up to date."""

from __future__ import annotations

from typing import Any

# The first release lacked these settings. The values say what it did, whatever today's defaults are.
_FIRST_RELEASE_SETTINGS: dict[str, Any] = {
    "time": None,
    "quantization": None,
    "head.extend_vocab": False,
    "head.num_kv_heads": None,
    "data.chat_template_kwargs": {},
    "data.endpoint": None,
    "data.endpoint_model": None,
}


def migrate_run(run: dict[str, Any]) -> dict[str, Any]:
    settings = _FIRST_RELEASE_SETTINGS | run["settings"]
    if "text_rules" not in run and settings.get("train.feature_cache_gb") == 0:
        settings["train.feature_cache_gb"] = None  # 0 was the default, and did not yet turn off the cache on disk.
    return {"text_rules": 1, **run, "settings": settings}
