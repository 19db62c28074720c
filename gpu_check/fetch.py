"""Download the check's wheels into build/wheels. Any Python from 3.8 with pip will do, on any machine."""

import os
import subprocess
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.realpath(__file__))
    folder = os.path.join(os.path.dirname(here), "build", "wheels")
    # The oldest supported Python and no platform, so that pip takes only wheels that work everywhere.
    portable = ["--only-binary=:all:", "--platform=any", "--python-version=3.11"]
    wanted = ["--no-deps", "--requirement", os.path.join(here, "requirements.txt")]
    sys.exit(
        subprocess.call([sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, *portable, *wanted])
    )
