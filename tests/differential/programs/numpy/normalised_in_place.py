"""The function changes a large argument in place."""

# word: IsolationWarning.*images
# way round: np.ones((64, 64, 64)) -> coexist.empty((64, 64, 64), "f8"); batch[:] = 1
import numpy as np

import coexist


@coexist.task
def normalise(images):
    images /= 255


def main():
    batch = np.ones((64, 64, 64))
    normalise(batch)
    print(batch.max())


if __name__ == "__main__":
    main()
