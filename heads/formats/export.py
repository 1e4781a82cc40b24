"""Writing a head for another engine, or to be shared. Everything is checked before anything is written."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...base.errors import UserError, suggest
from ...base.files import atomic
from ..modules import Head
from .block_layouts import to_block_layout
from .card import hub_name, write_card
from .checkpoint import load_head, stored_tensors, write_folder
from .commands import own_commands, serving_command
from .destinations import doubt_about
from .export_target import ExportTarget, fitting_source
from .hub import check_repo_name, open_repo, upload
from .layout_parts import HeadLayout
from .layouts import to_layout

logger = logging.getLogger(__name__)
FORMATS = ("vllm", "sglang", "speculators", "drafthead")


class _Export(NamedTuple):
    layout: HeadLayout
    target: str | None
    command: Callable[[str], str]  # from where the head is to what serves it on this machine
    card_commands: Callable[[str], list[str]]  # likewise, for anyone


def export_head(
    head: str | Path | Head,
    format: str,
    output: str | Path | None,
    target: str | Path | None = None,
    *,
    push_to_hub: str | None = None,
) -> str:
    """Write `head` to the new or empty folder `output`, and return the command that serves it there.

    `push_to_hub` names a repository that gets the same files, and is created private. `output` may then be None.
    """
    _check_arguments(format, output, push_to_hub)
    name, loaded = ("the head", head) if isinstance(head, Head) else (str(head), load_head(head))
    for key, tensor in loaded.state_dict().items():
        if not tensor.isfinite().all():
            raise UserError(f"{name} is damaged: tensor {key} holds NaN or infinity. Get a fresh copy, or train again.")
    given_target = os.path.expanduser(target) if target else None
    if format == "drafthead":
        export = _in_our_format(loaded, name, given_target)
    else:
        export = _for_another_engine(loaded, name, given_target, format, is_pushed=push_to_hub is not None)

    repo = None if push_to_hub is None else open_repo(push_to_hub)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()) if output is None else output).expanduser()
        with atomic(folder) as partial:
            write_folder(partial, export.layout.saved, export.layout.tensors)
            write_card(partial, loaded.config, loaded.facts, format, export.target, export.card_commands(repo or "."))
        if repo is not None:
            upload(folder, repo)
    return export.command(str(repo if output is None else folder))


def _check_arguments(format: str, output: str | Path | None, repo: str | None) -> None:
    if format not in FORMATS:
        raise UserError(f"format {format!r} is unknown. {suggest(format, FORMATS)}")
    if repo is not None:
        check_repo_name(repo)
    elif output is None:
        raise UserError("say where the head goes: --output DIR, --push-to-hub REPO, or both.")
    if output is not None:
        resolved = Path(os.path.realpath(Path(output).expanduser()))
        if resolved.exists() and (not resolved.is_dir() or any(resolved.iterdir())):
            raise UserError(f"{output} already exists. Choose another --output, or remove it.")


def _in_our_format(head: Head, name: str, given_target: str | None) -> _Export:
    """A copy that records its target only by a name on the Hub."""
    if given_target:
        fitting_source(given_target, name, head.config)
    config = replace(head.config, target=hub_name(given_target or head.config.target))
    return _Export(
        HeadLayout(config, config.to_json(), stored_tensors(head)),
        config.target,
        command=lambda location: own_commands(location, config.target)[0],
        card_commands=lambda location: own_commands(location, config.target),
    )


def _for_another_engine(head: Head, name: str, given_target: str | None, format: str, is_pushed: bool) -> _Export:
    config = head.config
    target = ExportTarget(given_target or _recorded_target(name, config.target), name, config)
    tensors = {key: tensor.cpu() for key, tensor in head.state_dict().items()}
    layout = (to_block_layout if config.is_block else to_layout)(config, tensors, format, target)
    if format == "speculators" and is_pushed:
        if (shared_name := hub_name(target.model)) is None:
            raise UserError(
                f"the speculators layout loads its target by name, and {target.model} is a local folder. "
                "Give its name on the Hub with --target, or push with --format vllm."
            )
        layout.saved["speculators_config"]["verifier"]["name_or_path"] = shared_name
    if target.family and (doubt := doubt_about(format, layout.head, target.family)):
        logger.warning("note: %s", doubt)
    return _Export(
        layout,
        target.name,
        command=lambda location: serving_command(format, layout.head, location, target.served),
        card_commands=lambda location: [serving_command(format, layout.head, location, target.served.without_paths())],
    )


def _recorded_target(head_name: str, recorded: str | None) -> str:
    if recorded is None:
        raise UserError("the head does not record its target. Name it with --target MODEL.")
    if os.path.isabs(recorded) and not os.path.exists(recorded):
        raise UserError(f"{head_name} was trained for {recorded}, which is not here. Name it with --target MODEL.")
    return recorded
