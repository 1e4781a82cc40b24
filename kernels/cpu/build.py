"""Compiling the C kernels for this machine on first use, and caching the result."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from ...base.errors import UserError, first_line
from ...base.files import atomic

SOURCES = Path(__file__).parent
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC", "-pthread"]


class BuildError(Exception):
    """The kernels cannot be compiled on this machine. The message is one line, and says what to do."""


@functools.cache
def library() -> ctypes.CDLL:
    """Load the compiled kernels, and build them first if the cache does not have them."""
    compiler = (
        shlex.split(os.environ.get("CC", "")) or [name for name in ("gcc", "cc", "clang") if shutil.which(name)][:1]
    )
    if not compiler or not shutil.which(compiler[0]):
        raise BuildError("no C compiler was found: install gcc, or set CC.")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [*compiler, *FLAGS, *shlex.split(os.environ.get("DRAFTHEAD_CFLAGS") or native)]
    cache = cache_folder()
    path = cache and cache / f"kernels-{_fingerprint(command)}.so"
    code = _read_cached(path) if path else None
    if code is None:
        code = _compile(command, cache)
        if path:
            with contextlib.suppress(OSError, UserError), atomic(path) as partial:  # the cache may be read-only
                partial.write_bytes(code + hashlib.sha256(code).digest())
    return _load(code, cache)


def cache_folder() -> Path | None:
    """Return the folder for compiled kernels, or None if there is no home folder, as for many users of containers."""
    root = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
    return None if str(root).startswith("~") else root / "drafthead"


def _read_cached(path: Path) -> bytes | None:
    """Return the cached library, unless it is missing or damaged. Its file ends with a hash of the rest."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code, checksum = stored[:-32], stored[-32:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _fingerprint(command: list[str]) -> str:
    """Hash the command, the sources and the compiler's predefined macros.

    The macros name the compiler's version and the CPU's features, which matters when machines share a home folder.
    """
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    return hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode()).hexdigest()[:16]


def _compile(command: list[str], cache: Path | None) -> bytes:
    with _private_folder(cache) as folder:
        built = Path(folder, "kernels.so")
        _run([*command, str(SOURCES / "kernels.c"), "-o", str(built), "-lm"], TMPDIR=folder)
        return built.read_bytes()


def _load(code: bytes, cache: Path | None) -> ctypes.CDLL:
    """Load a private copy of the library. A library stays mapped, so changing its file would crash the process."""
    if hasattr(os, "memfd_create"):  # this works even where no folder is both writable and executable
        with contextlib.suppress(OSError):
            descriptor = os.memfd_create("drafthead-kernels")  # never closed, since libraries are told apart by path
            path = Path(f"/proc/self/fd/{descriptor}")
            path.write_bytes(code)
            return ctypes.CDLL(str(path))
    with _private_folder(cache) as folder:
        try:
            Path(folder, "kernels.so").write_bytes(code)
            return ctypes.CDLL(str(Path(folder, "kernels.so")))
        except OSError as error:
            raise BuildError(f"the compiled kernels do not load ({first_line(error)}).") from error


def _private_folder(cache: Path | None) -> tempfile.TemporaryDirectory[str]:
    """Make a temporary folder in the cache, or else where the system keeps them."""
    if cache:
        with contextlib.suppress(OSError):  # containers often have a read-only home
            cache.mkdir(parents=True, exist_ok=True)
            return tempfile.TemporaryDirectory(dir=cache)
    try:
        return tempfile.TemporaryDirectory()
    except OSError as error:
        raise BuildError("there is no folder to build the kernels in: set TMPDIR to a writable one.") from error


def _run(command: list[str], **environment: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=os.environ | environment)
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
        raise BuildError(f"{command[0]} could not compile the kernels ({cause}): install gcc, or set CC.")
    return result.stdout
