"""How to start a W&B run without ever prompting for a login, or going online against the user's settings."""

from __future__ import annotations

import configparser
import netrc
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

LOCAL_MODES = ("offline", "dryrun", "disabled")


def wandb_arguments(mode: str = "auto") -> dict[str, Any]:
    """Arguments for wandb.init. They name a mode only to keep the run local; otherwise W&B's own settings decide."""
    arguments: dict[str, Any] = {"settings": {"silent": True, "console": "off"}}
    if mode == "auto":
        mode = _setting("mode") or "online"
    if mode not in LOCAL_MODES and _logged_in():
        return arguments
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # the client's crash reports would still be sent
    return arguments | {"mode": mode if mode in LOCAL_MODES else "offline"}


def _setting(name: str) -> str | None:
    """From the environment, or else from the files that commands such as `wandb offline` write.

    W&B's only public reader of these, wandb.setup(), starts its service and reads them just once in a process.
    """
    if value := os.environ.get(f"WANDB_{name.upper()}"):
        return value
    files = [Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings")]
    for root in (Path.cwd(), Path(os.environ.get("WANDB_DIR") or Path.cwd())):
        files += [root / "wandb/settings", root / ".wandb/settings"]
    for file in reversed(files):  # the nearest wins
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read(file.expanduser(), encoding="utf-8")
        except (configparser.Error, UnicodeDecodeError):
            continue  # as W&B does
        if value := parser.get("default", name, fallback=None):
            return value
    return None


def _logged_in() -> bool:
    if _setting("api_key") or _setting("identity_token_file"):
        return True
    try:
        hosts = netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
    return urlsplit(_setting("base_url") or "https://api.wandb.ai").netloc in hosts
