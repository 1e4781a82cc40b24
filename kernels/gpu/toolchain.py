"""Triton compiles a launcher in C at its first launch. Whatever that lacks is better found before the weights load."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

from ..cpu.build import BuildError


def check_toolchain() -> None:
    if importlib.util.find_spec("triton") is None:
        raise BuildError("Triton is not installed: pip install triton.")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise BuildError("Triton needs a C compiler, and none was found: install gcc, or set CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError("Triton needs Python.h, which was not found: install Python's headers (python3-dev).")
