"""A real ipykernel, driven as Jupyter drives it."""

import asyncio
import dataclasses
import os
import re
import signal
import sys
import textwrap

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from jupyter_core.utils import run_sync

from testkit import support


@dataclasses.dataclass
class Cell:
    stdout: str = ""
    stderr: str = ""
    errors: list = dataclasses.field(default_factory=list)
    #: In order, each character that it printed, and the type and content of each other message of output.
    outputs: list = dataclasses.field(default_factory=list)


class Notebook:
    def __init__(self, folder):
        self.folder = folder
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "k.json"))
        self.manager._kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel", "-f", "{connection_file}"])
        # Under pytest ipykernel would leave out its own capture of the descriptors.
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        path = os.pathsep.join(filter(None, [str(support.TESTS), os.environ.get("PYTHONPATH")]))
        environment |= {"IPYTHONDIR": str(folder), "PYTHONPATH": path}
        self.manager.start_kernel(cwd=folder, env=environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, source, when=None, then=None, fails=False, answers=()):
        """Calls `then` as soon as the cell has shown the text `when`. Its requests for input get `answers`."""
        cell = Cell()

        def show(message):
            nonlocal then
            content = message["content"]
            if message["msg_type"] == "stream":  # By the character, since text arrives in pieces of any size.
                cell.outputs += [(character, {}) for character in content["text"]]
            elif message["msg_type"] not in ("status", "execute_input"):
                cell.outputs.append((message["msg_type"], content))
            if message["msg_type"] == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
            elif message["msg_type"] == "error":
                cell.errors.append(re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"])))
            if then and all(text in cell.stdout + cell.stderr for text in when):
                then()
                then = None

        unused = iter(answers)
        hooks = {"output_hook": show, "stdin_hook": lambda _: self.client.input(next(unused))}
        try:
            self.client.execute_interactive(textwrap.dedent(source), timeout=120, stop_on_error=False, **hooks)
        except TimeoutError:
            pytest.fail(f"{source!r} did not end: {cell}")
        assert bool(cell.errors) == fails and then is None, cell
        return cell

    def interrupt(self):
        """As Jupyter's stop button does."""
        os.killpg(self.manager.provisioner.pgid, signal.SIGINT)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def start_event_loop():
    """The client's blocking calls keep one for good, with its sockets, which must not count as a test's leak."""
    run_sync(asyncio.sleep)(0)
