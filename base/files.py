"""Reads model folders from disk or the Hub, and writes files atomically, so that a crash leaves no partial file."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from .errors import UnavailableError, UserError, first_line

SHARD_INDEX = "model.safetensors.index.json"
_DESCRIPTOR_FOLDER = re.compile(r"/dev/fd|/proc/.+/fd")


class _DelayedProgressBar(tqdm):
    """A progress bar that appears only if a download takes a while, so that cached files print nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        self._shows_at = time.monotonic() + 2
        super().__init__(*args, **options | {"delay": 2})

    def display(self, *args: Any, **options: Any) -> Any:
        return time.monotonic() > self._shows_at and super().display(*args, **options)


def find_folder(name: str | Path, patterns: list[str]) -> Path:
    """Return `name` if it is a folder. Otherwise download the files that match `patterns` from that Hub repository."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"{name} is a file. Give the folder that holds it and its config.json.")
    if path.suffix.lower() == ".gguf":
        raise UserError(f"{name} does not exist. A GGUF file must be on this machine: `hf download` fetches one.")
    if path.is_absolute() or str(name).startswith(".") or len(path.parts) > 2:
        raise UserError(f"{name} does not exist. Give a folder or the name of a model on the Hugging Face Hub.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(name), allow_patterns=patterns, tqdm_class=_DelayedProgressBar))
    except Exception as error:  # It may come from the Hub client, its HTTP library or the system.
        # When offline, the cache may lack only files that we never read. If one is needed, its reader reports that.
        if partly_cached := getattr(error, "snapshot_path", None):
            return Path(partly_cached)
        raise UnavailableError(
            f"{name} is not a folder, and the Hugging Face Hub did not provide it ({first_line(error)}).\n"
            "Check the spelling and the connection; for a private or gated model, run `hf auth login`."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Give a complete folder, or copy or download it again.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair it, or copy or download it again.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def shard_of_tensor(folder: Path) -> dict[str, str]:
    """Map each tensor's name to the file that holds it. The map is empty if the model is not sharded."""
    index = folder / SHARD_INDEX
    return read_json(index).get("weight_map", {}) if index.exists() else {}


def open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing, truncated or damaged ({error}). Copy or download it again.") from error


def read_tensor(path: Path, name: str) -> Tensor:
    """Read a copy of a tensor. The one that safetensors returns is memory-mapped, and breaks if the file changes."""
    return open_safetensors(path).get_tensor(name).clone()


def read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return {name: read_tensor(path, name) for name in open_safetensors(path).keys()}  # noqa: SIM118
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=False)
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(
            f"{path} is damaged or holds more than tensors ({first_line(error)}). Get a fresh copy."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise UserError(f"{path} must hold a dictionary of tensors, as state_dict() gives.")
    return tensors


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path at which to write a file or a folder, and move that to `path` once it is complete.

    If something is at `path` already:

    - A file is replaced by a new file, which keeps its permissions. A new folder is refused.
    - A folder receives the files of a new folder, and keeps its other files. A new file is refused.
    - A link is followed.
    - A pipe or a device, such as /dev/stdout, is written to.

    Each call gets its own temporary path, so several processes may write to `path` at once. The last to finish wins.
    """
    path = path.expanduser()
    is_stream = _is_stream(path)
    destination = path if is_stream else Path(os.path.realpath(path))
    if is_stream:
        workspace = Path(tempfile.gettempdir())
    else:  # A rename cannot cross file systems, and an existing folder may be a mount point.
        workspace = destination if destination.is_dir() else destination.parent
    partial = workspace / f".{secrets.token_hex(8)}.partial"
    try:
        workspace.mkdir(parents=True, exist_ok=True)
        yield partial
        if is_stream:
            with destination.open("ab") as stream:
                stream.write(partial.read_bytes())
        else:
            _move_into_place(partial, destination)
    except OSError as error:  # The original error names the temporary file, or no file at all.
        raise OSError(error.errno, error.strerror or first_line(error), str(path)) from error
    except SafetensorError as error:
        raise OSError(f"{path} could not be written ({first_line(error)}). The disk may be full.") from error
    finally:
        with suppress(OSError):
            remove(partial)


def partial_path(path: Path) -> Path:
    """Return a fixed temporary path, at which several ranks can write together before `commit` moves it to `path`.

    The caller must keep other writers out.
    """
    return path.with_name(f".{path.name}.partial")


def commit(path: Path) -> None:
    _move_into_place(partial_path(path), path)


def remove(path: Path) -> None:
    """Remove a file or a folder. For a link, remove only the link and never what it points to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, even one redirected to a regular file."""
    if not path.exists() or path.is_dir():
        return False
    if not path.is_file():
        return True
    while not _DESCRIPTOR_FOLDER.fullmatch(os.path.realpath(path.parent)):
        if not path.is_symlink():
            return False
        path = path.parent / path.readlink()
    return True


def _move_into_place(partial: Path, destination: Path) -> None:
    for file in [partial, *partial.rglob("*")]:
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
    moves = list(_plan_moves(partial, destination))  # Planning first means that a refusal changes nothing.
    for source, replaced in moves:
        with suppress(FileNotFoundError):
            shutil.copymode(replaced, source)
        source.replace(replaced)
    remove(partial)


def _plan_moves(source: Path, destination: Path) -> Iterator[tuple[Path, Path]]:
    if not destination.exists():
        yield source, destination
    elif source.is_dir() and destination.is_dir():
        for item in sorted(source.iterdir()):
            yield from _plan_moves(item, destination / item.name)
    elif destination.is_dir():
        raise UserError(f"{destination} is a folder. Give the name of a file.")
    elif source.is_dir():
        raise UserError(f"{destination} is a file. Give the name of a folder.")
    elif not destination.stat().st_mode & 0o222:  # A rename would ignore that the file is read-only.
        raise UserError(f"{destination} is read-only. Give another name, or make it writable.")
    else:
        yield source, destination
