"""The function logs scalars to the script's `SummaryWriter`."""

# varies: runs/*
import shutil

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import coexist


@coexist.task
def train(writer):
    for step in range(3):
        writer.add_scalar("loss", 1 / 2**step, step)


def main():
    shutil.rmtree("runs", ignore_errors=True)
    with SummaryWriter("runs") as summary:
        train(summary)
    print([(event.step, event.value) for event in EventAccumulator("runs").Reload().Scalars("loss")])


if __name__ == "__main__":
    main()
