"""What the script assigns in its own settings module applies in the worker."""

import pathlib, sys, coexist

pathlib.Path("settings.py").write_text("RATE = 0.1\ndef scaled(x): return x * RATE\n")
sys.path.insert(0, ".")
import settings

settings.RATE = 0.5
assert coexist.launch(lambda: settings.RATE, lambda: settings.scaled(2)) == (0.5, 1.0)
