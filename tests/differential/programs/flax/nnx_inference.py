"""An NNX module is passed for inference."""

import jax.numpy as jnp
from flax import nnx

import coexist


class Network(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(2, 2, rngs=rngs)
        self.norm = nnx.BatchNorm(2, use_running_average=True, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.linear(x))


@nnx.jit
def forward(model, x):
    return model(x)


@coexist.task
def predict(model, x):
    return forward(model, x), nnx.to_pure_dict(nnx.state(model, nnx.Param))


def main():
    predict(Network(nnx.Rngs(0)), jnp.ones((1, 2)))


if __name__ == "__main__":
    main()
