"""Lets a test see which calls have begun in other processes, and decide when each ends."""

import os
from pathlib import Path

from testkit import support


class Gates:
    """A call passes through its gate once the test has opened it."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def note(self, name):
        """Record that a call has begun."""
        with (self._folder / "begun").open("a") as file:
            print(name, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES") or "-", file=file)

    def enter(self, name):
        self.note(name)
        support.wait_for(lambda: any((self._folder / f"open {each}").exists() for each in (name, "all")), 300)
        return name

    def open(self, name="all"):
        (self._folder / f"open {name}").touch()

    def rows(self):
        path = self._folder / "begun"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def begun(self):
        return [name for name, _, _ in self.rows()]

    def pids(self):
        return [int(pid) for _, pid, _ in self.rows()]

    def cards(self):
        return sorted(card for _, _, card in self.rows())

    def wait_for(self, count):
        support.wait_for(lambda: len(self.rows()) >= count, 120)
