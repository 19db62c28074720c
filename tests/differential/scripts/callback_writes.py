"""A callback fills the script's list, or a warning names `by_reference`."""

import warnings, coexist


@coexist.task
def train(on_epoch):
    for epoch in range(3):
        on_epoch(epoch)


history = []
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    train(history.append)
assert history == [0, 1, 2] or any("by_reference" in str(each.message) for each in seen)
