"""Real virtual environments, filled in a moment with links to packages of this one."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement

from testkit import support


def make(folder, *requirements):
    """It holds these, what they require, and nothing else. Returns its interpreter."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    links = {}
    for distribution in _closure(requirements):
        tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        links |= {top: distribution.locate_file(top) for top in tops if "__editable__" not in top}
        if distribution.name == "coexist-gpu":
            links |= {"coexist": support.ROOT / "coexist", "coexist_adapters": support.ROOT / "adapters"}
    for name, target in links.items():
        (packages(folder) / name).symlink_to(target)
    return Path(folder) / "bin/python"


def packages(folder):
    return next(Path(folder).glob("lib/python3*/site-packages"))


def _closure(texts):
    wanted, seen = list(map(Requirement, texts)), set()
    for requirement in wanted:
        [distribution] = importlib.metadata.distributions(name=requirement.name, path=[str(packages(sys.prefix))])
        for extra in {"", *requirement.extras}:
            if (distribution.name, extra) not in seen:
                seen.add((distribution.name, extra))
                needs = map(Requirement, distribution.requires or ())
                wanted += [each for each in needs if not each.marker or each.marker.evaluate({"extra": extra})]
        yield distribution
