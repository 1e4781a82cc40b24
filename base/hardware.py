"""The machine that a command runs on: its device, dtype, CPU quota and memory."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import os
import platform
import resource
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .errors import UserError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# These files hold a CPU quota and its period, in version 2 of cgroups and in version 1.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
USABLE_GPU_SHARE = 0.97  # of its free memory
WEIGHTS_SHARE = 0.85  # Weights that fill more of a device's memory leave too little to work with.


def choose_device(name: str) -> torch.device:
    """Return the device called `name`, which may be "auto". For a CPU, also limit the threads to the quota."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UserError(f"device {name!r} is not supported; use cpu, cuda or cuda:N (ROCm's GPUs are cuda too).")
    if device.type == "cpu":
        limit_threads_to_quota()
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"device {name} was asked for, but torch sees {torch.cuda.device_count()} GPUs. Use --device cpu."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def limit_threads_to_quota() -> None:
    """Keep PyTorch and the C kernels, which use as many threads, within a container's CPU quota.

    PyTorch counts the host's cores, and running more threads than the quota allows gets all of them throttled.
    """
    allowed = cpu_quota()
    if allowed < torch.get_num_threads():
        torch.set_num_threads(math.ceil(allowed))


def cpu_quota() -> float:
    """Return how many cores this process may use, which is the smallest quota of its cgroup and those above it."""
    quotas = [math.inf]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (CGROUPS / controller / each for each in (own, *own.parents)):
                # A container sees only some of these folders, and a quota of "max" means that there is none.
                with contextlib.suppress(OSError, ValueError):
                    words = " ".join((folder / name).read_text() for name in _QUOTA_FILES[controller]).split()
                    quota, period = map(int, words)
                    quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def choose_dtype(name: str, device: torch.device, config: Any, assume_bfloat16: bool = False) -> torch.dtype:
    """Return the dtype called `name`. "auto" means float32 on a CPU, and a 16-bit dtype on a GPU."""
    if name == "float64" and device.type != "cpu":
        raise UserError("float64 runs on the CPU only. Add --device cpu.")
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    if getattr(config, "dtype", None) == torch.float16:
        return torch.float16
    has_bfloat16 = assume_bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention, which plans again for every new shape. Nearly every batch here has a new one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    """Free the memory that is not referenced any more, including reference cycles."""
    gc.collect()
    torch.cuda.empty_cache()


def share_one_heap() -> None:
    """Make new threads allocate from glibc's main heap, which is the only one that `trim_heap` can shrink."""
    if platform.libc_ver()[0] == "glibc":
        m_arena_max = -8  # from malloc.h
        ctypes.CDLL(None).mallopt(m_arena_max, 1)


def trim_heap() -> None:
    """Return the gaps in glibc's heap to the system. Converting weights or a burst of requests leaves many."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def peak_memory(device: torch.device, work: Callable[[], object]) -> int:
    """Run `work`, and return the most bytes that it held on the GPU at once."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def free_memory(device: torch.device, gpu_share: float = 1.0) -> int:
    """Return how many bytes can still be allocated, if this process may use at most `gpu_share` of a GPU."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        return int(min(free * USABLE_GPU_SHARE, total * gpu_share - torch.cuda.memory_reserved(device)))
    try:
        free = _proc_bytes("meminfo", "MemAvailable")
    except (OSError, IndexError):
        return total_memory(device) // 2
    with contextlib.suppress(OSError, ValueError, KeyError):  # a container may set a lower limit
        cgroup = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        free = min(free, int((cgroup / "memory.max").read_text()) - int(usage["anon"]))
    for limit, usage_key in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):  # ulimit -v and -d
        if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            free = min(free, allowed - _proc_bytes("self/status", usage_key))
    return free


def _proc_bytes(file: str, key: str) -> int:
    return int(Path("/proc", file).read_text().split(f"{key}:")[1].split()[0]) * 1024


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"


def exceeds(weight_bytes: int, device: torch.device) -> bool:
    """Return whether weights of that size would leave the device too little memory to work with."""
    return weight_bytes > WEIGHTS_SHARE * total_memory(device)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
