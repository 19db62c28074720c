"""An optimiser, a spline, a frozen distribution and a sparse matrix."""

import numpy as np
from scipy import interpolate, optimize, sparse, stats

import coexist

PRIOR = stats.norm(1, 2)
SPLINE = interpolate.CubicSpline([0, 1, 2, 3], [0, 1, 4, 9])


@coexist.task
def fit(design):
    def cost(x):
        return np.sum((design @ x - SPLINE([0.5, 1.5])) ** 2) - PRIOR.logpdf(x).sum()

    return (
        optimize.minimize(cost, np.zeros(2), method="Nelder-Mead"),
        design.T @ design,
        stats.linregress([1, 2, 3], [2, 4, 7]),
    )


def main():
    result, _, line = fit(sparse.coo_array([[1.0, 0], [2, 3]]).tocsr())
    print(result.success, result.x, line.slope, line.intercept_stderr)


if __name__ == "__main__":
    main()
