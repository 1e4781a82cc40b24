"""The prompts of an evaluation."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from ...base.conversations import Dialogue, Dropped, read_dialogues, to_dialogues
from ...base.errors import UserError

logger = logging.getLogger(__name__)
PromptSource = str | Path | Sequence[Any] | None


def load_prompts(prompts: PromptSource, column: str | None = None) -> list[Dialogue]:
    """A file, folder or Hub dataset; a list of strings or conversations; or None for the built-in set."""
    dropped = Dropped()
    if prompts is None:
        prompts = str(resources.files(__package__) / "prompts.jsonl")
    if isinstance(prompts, str) and " " in prompts and not os.path.exists(os.path.expanduser(prompts)):
        raise UserError(f"{prompts!r:.200} is not a file or folder. To evaluate a prompt itself, pass it in a list.")
    if isinstance(prompts, str | Path):
        found = read_dialogues(prompts, dropped, column)
    else:
        rows = [prompts] if prompts and isinstance(prompts[0], Mapping) and "role" in prompts[0] else prompts
        found = to_dialogues(((f"prompt {number}", row) for number, row in enumerate(rows, 1)), dropped, column)
    dialogues = [dialogue for _, dialogue in found]
    if dropped and not dialogues:
        raise UserError(f"there is no usable prompt. Rows dropped: {dropped}.")
    if dropped:
        logger.warning("warning: rows dropped: %s", dropped)
    return dialogues
