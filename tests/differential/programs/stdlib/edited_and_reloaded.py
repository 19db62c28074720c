"""A module is edited and reloaded between calls, as `%autoreload` does."""

import importlib
import pathlib

import coexist


@coexist.task
def predict(x):
    import model

    return model.predict(x), hasattr(model, "SCALE")


def main():
    for source in ("def predict(x): return x + 1\n", "SCALE = 10\ndef predict(x): return x * SCALE\n"):
        pathlib.Path("model.py").write_text(source)
        importlib.invalidate_caches()
        importlib.reload(importlib.import_module("model"))
        predict(2)


if __name__ == "__main__":
    main()
