"""An NNX optimizer updates the script's module in place."""

# word: IsolationWarning.*Worker\.create
# way round: return float(loss) -> return float(loss), nnx.state(model)
# way round: loss = step(linear) -> loss, state = step(linear); nnx.update(linear, state)
import jax.numpy as jnp
import optax
from flax import nnx

import coexist


@coexist.task
def step(model):
    loss, gradients = nnx.value_and_grad(lambda model: model(jnp.ones(2)).sum())(model)
    nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param).update(model, gradients)
    return float(loss)


def main():
    linear = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    loss = step(linear)
    print(loss, linear(jnp.ones(2)))


if __name__ == "__main__":
    main()
