"""A chain of optax transformations and its state go in, and the new state comes back."""

import jax
import jax.numpy as jnp
import optax

import coexist

optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(0.1, 0.0, 4)))


@coexist.task
@jax.jit
def step(params, state):
    gradients = jax.grad(lambda params: optax.l2_loss(params["w"], jnp.ones(2)).sum())(params)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def main():
    params = {"w": jnp.zeros(2)}
    state = optimizer.init(params)
    for _ in range(2):
        params, state = step(params, state)


if __name__ == "__main__":
    main()
