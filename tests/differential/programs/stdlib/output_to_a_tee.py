"""The script copies its output to a file, by replacing `sys.stdout`."""

import contextlib
import sys

import coexist


class Tee:
    def __init__(self, *files):
        self.files = files

    def write(self, text):
        for file in self.files:
            file.write(text)

    def flush(self):
        for file in self.files:
            file.flush()


@coexist.task
def train():
    for epoch in range(2):
        print("epoch", epoch, end="; ")


def main():
    with open("output.txt", "a") as file, contextlib.redirect_stdout(Tee(sys.stdout, file)):
        print("start")
        train()
        print("end")


if __name__ == "__main__":
    main()
