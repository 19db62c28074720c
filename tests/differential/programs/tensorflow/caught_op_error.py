"""The script handles an error from one of TensorFlow's operations."""

import tensorflow as tf

import coexist


@coexist.task
def read(path):
    return tf.io.read_file(path)


def main():
    try:
        read("missing.png")
    except tf.errors.NotFoundError as error:
        print(error.error_code)


if __name__ == "__main__":
    main()
