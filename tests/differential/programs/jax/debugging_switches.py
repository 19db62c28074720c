"""Context managers turn on checks for NaN and rank promotion, and a class is registered as a pytree by a call."""

import jax
import jax.numpy as jnp

import coexist


class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right


jax.tree_util.register_pytree_node(Pair, lambda pair: ((pair.left, pair.right), None), lambda _, both: Pair(*both))


@coexist.task
def ratio(pair):
    left, right = jax.tree.leaves(pair)
    jax.debug.print("dividing {}", left)
    return left / right


def main():
    with jax.numpy_rank_promotion("raise"):
        try:
            ratio(Pair(jnp.ones((1, 2)), jnp.ones(2)))
        except ValueError:
            print("no promotion")
    with jax.debug_nans():
        try:
            ratio(Pair(jnp.zeros(1), jnp.zeros(1)))
        except FloatingPointError:
            print("a NaN")


if __name__ == "__main__":
    main()
