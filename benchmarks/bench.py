"""Measures coexist beside forkserver, multiprocess, loky, torch.multiprocessing and Ray, in one run."""

import argparse
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_SET_FLAGS, _UP = 0x8914, 1


def leave_the_network() -> None:
    """Ray looks up its own address by way of a public one, so run with nothing but loopback."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] and "BENCH_UNSHARED" not in os.environ:
        os.environ["BENCH_UNSHARED"] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    if "BENCH_UNSHARED" in os.environ:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sh22x", b"lo", _UP))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")


def main() -> None:
    # Here, because some peers run this module again in each of their processes.
    import cases
    import peers
    import report

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases.CASES, default=list(cases.CASES))
    parser.add_argument("--peers", nargs="*", choices=peers.OTHERS, default=list(peers.OTHERS))
    parser.add_argument("--tiny", action="store_true", help="only to see that it works")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the results")
    options = parser.parse_args()
    if "ray" in options.peers:
        leave_the_network()
    # These are the host's costs. The GPU's are in gpu.py.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3", PYTHONPATH=os.pathsep.join(sys.path))

    run, rows = cases.Run([peers.OTHERS[name] for name in options.peers], options.tiny), []
    for name in options.cases:
        for row in cases.CASES[name](run):
            rows.append(row)
            print(f"{row.work}: {row.who}", file=sys.stderr)
        table = report.write(rows, options.out)
    print(table)


if __name__ == "__main__":
    main()
