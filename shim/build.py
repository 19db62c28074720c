"""Compiles the shim's two layers, with no CUDA toolkit. Usage: build.py FOLDER [FLAG ...]

setup.py, the Makefile and gpu_check all build them through this file, so it uses only the standard library.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
#: The private name of the library behind each layer. coexist/shim/installing.py gives the files these names.
NEXT_LIBRARIES = {"cap": "libcoexist-driver.so", "sleep": "libcoexist-cap.so"}

_FLAGS = [
    *("-O2", "-std=gnu11", "-D_GNU_SOURCE", "-fvisibility=hidden", "-pthread"),
    # A layer must stay loaded, since it has fork handlers. `-Bsymbolic` keeps its hooks' addresses its own.
    *("-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-Wl,-z,nodelete"),
    "-Wl,-rpath,$ORIGIN,--disable-new-dtags",  # Its own folder comes before LD_LIBRARY_PATH.
]


def build(folder: Path, *flags: str) -> None:
    """Write libcap.so and libsleep.so. Raise `OSError` if there is no compiler, or `CalledProcessError` if it fails."""
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), "-shared", "-fPIC"]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as drafts:
        for layer, next_library in NEXT_LIBRARIES.items():
            # A notebook loads the sleep layer by its path. If it depends on its other name, `dlopen` finds it by that.
            names = [next_library, "libcuda.so"] if layer == "sleep" else [next_library]
            needed = [os.path.join(drafts, name) for name in names]
            for path in needed:
                soname = f"-Wl,-soname,{os.path.basename(path)}"
                subprocess.run([*compiler, "-x", "c", os.devnull, soname, "-o", path], check=True)
            sources = [HERE / "driver.c", *sorted(HERE.glob(f"{layer}/*.c"))]
            inputs = [f"-I{HERE / layer}", f'-DNEXT_LIBRARY="{next_library}"', *map(str, sources)]
            draft = Path(drafts, f"lib{layer}.so")
            libraries = ["-ldl", "-Wl,--no-as-needed", *needed]
            subprocess.run([*compiler, *_FLAGS, *flags, *inputs, *libraries, "-o", str(draft)], check=True)
            draft.replace(folder / draft.name)


if __name__ == "__main__":
    build(Path(sys.argv[1]), *sys.argv[2:])
