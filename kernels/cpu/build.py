"""Compiling the C kernels for this machine on first use, and caching the result."""

from __future__ import annotations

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

from ...base.errors import first_line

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
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "drafthead"
    path = cache / f"kernels-{_fingerprint(command)}.so"
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        pass  # the library is not built yet, or is damaged
    try:
        cache.mkdir(parents=True, exist_ok=True)
        return _build(command, cache, path)
    except OSError:  # containers often have a read-only home
        return _build(command, None, None)


def _fingerprint(command: list[str]) -> str:
    """Hash the command, the sources and the compiler's predefined macros.

    The macros name the compiler's version and the CPU's features, which matters when machines share a home folder.
    """
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    return hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode()).hexdigest()[:16]


def _build(command: list[str], parent: Path | None, keep_at: Path | None) -> ctypes.CDLL:
    """Build in a private folder and then rename the result, so that no process ever loads half a library."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        built = Path(folder, "kernels.so")
        _run([*command, str(SOURCES / "kernels.c"), "-o", str(built), "-lm"])
        try:
            loaded = ctypes.CDLL(str(built))
        except OSError as error:
            if keep_at:
                raise
            raise BuildError(f"the compiled kernels do not load ({first_line(error)}).") from error
        if keep_at:
            built.replace(keep_at)
        return loaded


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
        raise BuildError(f"{command[0]} could not compile the kernels ({cause}): install gcc, or set CC.")
    return result.stdout
