"""The program of a preloader, and of a spare until it is given a job. `handles` is the fork server's side.

fork server                             preloader
            <-- each module's name ---- just before it imports that
            <-- the effects ----------- and exits if one has a problem
  --- a socket for a spare -----------> forks twice, so that the fork server adopts the spare
            <-- the spare's pid -------
  --- on that socket, a job and its descriptors ---> spare
"""

import contextlib
import gc
import io
import os
import sys
import traceback
import typing
import weakref
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from coexist import registry
from coexist.base import lifecycle, linux
from coexist.ipc.sockets import MessageSocket
from coexist.preloading.importing import Preloaded
from coexist.protocol.imports import Imports

#: The names under which `ps` lists them.
PRELOADER_NAME = "coexist-preload"
SPARE_NAME = "coexist-spare"


class ImportJob(NamedTuple):
    """Makes a new process a preloader. Its only descriptor is the socket to the fork server."""

    modules: tuple[str, ...]
    imports: Imports


class WorkerJob(NamedTuple):
    """Makes a new process a worker. Its descriptors are the `WorkerFds`."""

    #: The environment variables that the function is known to set only after its imports, if any is known.
    known_variables: frozenset[str] | None


Job = ImportJob | WorkerJob
#: Runs a job, with its descriptors and then that of its death pipe.
RunJob = Callable[[Job, list[int]], NoReturn]


def run(job: ImportJob, fd: int, death_pipe: int, preloaded: Preloaded, run_job: RunJob) -> NoReturn:
    """Import the job's modules, and fork a spare whenever the fork server asks for one."""
    linux.set_program_name(PRELOADER_NAME)
    server = MessageSocket(fd)
    pipe = io.FileIO(death_pipe)
    lifecycle.close_in_children(pipe)
    with contextlib.suppress(EOFError):  # The fork server has dropped this preloader.
        found = preloaded.import_all(job.modules, job.imports, announce=server.send)
        prepare_to_fork()
        server.send(found)
        while not found[-1].problem:
            _, [spare_fd] = server.receive()
            server.send(_fork_spare(spare_fd, preloaded, run_job))
    os._exit(0)


def run_spare(fd: int, run_job: RunJob) -> NoReturn:
    """Wait for a job on this socket, and run it. Exit if the fork server closes that first."""
    linux.set_program_name(SPARE_NAME)
    try:
        with contextlib.closing(MessageSocket(fd)) as server:
            job, fds = server.receive()
    except (EOFError, OSError):
        os._exit(0)
    run_job(job, fds)


def _fork_spare(fd: int, preloaded: Preloaded, run_job: RunJob) -> int:
    """Fork a spare that leads a process group, and return its pid once the fork server is its parent."""
    read_end, write_end = os.pipe()
    if not (parent := linux.fork()):
        try:
            if spare := linux.fork():
                os.setpgid(spare, spare)
                os.write(write_end, str(spare).encode())
            else:
                os.close(read_end)
                os.close(write_end)
                preloaded.reseed()
                run_spare(fd, run_job)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(write_end)
    os.close(fd)
    os.waitpid(parent, 0)
    with open(read_end, "rb") as pipe:
        return int(pipe.read())


def prepare_to_fork() -> None:
    """After the imports, do once what each worker would otherwise do, at the price of copying many pages."""
    registry.imported_libraries()
    sys.path_importer_cache.clear()  # Each worker would invalidate it.
    for clear_cache in getattr(typing, "_cleanups", ()):  # Libraries call these at exit.
        clear_cache()
    # Like the rest of a framework's teardown, what it has registered for its own objects is not worth running at exit.
    for finaliser in list(getattr(weakref.finalize, "_registry", ())):
        _, function, *_ = finaliser.peek() or (None, None)
        if str(getattr(function, "__module__", "")).partition(".")[0] in registry.package_owners():
            finaliser.atexit = False
    gc.freeze()  # A collection would write to every page that holds an object.
    gc.collect()  # This only empties the free lists. Otherwise each worker would do that as it exits.
