"""How many processors this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask's count, or the tightest CPU quota of this cgroup and those above it, rounded up."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """A container may see its own group at the top of the mount, so a folder that is missing is passed over."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # cgroup v1, or v2
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / x for x in (group, *group.parents)):
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
