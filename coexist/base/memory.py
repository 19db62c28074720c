"""How much more host memory this process can fill before the kernel steps in, by a kill or a bus error."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")

# For each version of cgroups: its folder, the files of the limit and the usage, and the prefix of totals in its stat.
_UNIFIED = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_LEGACY = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available() -> int:
    machine = {name: size << 10 for name, size in _figures(ROOT / "proc/meminfo").items()}
    limits = [machine["MemAvailable"] + machine.get("SwapFree", 0), *_left_in_cgroups()]
    with contextlib.suppress(OSError):
        if (ROOT / "proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            limits.append(machine["CommitLimit"] - machine["Committed_AS"])
    return max(0, min(limits))


def _left_in_cgroups() -> Iterator[int]:
    """As in a container or a cluster's job. Cached files do not count, since the kernel drops them first."""
    for folder, limit, usage, prefix in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
            left = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stat = _figures(folder / "memory.stat")
            yield left + sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))


def _cgroups() -> Iterator[tuple[Path, str, str, str]]:
    with contextlib.suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                top, limit, usage, prefix = _LEGACY if controllers else _UNIFIED
                own = Path(place.lstrip("/"))
                yield from ((ROOT / top / each, limit, usage, prefix) for each in (own, *own.parents))


def _figures(path: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(size) for name, size, *_ in map(str.split, path.read_text().splitlines())}
