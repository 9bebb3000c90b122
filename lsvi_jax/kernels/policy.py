"""The policy of a Q table: uniform over the near-best actions, with optional random moves."""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lsvi_jax.kernels.products import UNROLL, largest, total

TIE_TOLERANCE = 1e-6  # as a share of H · max(1, largest |reward|)


class Policy(NamedTuple):
    """How Q, with actions on its first axis, turns into a choice."""

    tolerance: Float[Array, ""]
    epsilon: Float[Array, ""] | None  # the chance of a uniformly random action

    def _best(self, q: Array, values: Array) -> Array:
        return q >= values - self.tolerance.astype(q.dtype)

    def average(self, q: Array, values: Array, table: Array) -> Array:
        """Return the policy's mean of `table` in each state. `values` is the maximum of `q`."""
        if len(q) > UNROLL:
            mask = self._best(q, values)
            mean = total(jnp.where(mask, table, 0)) / total(mask.astype(table.dtype))
        else:
            best = [self._best(row, values) for row in q]  # row by row, so that it all fuses
            chosen = [jnp.where(mask, row, 0) for mask, row in zip(best, table, strict=True)]
            mean = sum(chosen[1:], chosen[0]) / sum(mask.astype(table.dtype) for mask in best)
        if self.epsilon is None:
            return mean
        return mean + self.epsilon.astype(mean.dtype) * (total(table) / len(table) - mean)

    def best_bits(self, q: Array, values: Array) -> Int[Array, " states"]:
        """Return a word for each state, with bit a set if action a is among the best."""
        bits = (self._best(row, values).astype(jnp.int32) << a for a, row in enumerate(q))
        return functools.reduce(jnp.bitwise_or, bits)

    def choose(self, q: Float[Array, " actions"], u: Array) -> Int[Array, ""]:
        """Return the action that the uniform draw `u` selects."""
        weights = self._best(q, largest(q)).astype(u.dtype)
        if self.epsilon is not None:
            weights += self.epsilon * (total(weights) / len(q) - weights)
        if len(q) > UNROLL:
            cdf = jnp.cumsum(weights)
            return jnp.minimum(jnp.sum(cdf <= u * cdf[-1], dtype=jnp.int32), len(q) - 1)
        *below, last = itertools.accumulate(weights)
        return sum(((sofar <= u * last).astype(jnp.int32) for sofar in below), jnp.int32(0))
