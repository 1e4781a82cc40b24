"""Reading model folders from disk or the Hub, and writing files so that a crash leaves no half of one."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from .errors import UserError, first_line

SHARD_INDEX = "model.safetensors.index.json"


class _PatientBar(tqdm):
    """Shows only when a download takes a while, so that cached files pass in silence."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        self._shows_at = time.monotonic() + 2
        super().__init__(*args, **options | {"delay": 2})

    def display(self, *args: Any, **options: Any) -> Any:
        return time.monotonic() > self._shows_at and super().display(*args, **options)


def find_folder(name: str | Path, patterns: list[str]) -> Path:
    """`name` if it is a folder; otherwise the files of that Hub repository which match `patterns`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"{name} is a file. Give the folder that holds it and its config.json.")
    if path.is_absolute() or str(name).startswith(".") or len(path.parts) > 2:
        raise UserError(f"{name} does not exist. Give a folder or the name of a model on the Hugging Face Hub.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(str(name), allow_patterns=patterns, tqdm_class=_PatientBar))
    except Exception as error:  # the Hub client raises its own, its HTTP library's and the system's errors
        raise UserError(
            f"{name} is not a folder, and the Hugging Face Hub did not provide it ({first_line(error)}).\n"
            "Check the spelling and the connection; for a private or gated model, run `hf auth login`."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Give a complete folder, or copy or download it again.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair it, or copy or download it again.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def adapter_base(folder: Path, name: str | Path) -> str:
    """The model that the adapter in `folder`, which the user calls `name`, was trained on."""
    if not (base := read_json(folder / "adapter_config.json").get("base_model_name_or_path")):
        raise UserError(f"{name} is an adapter, but its adapter_config.json has no base_model_name_or_path.")
    return base


def shard_of_tensor(folder: Path) -> dict[str, str]:
    """The file that holds each tensor of a sharded model; empty for any other."""
    index = folder / SHARD_INDEX
    return read_json(index).get("weight_map", {}) if index.exists() else {}


def open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing, truncated or damaged ({error}). Copy or download it again.") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        file = open_safetensors(path)
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"{path} is damaged or holds more than tensors ({first_line(error)}). Get a fresh copy."
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise UserError(f"{path} must hold a dictionary of tensors, as state_dict() gives.")
    return tensors


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def commit(path: Path) -> None:
    """Flush `partial_path(path)` to disk and move it into place."""
    partial = partial_path(path)
    for file in [partial, *partial.rglob("*")]:
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
    if path.is_dir():  # a rename cannot replace a folder that has files
        replaced = path.with_name(f".{path.name}.replaced")
        remove(replaced)
        path.rename(replaced)
        partial.rename(path)
        remove(replaced)
    else:
        partial.replace(path)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path at which to write a file or folder; it becomes `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial_path(path))
    try:
        yield partial_path(path)
        commit(path)
    finally:
        remove(partial_path(path))
