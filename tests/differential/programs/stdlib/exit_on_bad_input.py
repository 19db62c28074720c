"""The function calls `sys.exit`, which the script handles."""

# word: RemoteError.*SystemExit
import sys

import coexist


@coexist.task
def check(path):
    sys.exit(f"{path} is missing")


def main():
    try:
        check("data")
    except SystemExit as stop:
        print(stop.code)


if __name__ == "__main__":
    main()
