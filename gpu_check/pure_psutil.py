"""The part of psutil that the checks use, read from /proc. psutil itself has no pure-Python wheel."""

import contextlib
import os

STATUS_ZOMBIE = "zombie"


class NoSuchProcess(Exception):
    pass


class Process:
    def __init__(self, pid: int | None = None) -> None:
        self.pid = os.getpid() if pid is None else pid

    def status(self) -> str:
        return STATUS_ZOMBIE if self._stat()[0] == b"Z" else "running"

    def children(self, recursive: bool = False) -> list["Process"]:
        parents = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(NoSuchProcess):
                parents[pid] = int(Process(pid)._stat()[1])
        family = [self.pid]
        for member in family if recursive else [self.pid]:
            family += [pid for pid, parent in parents.items() if parent == member]
        return list(map(Process, family[1:]))

    def _stat(self) -> list[bytes]:
        """The fields of /proc/PID/stat that follow the program's name."""
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/stat", "rb") as file:
            if fields := file.read().rpartition(b")")[2].split():
                return fields
        raise NoSuchProcess(self.pid)


def pid_exists(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")
