"""Writes to an open text file reach it, or the file is refused."""

import pathlib
import coexist

with open("log.txt", "w+", encoding="utf8") as log:
    try:
        coexist.launch(lambda: print("loss 0.1", file=log, flush=True))
    except coexist.TransferError:
        raise SystemExit(0)
assert pathlib.Path("log.txt").read_text() == "loss 0.1\n"
