"""Exceptions with their own constructors, causes and groups reach the script's handlers."""

import json

import coexist


class Diverged(RuntimeError):
    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at step {step}")
        self.step = step


@coexist.task
def train(fault):
    if fault == "file":
        with open("missing.json") as file:
            return json.load(file)
    if fault == "group":
        raise ExceptionGroup("two folds", [Diverged(1, 9.0), KeyError("fold")])
    try:
        json.loads("{")
    except json.JSONDecodeError as error:
        raise Diverged(7, float("inf")) from error


def main():
    try:
        train("json")
    except Diverged as error:
        print(error.step, error.__cause__.pos)
    try:
        train("file")
    except FileNotFoundError as error:
        print(error.errno, error.filename)
    try:
        train("group")
    except* Diverged as group:
        print(group.exceptions[0].step)
    except* KeyError:
        print("no fold")


if __name__ == "__main__":
    main()
