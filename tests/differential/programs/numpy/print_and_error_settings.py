"""Print options and the handling of floating-point errors apply inside the function."""

import numpy as np

import coexist

np.set_printoptions(precision=2, suppress=True, threshold=5)


@coexist.task
def normalise(values):
    print(values / 3)
    return values / values.sum()


def main():
    normalise(np.arange(10.0))
    with np.errstate(invalid="raise"):
        try:
            normalise(np.zeros(2))
        except FloatingPointError as error:
            print(error)
    normalise(np.zeros(2))


if __name__ == "__main__":
    main()
