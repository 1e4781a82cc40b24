"""Reads model folders from disk or the Hub, and writes files atomically, so that a crash leaves no partial file.

No file that others can reach is mapped into memory. If a mapped file is cut short, as `cp` does before it writes, the
next access kills the process with SIGBUS.
"""

from __future__ import annotations

import errno
import json
import math
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError
from torch import Tensor
from tqdm import tqdm

from .errors import UnavailableError, UserError, first_line

SHARD_INDEX = "model.safetensors.index.json"
_DESCRIPTOR_FOLDER = re.compile(r"/dev/fd|/proc/.+/fd")
_SAFETENSORS_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu, "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_LARGEST_SAFETENSORS_HEADER = 100_000_000  # the format's own limit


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
        advice = "Check the spelling and the connection; for a private or gated model, run `hf auth login`."
        if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOSPC):
            advice = "Set HF_HOME to a folder that you can write to, and that has room for the model."
        raise UnavailableError(
            f"{name} is not a folder, and the Hugging Face Hub did not provide it ({first_line(error)}).\n{advice}"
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


def shard_of_tensor(folder: Path, index_name: str = SHARD_INDEX) -> dict[str, str]:
    """Map each tensor's name to the file that holds it. The map is empty if the model is not sharded."""
    if not (index := folder / index_name).exists():
        return {}
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise UserError(f"{index} has no weight_map from tensors to file names. Copy or download it again.")
    return shards


@dataclass(frozen=True)
class FileVersion:
    """A file as it was at one moment. Reading through this never mixes the bytes of two versions."""

    path: Path
    size: int
    modified_ns: int

    @staticmethod
    def of(path: Path) -> FileVersion:
        status = path.stat()
        return FileVersion(path.absolute(), status.st_size, status.st_mtime_ns)

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Open the file. On leaving, raise `UserError` if it is not this version any more."""
        try:
            with self.path.open("rb") as file:
                yield file
        finally:
            if not self.path.exists() or FileVersion.of(self.path) != self:
                raise UserError(f"{self.path} changed while it was being read. Try again once it is complete.")

    def read(self, offset: int, size: int) -> Tensor:
        """Read that many bytes into a new tensor."""
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        with self.opened() as file:
            file.seek(offset)
            if file.readinto(data.numpy().data) < size:  # type: ignore[attr-defined]
                raise UserError(f"{self.path} is truncated. Copy or download it again.")
        return data


@dataclass(frozen=True)
class TensorOnDisk:
    """The place, dtype and shape of one tensor in a safetensors file."""

    file: FileVersion
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        return self.file.read(self.offset, self.nbytes).view(self.dtype).view(self.shape)

    def __getitem__(self, index: int) -> TensorOnDisk:
        """Select along the first dimension, without reading anything."""
        return TensorOnDisk(self.file, self.offset + index * self.nbytes // self.shape[0], self.dtype, self.shape[1:])


def open_safetensors(path: Path) -> dict[str, TensorOnDisk]:
    """List a file's tensors by name. safetensors' own reader either maps the file, or reads a whole tensor per row."""
    try:
        version = FileVersion.of(path)
        with version.opened() as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(version.size, _LARGEST_SAFETENSORS_HEADER):
                raise ValueError("its header is too long")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors, end = {}, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _SAFETENSORS_DTYPES:
                raise UserError(f"{path} holds {name} as {entry['dtype']}, which cannot be read. Use 16-bit weights.")
            shape = tuple(torch.Size(entry["shape"]))
            tensor = tensors[name] = TensorOnDisk(version, 8 + length + end, _SAFETENSORS_DTYPES[entry["dtype"]], shape)
            if min(shape, default=0) < 0 or entry["data_offsets"] != [end, end + tensor.nbytes]:
                raise ValueError(f"the place of tensor {name} does not fit its shape")
            end += tensor.nbytes
        if 8 + length + end != version.size:
            raise ValueError(f"it has {version.size} bytes, and its header accounts for {8 + length + end}")
    except UserError:
        raise
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise UserError(f"{path} is missing, truncated or damaged ({error}). Copy or download it again.") from error
    return dict(sorted(tensors.items()))


def read_tensor(path: Path, name: str) -> Tensor:
    return open_safetensors(path)[name].read()


def read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return {name: tensor.read() for name, tensor in open_safetensors(path).items()}
    try:
        with FileVersion.of(path).opened() as file:
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except UserError:
        raise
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
