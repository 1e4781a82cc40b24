"""A container's CPU quota. PyTorch counts the host's cores, and threads beyond the quota get all of them throttled."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path

import torch

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The files that hold a quota and its period: in version 2 of cgroups, and in version 1.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def limit_threads_to_quota() -> None:
    """The C kernels use as many threads as PyTorch does, so this limits both."""
    allowed = cpu_quota()
    if allowed < torch.get_num_threads():
        torch.set_num_threads(math.ceil(allowed))


def cpu_quota() -> float:
    """The cores' worth of time that this process may use: the least that its cgroup or any above it allows."""
    quotas = [math.inf]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (CGROUPS / controller / each for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # a container sees only some, and "max" is no quota
                    words = " ".join((folder / name).read_text() for name in _QUOTA_FILES[controller]).split()
                    quota, period = map(int, words)
                    quotas += [quota / period] if quota > 0 else []
    return min(quotas)
