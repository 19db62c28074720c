"""After a reload, as by %autoreload, a warm worker runs the new code."""

import pathlib
import importlib, sys, coexist

pathlib.Path("model.py").write_text("def version(): return 1\n")
sys.path.insert(0, ".")
import model

with coexist.Worker("numpy") as worker:
    worker.call(model.version)
    pathlib.Path("model.py").write_text("def version(): return 22\n")
    importlib.reload(model)
    assert worker.call(model.version) == 22
