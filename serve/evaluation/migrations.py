"""Brings a report.json that an earlier release saved up to the current format."""

from __future__ import annotations

from typing import Any

from ...base.errors import UserError

REPORT_VERSION = 2


def migrate_report(saved: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a parsed report in the current format. `name` stands for the file in error messages.

    Version 1 has no "format_version". Its first release also lacks the keys that are filled in here.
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
    return saved | {"format_version": REPORT_VERSION}
