"""The three sets of kernels (reference, Triton and C), and the choice among them."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import logging
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .cpu.build import BuildError
from .cpu.calls import taking_over_threads
from .interface import Kernels
from .reference import attention, experts, layers, matmul, recurrence, sampling, trees

logger = logging.getLogger(__name__)


def _operations(*modules: ModuleType) -> dict[str, Any]:
    """Collect the functions in `modules` that are named after a field of `Kernels`."""
    names = Kernels.__dataclass_fields__
    return {name: getattr(module, name) for module in modules for name in names if hasattr(module, name)}


def reference_kernels() -> Kernels:
    operations = _operations(attention, experts, layers, matmul, recurrence, sampling, trees)
    return Kernels("reference", exact=False, capturable=False, **operations)


def triton_kernels() -> Kernels:
    from .gpu import attention, experts, layers, matmul, recurrence, sampling, trees

    operations = _operations(attention, experts, layers, matmul, recurrence, sampling, trees)
    return Kernels("Triton", exact=True, capturable=True, **operations)


def c_kernels() -> Kernels:
    """Return the C kernels, or raise `BuildError` if they cannot be compiled."""
    from .cpu import build, decoding, experts, layers, matmul

    build.library()
    operations = _operations(decoding, experts, layers, matmul)
    return Kernels("C", exact=True, capturable=True, rounds_inputs=True, **operations)


def kernels_for(device: torch.device, dtype: torch.dtype, choice: str = "auto") -> Kernels:
    """Return the fastest kernels for this device and dtype, or the reference kernels if `choice` is "reference"."""
    if choice == "reference" or (device.type == "cpu" and dtype not in (torch.float32, torch.bfloat16)):
        return reference_kernels()
    if device.type == "cuda" and _predates_triton(device):
        return reference_kernels()
    return _compiled_or_reference(device.type)


@functools.cache  # so that an old GPU is reported once
def _predates_triton(device: torch.device) -> bool:
    """Return whether the GPU is older than Ampere, for which Triton would compile slow code without tensor cores."""
    if torch.version.hip or (capability := torch.cuda.get_device_capability(device)) >= (8, 0):
        return False
    logger.warning(
        "warning: the %s has compute capability %d.%d, and Triton needs 8.0. Running the slower PyTorch kernels "
        "(cuBLAS and SDPA) instead: equal bits are not promised, and 8-bit weights are widened to 16 bits.",
        torch.cuda.get_device_name(device), *capability,
    )  # fmt: skip
    return True


@functools.cache  # so that a missing compiler is reported once
def _compiled_or_reference(device_type: str) -> Kernels:
    try:
        if device_type == "cpu":
            return c_kernels()
        _check_triton_toolchain()
        _ensure_triton_cache()
        return triton_kernels()
    except BuildError as error:
        logger.warning("warning: %s Running the slower PyTorch kernels instead.", error)
        return reference_kernels()


def activated(device: torch.device, only_our_kernels: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Return the context in which the engine runs on `device`.

    Set `only_our_kernels` if PyTorch does no heavy work in it. The C kernels then take over PyTorch's threads.
    """
    if device.type == "cuda":
        return torch.cuda.device(device)  # Triton launches on the current GPU, wherever the tensors are
    return taking_over_threads() if only_our_kernels else contextlib.nullcontext()


def _check_triton_toolchain() -> None:
    """Check, before any weights load, that Triton can compile the C launcher that it builds at its first launch."""
    if importlib.util.find_spec("triton") is None:
        raise BuildError("Triton is not installed: pip install triton.")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise BuildError("Triton needs a C compiler, and none was found: install gcc, or set CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError("Triton needs Python.h, which was not found: install Python's headers (python3-dev).")


def _ensure_triton_cache() -> None:
    """Give Triton a temporary cache if it cannot write to its own, since it would fail at its first launch."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    cache = os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")
    if not cache.startswith("~"):
        with contextlib.suppress(OSError):
            os.makedirs(cache, exist_ok=True)
        if os.access(cache, os.W_OK):
            return
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="drafthead-triton-")
    atexit.register(shutil.rmtree, os.environ["TRITON_CACHE_DIR"], ignore_errors=True)
