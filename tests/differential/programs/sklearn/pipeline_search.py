"""A search over a pipeline with the script's own transformer is fitted, returned, and used for inference."""

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import coexist

X, y = load_iris(return_X_y=True)


class Centre(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.mean_ = np.mean(X, axis=0)
        return self

    def transform(self, X):
        return X - self.mean_


@coexist.task
def search(pipeline):
    return GridSearchCV(pipeline, {"logisticregression__C": [0.1, 1]}, cv=2).fit(X, y).best_estimator_


@coexist.task
def predict(model, rows):
    return model.predict_proba(rows)


def main():
    model = search(make_pipeline(Centre(), LogisticRegression()))
    print(model, model.score(X, y))
    predict(model, X[:2])


if __name__ == "__main__":
    main()
