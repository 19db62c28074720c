"""A frame with categories, dates and missing values is grouped and printed under the script's options."""

import pandas as pd

import coexist

pd.set_option("display.precision", 1)
pd.options.display.max_rows = 4


@coexist.task
def report(frame):
    print(frame)
    frame.info(memory_usage=False)
    return (
        frame.groupby("kind", observed=True).agg(mean=("value", "mean"), last=("day", "max")),
        frame.loc[2],
        frame.attrs,
    )


def main():
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(list("abab" * 2)),
            "value": pd.array([1.25, None, 3.5, 4.75] * 2, "Float64"),
            "day": pd.date_range("2020-01-01", periods=8, tz="UTC"),
        }
    )
    frame.attrs["source"] = "sensor"
    report(frame)
    with pd.option_context("display.max_rows", 20):
        report(frame)


if __name__ == "__main__":
    main()
