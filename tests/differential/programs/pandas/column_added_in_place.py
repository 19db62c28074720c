"""The function adds a column of predictions to the script's frame."""

# word: IsolationWarning.*frame.*by_reference
# way round: predict(table) -> predict(coexist.by_reference(table))
import pandas as pd

import coexist


@coexist.task
def predict(frame):
    frame["prediction"] = frame["x"] * 2


def main():
    table = pd.DataFrame({"x": [1, 2]})
    predict(table)
    print(table)


if __name__ == "__main__":
    main()
