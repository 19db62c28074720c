"""Bindings, a macro, a reference and a scope configure the function and a class."""

import gin

import coexist


@gin.configurable
class Schedule:
    def __init__(self, rate=0.1, warmup=0):
        self.rate, self.warmup = rate, warmup


@gin.configurable
def settings(schedule=gin.REQUIRED, epochs=1):
    return vars(schedule), epochs


@coexist.task
def train():
    return settings()


def main():
    gin.clear_config()
    gin.parse_config(
        ["RATE = 0.5", "Schedule.rate = %RATE", "settings.schedule = @Schedule()", "long/settings.epochs = 9"]
    )
    train()
    gin.bind_parameter("Schedule.warmup", 3)
    with gin.config_scope("long"):
        train()


if __name__ == "__main__":
    main()
