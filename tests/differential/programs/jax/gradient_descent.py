"""Jitted gradients over the script's own pytree, with a `custom_vjp`, 64-bit floats and a random key."""

import dataclasses

import jax
import jax.numpy as jnp

import coexist

jax.config.update("jax_enable_x64", True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Line:
    slope: jax.Array
    name: str = dataclasses.field(metadata={"static": True})


@jax.custom_vjp
def damp(x):
    return x


damp.defvjp(lambda x: (x, None), lambda _, gradient: (gradient / 2,))


@jax.jit
def step(line, x):
    gradients = jax.grad(lambda line: jnp.mean((damp(line.slope) * x - 3 * x) ** 2))(line)
    return jax.tree.map(lambda value, gradient: value - 0.1 * gradient, line, gradients)


@coexist.task
def fit(line, key):
    return step(line, jax.random.normal(key, (4,)))


def main():
    fit(Line(jnp.zeros(()), "first"), jax.random.key(0))


if __name__ == "__main__":
    main()
