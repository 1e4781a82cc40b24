"""Writing a head for another engine. Everything is checked before anything is written."""

from __future__ import annotations

import os
from pathlib import Path

from ...base.errors import UserError, suggest
from ...base.files import atomic
from ..modules import Head
from .checkpoint import load_head, write_folder
from .export_target import ExportTarget
from .layouts import to_layout

FORMATS = ("vllm", "sglang", "speculators")


def export_head(head: str | Path | Head, format: str, output: str | Path, target: str | Path | None = None) -> str:
    """Write `head` to the new or empty folder `output`, and return the command that serves it there."""
    if format not in FORMATS:
        raise UserError(f"format {format!r} is unknown. {suggest(format, FORMATS)}")
    folder = Path(output).expanduser()
    resolved = Path(os.path.realpath(folder))
    if resolved.exists() and (not resolved.is_dir() or any(resolved.iterdir())):
        raise UserError(f"{output} already exists. Choose another --output, or remove it.")
    name, loaded = ("the head", head) if isinstance(head, Head) else (str(head), load_head(head))
    config = loaded.config
    tensors = {key: tensor.cpu() for key, tensor in loaded.state_dict().items()}
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"{name} is damaged: tensor {key} holds NaN or infinity. Get a fresh copy, or train again.")

    destination = ExportTarget(_target_name(name, config.target, target), name, config)
    saved, tensors = to_layout(config, tensors, format, destination)
    with atomic(folder) as partial:
        write_folder(partial, saved, tensors)
    command = destination.sglang_command if format == "sglang" else destination.vllm_command
    return command(config, folder)


def _target_name(head_name: str, recorded: str | None, given: str | Path | None) -> str:
    if given:
        return os.path.expanduser(given)
    if recorded is None:
        raise UserError("the head does not record its target. Name it with --target MODEL.")
    if os.path.isabs(recorded) and not os.path.isdir(recorded):
        raise UserError(f"{head_name} was trained for {recorded}, which is not here. Name it with --target MODEL.")
    return recorded
