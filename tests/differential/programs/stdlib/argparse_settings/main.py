"""Parsed arguments are stored in a settings module, which another module reads."""

import argparse

import schedule
import settings

import coexist


@coexist.task
def rates(epochs):
    return [schedule.rate_at(epoch) for epoch in range(epochs)], settings.AUGMENT, settings.PATHS


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=float)
    for argv in (["--rate", "0.5"], ["--rate", "0.25"]):
        settings.RATE = parser.parse_args(argv).rate
        settings.AUGMENT.append(f"noise {settings.RATE}")
        settings.PATHS["output"] = f"runs/{settings.RATE}"
        rates(3)


if __name__ == "__main__":
    main()
