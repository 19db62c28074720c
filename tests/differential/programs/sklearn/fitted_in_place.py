"""The function fits the script's estimator, and returns only the score."""

# word: IsolationWarning.*model
# way round: return model.score(X, y) -> return model.score(X, y), model
# way round: score = train(tree) -> score, tree = train(tree)
from sklearn.datasets import load_iris
from sklearn.tree import DecisionTreeClassifier

import coexist

X, y = load_iris(return_X_y=True)


@coexist.task
def train(model):
    model.fit(X, y)
    return model.score(X, y)


def main():
    tree = DecisionTreeClassifier(max_depth=2, random_state=0)
    score = train(tree)
    print(score, hasattr(tree, "tree_"))


if __name__ == "__main__":
    main()
