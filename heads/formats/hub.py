"""Uploading an export to the Hugging Face Hub."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ...base.errors import UserError, first_line
from .card import FACTS_FILE, TAG


def check_repo_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise UserError(f"{repo!r} is not a name on the Hub. Give --push-to-hub OWNER/NAME.") from None


def open_repo(repo: str) -> str:
    """Returns its name with its owner. A new one is private, since a head may have learned from private text."""
    with _hub_errors(repo):
        api = huggingface_hub.HfApi()
        name = api.create_repo(repo, private=True, exist_ok=True).repo_id
        info = api.model_info(name)
    files = {file.rfilename for file in info.siblings or ()}
    if files & {"config.json", "model.safetensors"} and TAG not in (info.tags or ()):
        raise UserError(f"{name} holds a model that drafthead did not write. Push to another repository.")
    return name


def upload(folder: Path, repo: str) -> None:
    """In one commit, which also removes an earlier head's training facts."""
    with _hub_errors(repo):
        huggingface_hub.HfApi().upload_folder(
            repo_id=repo, folder_path=folder, commit_message="Upload a draft head", delete_patterns=[FACTS_FILE]
        )


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client raises its own, its HTTP library's and the system's errors
        raise UserError(
            f"the head was not pushed to {repo} ({first_line(error)}).\n"
            "Check the name and the connection, and run `hf auth login` with a token that may write."
        ) from error
