"""A function reads the flags that the script has parsed."""

import coexist
from absl import flags

FLAGS = flags.FLAGS
flags.DEFINE_float("rate", 0.1, "")
FLAGS(["train", "--rate=0.5"])
assert coexist.launch(lambda: FLAGS.rate) == (0.5,)
