"""The script chooses the hub's folder, and clamps the output of every module by a hook."""

import torch

import coexist

torch.hub.set_dir("models")
torch.nn.modules.module.register_module_forward_hook(lambda _module, _inputs, output: output.clamp(max=1))


@coexist.task
def predict(x):
    return torch.nn.ReLU()(x), torch.hub.get_dir()


def main():
    predict(torch.tensor([0.5, 4.0]))


if __name__ == "__main__":
    main()
