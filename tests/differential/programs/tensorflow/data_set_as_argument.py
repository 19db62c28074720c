"""The script builds a `tf.data` pipeline, and passes it in."""

# word: TransferError.*(inside|in) the function
# way round: total(make_batches()) -> total(make_batches)
# way round: in batches] -> in batches()]
import tensorflow as tf

import coexist


def make_batches():
    return tf.data.Dataset.range(6).map(lambda x: x * 2).batch(3)


@coexist.task
def total(batches):
    return [int(tf.reduce_sum(batch)) for batch in batches]


def main():
    print(total(make_batches()))


if __name__ == "__main__":
    main()
