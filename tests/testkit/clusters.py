"""A real Ray cluster in a network namespace that has only loopback, with usage statistics off.

A test that takes the fixture `cluster` runs as a script in that namespace, and gets a `View` in its place.
"""

import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from coexist.base import bootstrap
from testkit import support

ADDRESS = "127.0.0.1:6379"
_HOLDER = "import bench, sys; bench.leave_the_network(); print(flush=True); sys.stdin.read()"
_QUICK_TO_NOTICE = (
    '{"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "health_check_failure_threshold": 8}'
)
_DRIVER = """
import pickle, sys
from testkit import clusters
path, name, arguments = pickle.load(sys.stdin.buffer)
exec(compile(open(path).read(), path, "exec"))
globals()[name](**arguments)
clusters.check_that_nothing_is_held(arguments["cluster"])
"""


@dataclasses.dataclass
class View:
    #: Each node's folder, with its config file and its ledger, and the pid of its `ray start`. By the name in NODE.
    nodes: dict

    def configure(self, node, text):
        support.write(self.nodes[node][0] / "config.toml", text)

    def ledger(self, node):
        return [path for path in (self.nodes[node][0] / "ledger").rglob("*") if path.is_file()]

    def processes(self, node):
        with contextlib.suppress(psutil.NoSuchProcess):
            return [(root := psutil.Process(self.nodes[node][1])), *root.children(recursive=True)]
        return []

    def kill(self, node):
        for process in self.processes(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class Cluster(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        support.needs("a network namespace", subprocess.call(["unshare", "--map-root-user", "--net", "true"]) == 0)
        self.view = View({})
        # Not pytest's folder, whose path is too long for Ray's sockets.
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
        self._variables = {"RAY_USAGE_STATS_ENABLED": "0"}
        self._variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
        path = [str(support.TESTS / "toyflow"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._variables["PYTHONPATH"] = os.pathsep.join(path)
        holder = subprocess.Popen(
            ["unshare", "--map-root-user", "--net", sys.executable, "-c", _HOLDER],
            env=os.environ | {"BENCH_UNSHARED": "1"},
            cwd=support.ROOT / "benchmarks",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.enter_context(holder).stdout.readline()
        self._inside = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

    def add_node(self, name, gpus=0, **variables):
        folder = self._folder / name
        variables |= {
            "NODE": name,
            "COEXIST_CONFIG": str(support.write(folder / "config.toml", "")),
            "COEXIST_STATE_DIR": str(folder / "ledger"),
            "SIMGPU_LEDGER": str(folder / "card"),
        }
        first_port = 20000 + 1000 * len(self.view.nodes)
        options = [f"--address={ADDRESS}"]
        if not self.view.nodes:
            options = ["--head", "--include-dashboard=false", f"--temp-dir={self._folder}"]
            options += [f"--system-config={_QUICK_TO_NOTICE}"]
        options += ["--block", "--node-ip-address=127.0.0.1", "--num-cpus=1", f"--num-gpus={gpus}"]
        options += ["--object-store-memory=400000000", "--disable-usage-stats"]
        options += [f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 999}"]
        log = folder / "log"
        with log.open("w") as output:
            node = subprocess.Popen(
                [*self._inside, Path(sys.executable).with_name("ray"), "start", *options],
                env=os.environ | self._variables | {"PYTHONUNBUFFERED": "1"} | variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.view.nodes[name] = folder, node.pid
        self.callback(node.wait)
        self.callback(self.view.kill, name)
        assert support.eventually(lambda: "--block" in log.read_text() or node.poll() is not None, 180)
        assert node.poll() is None, log.read_text()

    def run(self, python, *arguments, codes=(0,), **options):
        """A program of the user's, which finds the cluster by its address."""
        path = os.pathsep.join([str(support.TESTS), self._variables["PYTHONPATH"]])
        variables = self._variables | {
            "RAY_ADDRESS": ADDRESS,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": path,
        }
        done = subprocess.run(
            [*self._inside, python, *arguments], env=os.environ | variables, capture_output=True, timeout=600, **options
        )
        assert done.returncode in codes, f"{done.returncode}: {(done.stdout + done.stderr).decode()}"
        return done.stdout.decode()

    def drive(self, path, name, arguments):
        for node in self.view.nodes:
            self.view.configure(node, "")
        test = pickle.dumps((str(path), name, arguments | {"cluster": self.view}))
        print(self.run(sys.executable, "-c", _DRIVER, input=test))


def free_gpus():
    import ray

    return round(ray.available_resources().get("GPU", 0), 3)


def coexists_processes(view):
    """The kind of each process of coexist's on the nodes, by its pid. A worker looks like its fork server."""
    from coexist.engine.ray.node.actor import NodeActor

    marks = {"actor": f"ray::{NodeActor.__name__}", "task actor": "ray::TaskActor", "fork server": bootstrap.__file__}
    found = {}
    for process in (process for node in view.nodes for process in view.processes(node)):
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.cmdline())
            for kind, mark in marks.items():
                if mark in line:
                    found[process.pid] = kind
    return found


def workers(view):
    """The pids of the fork servers' children, less the preloaders and spares."""
    servers = {pid for pid, kind in coexists_processes(view).items() if kind == "fork server"}
    children = [each.pid for each in psutil.process_iter(["ppid"]) if each.info["ppid"] in servers]
    return [pid for pid in children if not support.is_kept_ready(pid)]


def check_that_nothing_is_held(view):
    import ray

    from coexist.engine.ray import task_actors

    # Those stay for later task calls, with their fork servers. They must hold no call and no worker.
    assert not any(shared.calls for shared in task_actors._actors)
    assert support.eventually(lambda: not workers(view), 30), workers(view)
    task_actors.close_all()
    assert support.eventually(lambda: not coexists_processes(view), 30), coexists_processes(view)
    if ray.is_initialized():
        assert support.eventually(lambda: free_gpus() == ray.cluster_resources().get("GPU", 0), 30), free_gpus()
