"""`set_config` makes transformers return frames, and a warning about convergence is silenced."""

import warnings

import numpy as np
import sklearn
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import coexist

sklearn.set_config(transform_output="pandas")
warnings.filterwarnings("ignore", category=ConvergenceWarning)


@coexist.task
def prepare(rows):
    scaled = StandardScaler().fit_transform(rows)
    return scaled, LogisticRegression(max_iter=1).fit(scaled, [0, 1, 1]).n_iter_


@coexist.task
def predict(model):
    return model.predict([[1.0]])


def main():
    prepare(np.eye(3))
    try:
        predict(LogisticRegression())
    except NotFittedError as error:
        print(error)


if __name__ == "__main__":
    main()
