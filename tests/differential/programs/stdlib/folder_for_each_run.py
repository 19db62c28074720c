"""Each run has its own working folder and variables, and its output is redirected."""

import contextlib
import io
import os
import pathlib
from unittest import mock

import coexist


@coexist.task
def run():
    pathlib.Path("result.txt").write_text(os.environ.get("FOLD", "none"))
    print("ran in", pathlib.Path.cwd().name)


def main():
    for fold in "ab":
        os.makedirs(fold, exist_ok=True)
        with (
            contextlib.chdir(fold),
            mock.patch.dict(os.environ, FOLD=fold),
            contextlib.redirect_stdout(io.StringIO()) as out,
        ):
            run()
        print(repr(out.getvalue()))
    run()


if __name__ == "__main__":
    main()
