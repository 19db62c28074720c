"""The function writes summaries to the default writer, which the script has opened."""

# word: IsolationWarning.*summaries are not written.*Create a writer inside the function
# varies: logs/*
import glob

import tensorflow as tf

import coexist


@coexist.task
def train():
    return [bool(tf.summary.scalar("loss", 1 / 2**step, step=step)) for step in range(2)]


def main():
    writer = tf.summary.create_file_writer("logs")
    with writer.as_default():
        train()
    writer.close()
    print(sum(1 for path in glob.glob("logs/*") for _ in tf.data.TFRecordDataset(path)))


if __name__ == "__main__":
    main()
