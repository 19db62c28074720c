"""Check coexist on this machine's GPU, with this interpreter's frameworks: python3 gpu_check/run.py --help"""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 - The modules below would fail with no hint of why.
        sys.exit("gpu-check: this needs Python 3.11 or later. Run it with the interpreter that has the frameworks.")
    sys.dont_write_bytecode = True
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

    from gpu_check.command import main

    sys.exit(main())
