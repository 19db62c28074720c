"""Compiles the shim, with no CUDA toolkit. Usage: build.py OUTPUT [FLAG ...]

setup.py, the Makefile and gpu_check all build it through this file, so it uses only the standard library.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

#: The private name under which the shim depends on the driver. coexist/base/cuda.py has it too.
DRIVER_LINK = "libcoexist-driver.so"

_FLAGS = [
    *("-O2", "-std=gnu11", "-D_GNU_SOURCE", f'-DDRIVER_LINK="{DRIVER_LINK}"', "-fvisibility=hidden", "-pthread"),
    # It must stay loaded, since it has fork handlers. `-Bsymbolic` keeps its hooks' addresses its own.
    *("-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-Wl,-z,nodelete", "-Wl,-rpath,$ORIGIN"),
]


def build(output: Path, *flags: str) -> None:
    """Write the shim to `output`. Raise `OSError` if there is no compiler, or `CalledProcessError` if it fails."""
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), "-shared", "-fPIC"]
    sources = sorted(Path(__file__).parent.glob("*.c"))
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as folder:
        placeholder, draft = Path(folder, DRIVER_LINK), Path(folder, output.name)
        subprocess.run([*compiler, "-x", "c", os.devnull, f"-Wl,-soname,{DRIVER_LINK}", "-o", placeholder], check=True)
        libraries = ["-ldl", "-Wl,--no-as-needed", str(placeholder)]
        subprocess.run([*compiler, *_FLAGS, *flags, *sources, *libraries, "-o", draft], check=True)
        draft.replace(output)


if __name__ == "__main__":
    build(Path(sys.argv[1]), *sys.argv[2:])
