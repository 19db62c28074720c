"""Prints each of coexist's dependencies pinned to its lower bound, for pip."""

import tomllib
from pathlib import Path


def pins():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    unbounded = [each for each in project["dependencies"] if ">=" not in each]
    assert not unbounded, f"Give these a lower bound: {unbounded}"
    return [each.replace(">=", "==") for each in project["dependencies"]]


if __name__ == "__main__":
    print(*pins(), sep="\n")
