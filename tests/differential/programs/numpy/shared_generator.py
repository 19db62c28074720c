"""Each call draws from the script's generator, so no two should get the same numbers."""

# word: IsolationWarning.*by_reference
# way round: = np.random.default_rng(0) -> = coexist.by_reference(np.random.default_rng(0))
import numpy as np

import coexist


@coexist.task
def bootstrap(values, rng):
    return rng.choice(values, len(values)).mean()


def main():
    rng = np.random.default_rng(0)
    print([bootstrap(np.arange(10.0), rng) for _ in range(2)])


if __name__ == "__main__":
    main()
