"""Each call gets a seed of its own, and reads a large table without changing it."""

import numpy as np

import coexist

TABLE = np.linspace(0, 1, 100_000)


@coexist.task
def simulate(seed, weights):
    rng = np.random.default_rng(seed)
    weights = weights / weights.sum()
    return rng.choice(TABLE, 3) @ weights, np.polynomial.Polynomial(weights).deriv()


def main():
    for seed in np.random.SeedSequence(0).spawn(2):
        simulate(seed, np.array([1.0, 2.0, 3.0]))


if __name__ == "__main__":
    main()
