"""A checkpoint holds an object of the script's class, which the script allows `torch.load` to build."""

# varies: *.pt
import dataclasses

import torch

import coexist


@dataclasses.dataclass
class Progress:
    epoch: int


torch.serialization.add_safe_globals([Progress])


@coexist.task
def resume(path):
    checkpoint = torch.load(path)
    checkpoint["progress"].epoch += 1
    checkpoint["weights"] *= 2
    torch.save(checkpoint, path)


def main():
    torch.save({"progress": Progress(1), "weights": torch.ones(2)}, "last.pt")
    resume("last.pt")
    print(torch.load("last.pt"))


if __name__ == "__main__":
    main()
