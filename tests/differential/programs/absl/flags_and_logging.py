"""An absl application, whose function reads flags and logs at the chosen verbosity."""

from absl import app, flags, logging
from absl.testing import flagsaver

import coexist

FLAGS = flags.FLAGS
flags.DEFINE_float("rate", 0.1, "The learning rate.")
flags.DEFINE_list("layers", ["4"], "The widths.")
OPTIMIZER = flags.DEFINE_enum("optimizer", "sgd", ["sgd", "adam"], "The optimizer.")


@coexist.task
def train():
    return FLAGS.rate, FLAGS.layers, OPTIMIZER.value, FLAGS["rate"].present > 0, logging.get_verbosity()


def main(_argv):
    train()
    with flagsaver.flagsaver(rate=2.0):
        train()


if __name__ == "__main__":
    app.run(main, ["train", "--rate=0.5", "--layers=8,8", "--optimizer=adam", "--verbosity=1"])
