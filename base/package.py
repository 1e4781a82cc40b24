"""The installed package's version, and exports that load on first use so that `--help` does not import torch."""

import importlib
from collections.abc import Callable
from importlib import metadata
from typing import Any

from .errors import check_platform


def version() -> str:
    try:
        return metadata.version("drafthead")
    except metadata.PackageNotFoundError:  # The checkout is on the path, but is not installed.
        return "unknown"


def lazy_exports(package: str, **modules: str) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that imports each name from the submodule given for it."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        check_platform()
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return find
