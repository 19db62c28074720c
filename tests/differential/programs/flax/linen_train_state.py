"""A Linen module is trained through a subclass of `TrainState`, and its metrics are a `PyTreeNode`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.training import train_state

import coexist


class Network(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.relu(nn.Dense(self.width)(x)))


class Metrics(struct.PyTreeNode):
    loss: jax.Array
    name: str = struct.field(pytree_node=False, default="train")


class State(train_state.TrainState):
    metrics: Metrics


@coexist.task
def train(state, x):
    loss, gradients = jax.jit(jax.value_and_grad(lambda params: jnp.mean((state.apply_fn(params, x) - 1) ** 2)))(
        state.params
    )
    state = state.apply_gradients(grads=gradients, metrics=Metrics(loss))
    return state.params, state.metrics, len(jax.tree.leaves(state))


def main():
    model, x = Network(width=2), jnp.ones((2, 2))
    params = jax.jit(model.init)(jax.random.key(0), x)
    train(State.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1), metrics=Metrics(jnp.zeros(()))), x)


if __name__ == "__main__":
    main()
