"""The script sets the working precision, and raises it for one call."""

import mpmath

import coexist

mpmath.mp.dps = 30


@coexist.task
def root(x):
    return str(mpmath.sqrt(x))


def main():
    root(2)
    with mpmath.workdps(40):
        root(2)


if __name__ == "__main__":
    main()
