"""Adds the compiled shim to the package. With no C compiler the install goes on without it."""

import runpy
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class BuildWithShim(build_py):
    """Builds the shim beside its Python modules."""

    def run(self) -> None:
        super().run()
        root = Path() if self.editable_mode else Path(self.build_lib)
        try:
            runpy.run_path("shim/build.py")["build"](root / "coexist/shim")
        except (OSError, subprocess.CalledProcessError) as error:
            self.warn(f"The shim was not built, so there will be no driver cap: {error}")


class PlatformDistribution(Distribution):
    """Makes the wheel one for this platform."""

    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """Tags the wheel for every version of Python, since the shim does not link to any."""

    def get_tag(self) -> tuple[str, str, str]:
        _python, _abi, platform = super().get_tag()
        return "py3", "none", platform


setup(distclass=PlatformDistribution, cmdclass={"build_py": BuildWithShim, "bdist_wheel": WheelForAnyPython})
