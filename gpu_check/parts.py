"""The parts of the check, in the order in which they run. A check is a test in tests/gpu that takes `gpu`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple


class Part(NamedTuple):
    name: str
    summary: str
    #: The limit for each of its checks.
    seconds: float
    #: Shell patterns for its tests, as "folder/file::test", in the order in which they run.
    tests: tuple[str, ...] = ()


#: Takes every check that no pattern matches.
OTHERS = "others"
#: Runs last. The time for its checks is set aside at the start.
MAIN = "main"

PARTS = [
    Part(
        "contexts",
        "What a context costs, and what coexist plans for it",
        75,
        ("measurements/test_context_costs.py::*",),
    ),
    Part("nvml", "Whom NVML charges, and the watchdog at work", 45, ("measurements/test_nvml_facts.py::*",)),
    Part("cuda", "What coexist assumes of the driver and the allocators", 45, ("measurements/test_cuda_facts.py::*",)),
    Part(
        "shim",
        "The driver cap: its self-test, a static binary, each framework behind it, and its cost",
        60,
        ("measurements/test_shim_facts.py::*",),
    ),
    Part(
        "sleep",
        "Sleep: its self-test, kernels and a graph after a wake, and the time that a wake takes",
        60,
        ("measurements/test_sleep_facts.py::*",),
    ),
    Part("doctor", "The report of `coexist doctor --json`", 60, ("measurements/test_doctor_report.py::*",)),
    Part("handoff", "Hand-off between each pair of frameworks", 45, ("channels/test_handoff.py::*",)),
    Part("races", "Hand-off under running kernels, with each wait and without it", 45, ("channels/test_races.py::*",)),
    Part(
        "budgets",
        "Each framework under a budget",
        45,
        ("limits/test_budgets.py::*", "cli/test_command.py::test_run_caps_*"),
    ),
    Part("benchmark", "The times of benchmarks/gpu.py", 60, ("measurements/test_gpu_benchmark.py::*",)),
    Part(OTHERS, "Every other test that can run on hardware", 45),
    Part(
        MAIN,
        "`launch` of the frameworks under budgets, with hand-offs on the device",
        60,
        ("measurements/test_main_job.py::*",),
    ),
]


def arrange(tests: Iterable[str]) -> dict[str, list[str]]:
    """The tests of each part, by its name. A test goes to the first pattern that matches it."""
    left = list(tests)
    arranged: dict[str, list[str]] = {part.name: [] for part in PARTS}
    for part in PARTS:
        for pattern in part.tests:
            arranged[part.name] += [test for test in left if fnmatchcase(test, pattern)]
            left = [test for test in left if test not in arranged[part.name]]
    arranged[OTHERS] += left
    return arranged
