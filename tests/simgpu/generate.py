"""Writes, from NVIDIA's public headers, tables of names and a weak stub for every declared function.

The stubs let the frameworks link. Calling one is an error, never a silent success.
Usage: generate.py {driver,runtime,nvml} HEADERS OUTPUT
"""

import collections
import re
import sys
from pathlib import Path

CUDA_NOT_SUPPORTED = 801
NVML_NOT_SUPPORTED = 3


def read(*names):
    text = "".join((headers / name).read_text() for name in names if (headers / name).exists())
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


def error_names(text, pattern):
    names = {int(number): name for name, number in re.findall(rf"\b({pattern})\s*=\s*(\d+)", text)}
    cases = "".join(f'case {number}: return "{name}";\n' for number, name in names.items())
    return f"static const char *error_name(int error) {{\nswitch (error) {{\n{cases}}}\nreturn 0;\n}}\n"


def entry_points():
    versions = collections.defaultdict(set)
    for name, since in re.findall(r"\*\s*PFN_(cu\w+?)_v(\d+)\)", read("cudaTypedefs.h")):
        versions[name].add(int(since))
    rows = "".join(
        f'{{"{name}", "{name if number == 1 else f"{name}_v{number}"}", {since}}},\n'
        for name in sorted(versions)
        for number, since in enumerate(sorted(versions[name]), 1)
    )
    return f"static const struct {{ const char *name, *symbol; int since; }} entry_points[] = {{\n{rows}}};\n"


def driver():
    text = read("cuda.h", "cudaProfiler.h")
    functions = re.findall(r"CUDAAPI\s+(cu\w+)\s*\(", text) + re.findall(r"\bcu[A-Z]\w+_v\d\b", text)
    return functions, CUDA_NOT_SUPPORTED, error_names(text, r"CUDA_SUCCESS|CUDA_ERROR_\w+") + entry_points()


def runtime():
    text = read("cuda_runtime_api.h", "cuda_profiler_api.h")
    functions = re.findall(r"CUDARTAPI\s+(cuda\w+)\s*\(", text) + re.findall(r"\bcuda[A-Z]\w+_v\d\b", text)
    functions += ["__cudaGetKernel", "__cudaLaunchKernel", "cudaProfilerStart", "cudaProfilerStop"]
    tables = error_names(read("driver_types.h"), r"cudaSuccess|cudaError\w+")
    return functions, f"remember({CUDA_NOT_SUPPORTED})", tables


def nvml():
    return re.findall(r"DECLDIR\s+(nvml\w+)\s*\(", read("nvml.h")), NVML_NOT_SUPPORTED, ""


library, headers, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
functions, result, tables = {"driver": driver, "runtime": runtime, "nvml": nvml}[library]()
stubs = "".join(
    f'__attribute__((weak)) int {name}(void) {{ unsupported("{name}"); return {result}; }}\n'
    for name in sorted(set(functions))
)
output.mkdir(parents=True, exist_ok=True)
(output / "tables.h").write_text(tables)
(output / "stubs.c").write_text(f"void unsupported(const char *);\nint remember(int);\n{stubs}")
