"""The model card and the training facts that it shows. Both are meant to be shared, so they hold no local path."""

from __future__ import annotations

import logging
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ...base.errors import UserError
from ...base.files import read_json, write_json
from ..config import HeadConfig
from ..kinds import KINDS

logger = logging.getLogger(__name__)

FACTS_FILE = "training_facts.json"
FACTS_VERSION = 1
TAG = "drafthead"
TARGET_PLACEHOLDER = "TARGET"  # the commands on a card use this in place of a target that is a local folder
_CACHED_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[^/]+/?$")
_PATH = re.compile(r"(?<![\w:/.~])(~|\.\.?)?/[^\s/]\S*")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&#~$]")


def hub_name(model: str | None) -> str | None:
    """Return the model's name on the Hub, or None if it is a local folder outside the Hub client's cache."""
    if not model:
        return None
    if cached := _CACHED_SNAPSHOT.search(model):
        model = cached[1].replace("--", "/")
    elif os.path.exists(model):
        return None
    try:
        validate_repo_id(model)
    except HFValidationError:
        return None
    return model.strip()


def own_commands(location: str, config: HeadConfig) -> list[str]:
    """Return the commands that a card in our own format shows. The first serves the head at `location`."""
    head = shlex.quote(location) + ("" if hub_name(config.target) else f" --target {TARGET_PLACEHOLDER}")
    as_trained = f"{head} --quantization {shlex.quote(rounding)}" if (rounding := config.target_quantization) else head
    return [
        f"serve-head {as_trained}",
        f"eval-head {as_trained}",
        f"export-head {head} --format vllm --output ../head-vllm",
    ]


def write_card(
    folder: Path, config: HeadConfig, facts: Mapping[str, str], format: str, target: str | None, commands: Sequence[str]
) -> None:
    """Write README.md and the training facts into `folder`. `commands` must already be free of local paths."""
    facts = {_without_folders(str(label)): _without_folders(str(text)) for label, text in facts.items()}
    if facts:
        write_json(folder / FACTS_FILE, {"format_version": FACTS_VERSION, "facts": facts})
    card = _card(config, facts, format, hub_name(target), commands)
    (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")


def read_facts(folder: Path) -> dict[str, str]:
    """Return the training facts, if any. A head works without them, so a damaged file only causes a warning."""
    path = folder / FACTS_FILE
    if not path.exists():
        return {}
    try:
        saved = read_json(path)
        facts = saved.get("facts")
        if saved.get("format_version") != FACTS_VERSION or not isinstance(facts, dict):
            raise UserError(f"{path} is not in format version {FACTS_VERSION}.")
    except UserError as error:
        logger.warning("warning: the head's training facts are left out. %s", error)
        return {}
    return {label: str(text) for label, text in facts.items()}


def _without_folders(text: str) -> str:
    """Shorten each path to its last part: "40 rows of /home/me/chats.jsonl" becomes "40 rows of chats.jsonl"."""
    if _PATH.match(text):  # the whole text may be one path that contains spaces
        return Path(text).name
    return _PATH.sub(lambda path: Path(path[0]).name, text)


def _escaped(text: str) -> str:
    """Put the text on one line, and escape the characters that Markdown would interpret."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _card(
    config: HeadConfig, facts: dict[str, str], format: str, base_model: str | None, commands: Sequence[str]
) -> str:
    kind = KINDS[config.head_type].title
    metadata = {
        "library_name": format,
        **({"base_model": base_model} if base_model else {}),
        "tags": ["speculative-decoding", config.head_type, TAG],
    }
    if config.acceptance_length is not None:
        facts = facts | {"Held-out acceptance length (chain of 3, no lookup)": f"{config.acceptance_length:.2f}"}
    target = _escaped(base_model) if base_model else "its target"
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {kind} draft head" + (f" for {target}" if base_model else ""),
        f"It speeds up {target} by speculative decoding, without changing the output. The files are in the "
        f"`{format}` layout.",
        "## Serving",
        "\n".join(f"    {command}" for command in commands),
    ]
    if any(TARGET_PLACEHOLDER in command for command in commands) and not base_model:
        paragraphs.append(f"In place of {TARGET_PLACEHOLDER}, name the model that the head was trained for.")
    if facts:
        rows = [f"| {_escaped(label)} | {_escaped(text)} |" for label, text in facts.items()]
        paragraphs += ["## Training", "\n".join(["| | |", "|---|---|", *rows])]
    return "\n\n".join(paragraphs) + "\n"
