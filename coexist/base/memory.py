"""Finds how much more host memory this process can fill before the kernel kills it or sends it SIGBUS."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

#: Where /proc and /sys are. Tests replace it.
ROOT = Path("/")

_STRICT_OVERCOMMIT = "2"


class _CgroupLayout(NamedTuple):
    """Where one version of cgroups keeps its figures for memory."""

    mount: str
    limit_file: str
    usage_file: str
    #: Marks the lines of memory.stat that include a cgroup's descendants.
    stat_prefix: str


_CGROUP_V1 = _CgroupLayout(
    mount="sys/fs/cgroup/memory",
    limit_file="memory.limit_in_bytes",
    usage_file="memory.usage_in_bytes",
    stat_prefix="total_",
)
_CGROUP_V2 = _CgroupLayout(mount="sys/fs/cgroup", limit_file="memory.max", usage_file="memory.current", stat_prefix="")


def available() -> int:
    """Return the bytes that are left under the tightest limit: the machine's, a cgroup's or that on overcommit."""
    meminfo = {name: kib << 10 for name, kib in _read_table(ROOT / "proc/meminfo").items()}
    limits = [meminfo["MemAvailable"] + meminfo.get("SwapFree", 0), *_available_in_cgroups()]
    with contextlib.suppress(OSError):
        if (ROOT / "proc/sys/vm/overcommit_memory").read_text().strip() == _STRICT_OVERCOMMIT:
            limits.append(meminfo["CommitLimit"] - meminfo["Committed_AS"])
    return max(0, min(limits))


def _available_in_cgroups() -> Iterator[int]:
    """Yield the bytes left in each cgroup that limits this process, as a container's or a cluster job's does."""
    for folder, layout in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # A cgroup with no limit has no such file, or "max" in it.
            limit = int((folder / layout.limit_file).read_text())
            usage = int((folder / layout.usage_file).read_text())
            stat = _read_table(folder / "memory.stat")
            cached = sum(stat.get(layout.stat_prefix + name, 0) for name in ("active_file", "inactive_file"))
            yield limit - usage + cached  # The kernel drops cached files before it kills.


def _cgroups() -> Iterator[tuple[Path, _CgroupLayout]]:
    """Yield the folder and the layout of this process's memory cgroup, and of each ancestor."""
    with contextlib.suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                layout = _CGROUP_V2
            elif "memory" in controllers.split(","):
                layout = _CGROUP_V1
            else:
                continue
            own = Path(path.lstrip("/"))
            for cgroup in (own, *own.parents):
                yield ROOT / layout.mount / cgroup, layout


def _read_table(path: Path) -> dict[str, int]:
    """Parse a file in which each line starts with a name and a number."""
    rows = [line.split() for line in path.read_text().splitlines()]
    return {name.rstrip(":"): int(number) for name, number, *_ in rows}
