"""How much memory the command can take."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
# A container's limit, and its line for memory that cannot be reclaimed, in versions 2 and 1 of control groups.
_CONTAINER_FILES = (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"))


def free_memory() -> float:
    """Bytes that can be had without swapping. Only Linux tells; elsewhere it is all of the machine's memory."""
    bounds = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows does not say
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        bounds.append(1024 * _figure(_MEMINFO, "MemAvailable:"))
    for name, used in _CONTAINER_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max" in it
            limit = _CGROUP / name
            bounds.append(max(0, int(limit.read_text()) - _figure(limit.with_name("memory.stat"), used)))
    return min(bounds)


def _figure(file: Path, label: str) -> int:
    found = re.search(rf"^{label}\s+(\d+)", file.read_text(), re.M)
    if found is None:
        raise ValueError(f"{file} has no {label}")
    return int(found[1])
