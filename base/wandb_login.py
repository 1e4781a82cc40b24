"""How to start a W&B run without ever prompting for a login."""

from __future__ import annotations

import netrc
import os
from typing import Any
from urllib.parse import urlsplit


def wandb_arguments(mode: str = "auto") -> dict[str, Any]:
    """Arguments for wandb.init: online if someone is logged in, offline otherwise."""
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE", "online")
    if mode not in ("offline", "dryrun", "disabled") and not _logged_in():
        mode = "offline"
    return {"mode": mode, "settings": {"silent": True, "console": "off"}}


def _logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        hosts = netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
    return urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc in hosts
