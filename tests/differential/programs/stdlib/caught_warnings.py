"""The script records a function's warnings, turns them into errors, and then lets one be shown."""

import warnings

import coexist


class SmallBatchWarning(UserWarning):
    pass


@coexist.task
def train(batch):
    if batch < 8:
        warnings.warn(f"a batch of {batch} is small", SmallBatchWarning, stacklevel=1)
    return batch


def main():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(2)
    print([(each.category is SmallBatchWarning, str(each.message)) for each in caught])
    with warnings.catch_warnings(action="error"):
        try:
            train(3)
        except SmallBatchWarning as error:
            print("refused:", error)
    train(4)
    train(4)


if __name__ == "__main__":
    main()
