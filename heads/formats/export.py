"""Exports a head for another engine or for the Hub. Every check runs before anything is written."""

from __future__ import annotations

import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ...base.errors import UserError, first_line, suggest
from ...base.files import atomic
from ...base.models.opening import open_model
from ..fit import check_finite
from ..modules import Head
from . import dflash, eagle, llama_cpp, medusa, mtp, speculators
from .card import FACTS_FILE, TAG, hub_name, own_commands, write_card
from .checkpoint import load_head, stored_tensors, write_folder
from .engines import serving_command, support_warning
from .export_target import ExportTarget, open_checked_target
from .published import ExportedHead, cannot_express

logger = logging.getLogger(__name__)

_ENGINE_WRITERS: dict[str, Callable[..., ExportedHead]] = {
    "eagle3": eagle.write_eagle3,
    "eagle": eagle.write_eagle,
    "dflash": dflash.write,
    "dspark": dflash.write,
    "mtp": mtp.write,
}
# For each format, this gives the function that writes each kind of head. A kind that is not listed is refused.
WRITERS: dict[str, dict[str, Callable[..., ExportedHead]]] = {
    "vllm": _ENGINE_WRITERS | {"medusa": medusa.write},
    "sglang": _ENGINE_WRITERS,
    "speculators": {
        "eagle3": speculators.write_eagle3,
        "dflash": speculators.write_block,
        "dspark": speculators.write_block,
    },
}
FORMATS = (*WRITERS, "gguf", "drafthead")
_HEAD_FILES = {"config.json", "model.safetensors", "README.md", FACTS_FILE}
# A repository that holds only such files counts as empty.
_BOILERPLATE = re.compile(r"\.git\w+|(LICEN[CS]E|NOTICE)(\.md|\.txt)?", re.I)
# Such a file belongs to a model or an adapter, and a head's repository has none except its model.safetensors.
_MODEL_FILE = re.compile(
    r"\.(safetensors|gguf|bin|pt|pth|ckpt|onnx|h5|msgpack|npz|nemo)$|(adapter|generation|tokenizer)_config\.json$"
    r"|tokenizer\.(json|model)$",
    re.I,
)


class _Export(NamedTuple):
    """An export that is ready to be written. Both functions take the folder or Hub name where the head will be."""

    head: ExportedHead
    target: str | None
    command: Callable[[str], str]  # returns the command that serves the head on this machine
    card_commands: Callable[[str], list[str]]  # returns the commands for the model card, without local paths


def export_head(
    head: str | Path | Head,
    format: str,
    output: str | Path | None,
    target: str | Path | None = None,
    *,
    push_to_hub: str | None = None,
) -> str:
    """Write `head` to the new or empty folder `output`, and return the command that serves it there.

    For the format "gguf", `output` is a new file, and `target` is the GGUF file that llama.cpp will serve.
    `push_to_hub` names a repository that receives the same files. A new repository is private. With `push_to_hub`,
    `output` may be None.
    """
    _check_arguments(format, output, push_to_hub)
    given_target = os.path.expanduser(target) if target else None
    owner = open_model(given_target) if given_target and mtp.means_native_head(head) else None
    name, loaded = ("the head", head) if isinstance(head, Head) else (str(head), load_head(head, target=owner))
    check_finite(name, loaded)
    if format == "gguf":
        assert output is not None
        return _export_gguf(loaded, name, given_target, Path(output).expanduser())
    if format == "drafthead":
        export = _in_our_format(loaded, name, given_target)
    else:
        export = _for_another_engine(loaded, name, given_target, format, is_pushed=push_to_hub is not None)

    repo = None if push_to_hub is None else _open_repo(push_to_hub)
    _refuse_used_folder(output)  # again, since a download may have taken minutes
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()) if output is None else output).expanduser()
        with atomic(folder) as partial:
            write_folder(partial, export.head.saved, export.head.tensors)
            write_card(partial, loaded.config, loaded.facts, format, export.target, export.card_commands(repo or "."))
        if repo is not None:
            _upload(folder, repo)
    return export.command(str(repo if output is None else folder))


def _check_arguments(format: str, output: str | Path | None, repo: str | None) -> None:
    if format not in FORMATS:
        raise UserError(f"format {format!r} is unknown. {suggest(format, FORMATS)}")
    if format == "gguf":
        if repo is not None or output is None:
            raise UserError("--format gguf writes one file. Name it with --output HEAD.gguf, without --push-to-hub.")
        _refuse_existing_file(Path(output).expanduser())
        return
    if repo is not None:
        try:
            validate_repo_id(repo)
        except HFValidationError:
            raise UserError(f"{repo!r} is not a name on the Hub. Give --push-to-hub OWNER/NAME.") from None
    elif output is None:
        raise UserError("say where the head goes: --output DIR, --push-to-hub REPO, or both.")
    _refuse_used_folder(output)


def _refuse_used_folder(output: str | Path | None) -> None:
    if output is not None:
        resolved = Path(os.path.realpath(Path(output).expanduser()))
        if resolved.exists() and (not resolved.is_dir() or any(resolved.iterdir())):
            raise UserError(f"{output} already exists. Choose another --output, or remove it.")


def _refuse_existing_file(output: Path) -> None:
    if output.is_dir():
        raise UserError(f"{output} is a folder, and --format gguf writes one file. Try --output {output / 'head.gguf'}")
    if output.exists():
        raise UserError(f"{output} already exists. Choose another --output, or remove it.")


def _export_gguf(head: Head, name: str, given_target: str | None, output: Path) -> str:
    tensors = {key: tensor.cpu() for key, tensor in head.state_dict().items()}
    converted = llama_cpp.convert(
        name, head.config, tensors, given_target or _recorded_target(name, head.config.target)
    )
    with atomic(output) as partial:
        llama_cpp.write(converted, partial)
    return converted.command(str(output))


def _in_our_format(head: Head, name: str, given_target: str | None) -> _Export:
    """Prepare a copy that records its target's name on the Hub, and no local path."""
    if given_target:
        open_checked_target(given_target, name, head.config)
    config = replace(head.config, target=hub_name(given_target or head.config.target))
    return _Export(
        ExportedHead(config, config.to_json(), stored_tensors(head)),
        config.target,
        command=lambda location: own_commands(location, config)[0],
        card_commands=lambda location: own_commands(location, config),
    )


def _for_another_engine(head: Head, name: str, given_target: str | None, format: str, is_pushed: bool) -> _Export:
    config = head.config
    target = ExportTarget(given_target or _recorded_target(name, config.target), name, config)
    write = WRITERS[format].get(config.head_type)
    if write is None:
        other_format = "vllm" if config.head_type in WRITERS["vllm"] else "drafthead"
        raise cannot_express(format, f"a head of type {config.head_type}. Use --format {other_format}")
    tensors = {key: tensor.cpu() for key, tensor in head.state_dict().items()}
    exported = write(config, tensors, format, target)
    if format == "speculators" and is_pushed:
        if (shared_name := hub_name(target.model)) is None:
            raise UserError(
                f"the speculators layout loads its target by name, and {target.model} is a local folder. "
                "Give its name on the Hub with --target, or push with --format vllm."
            )
        exported.saved["speculators_config"]["verifier"]["name_or_path"] = shared_name
    if target.family and (warning := support_warning(format, exported.config, target.family)):
        logger.warning("note: %s", warning)
    served, shared = target.served, target.served.without_paths()
    return _Export(
        exported,
        target.name,
        command=lambda location: serving_command(format, exported.config, location, served),
        card_commands=lambda location: [serving_command(format, exported.config, location, shared)],
    )


def _recorded_target(head_name: str, recorded: str | None) -> str:
    if recorded is None:
        raise UserError("the head does not record its target. Name it with --target MODEL.")
    if os.path.isabs(recorded) and not os.path.exists(recorded):
        raise UserError(f"{head_name} was trained for {recorded}, which is not here. Name it with --target MODEL.")
    return recorded


def _open_repo(repo: str) -> str:
    """Create the repository if it does not exist, and return its full name, OWNER/NAME.

    A new repository is private, since a head may have learned from private text.
    """
    with _hub_errors(repo):
        api = huggingface_hub.HfApi()
        name = api.create_repo(repo, private=True, exist_ok=True).repo_id
        info = api.model_info(name)
    files = {file.rfilename for file in info.siblings or () if not _BOILERPLATE.fullmatch(file.rfilename)}
    # Anybody can add our tag to a card, so a repository with the tag must also have the files of a head.
    holds_our_head = TAG in (info.tags or ()) and "config.json" in files
    foreign = {file for file in files - _HEAD_FILES if _MODEL_FILE.search(file)} if holds_our_head else files
    if foreign:
        example = min(foreign, key=lambda file: (not _MODEL_FILE.search(file), file))
        raise UserError(
            f"{name} holds files or a model that drafthead did not write, such as {example}. Push to a new or empty "
            "repository."
        )
    return name


def _upload(folder: Path, repo: str) -> None:
    """Upload the folder in one commit, which also removes an earlier head's training facts."""
    with _hub_errors(repo):
        huggingface_hub.HfApi().upload_folder(
            repo_id=repo, folder_path=folder, commit_message="Upload a draft head", delete_patterns=[FACTS_FILE]
        )


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client raises its own errors, its HTTP library's and the system's
        raise UserError(
            f"the head was not pushed to {repo} ({first_line(error)}).\n"
            "Check the name and the connection, and run `hf auth login` with a token that may write."
        ) from error
