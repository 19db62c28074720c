"""A function runs with the script's bindings."""

import coexist, gin


@gin.configurable
def train(rate=0.1):
    return rate


gin.parse_config("train.rate = 0.5")
assert coexist.task(train)() == 0.5
