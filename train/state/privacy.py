"""Keeps what a run derives from the user's text for its owner alone, as a server does with its records."""

from __future__ import annotations

import contextlib
import logging
import os
import stat
from pathlib import Path

from ...base.errors import UserError
from ..recipe import Recipe

logger = logging.getLogger(__name__)
_GROUP_AND_OTHERS = 0o077


def is_private(recipe: Recipe) -> bool:
    """Return whether the run reads the user's text, or starts from a head that only its owner may read."""
    if recipe.data.path is not None or recipe.eval.prompts is not None:
        return True
    start = Path(recipe.head.init_from or "").expanduser()
    return recipe.head.init_from is not None and start.is_dir() and not start.stat().st_mode & _GROUP_AND_OTHERS


def make_private_folder(folder: Path) -> None:
    """Create the folder or close an existing one to others, before anything is written into it."""
    is_new = not folder.exists()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        _restrict(folder)
    if not folder.stat().st_mode & _GROUP_AND_OTHERS:
        return
    if is_new or any(not item.name.startswith(".") for item in folder.iterdir()):
        # Either the file system has no permissions, or the text is already there and another user owns it.
        logger.warning("warning: the permissions of %s cannot be changed, so others may read your text there.", folder)
    else:
        raise UserError(f"{folder} cannot be closed to other users. Name a new folder inside it, such as {folder}/run.")


def restrict_contents(folder: Path) -> None:
    """Close each file to others too, so that a copy of it is as private as the folder."""
    for parent, folders, files in os.walk(folder):  # Unlike `rglob`, this allows other jobs to remove their folders.
        for path in (Path(parent, name) for name in (*folders, *files)):
            with contextlib.suppress(OSError):  # The folder already protects it.
                if not path.is_symlink():
                    _restrict(path)


def _restrict(path: Path) -> None:
    path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_GROUP_AND_OTHERS)
