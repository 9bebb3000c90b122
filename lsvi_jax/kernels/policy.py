"""The policy of a Q table: uniform over the near-best actions, with optional random moves."""

import functools
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lsvi_jax.kernels.products import UNROLL, total
from lsvi_jax.kernels.sampling import count_up_to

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

    def choose(self, q: Float[Array, " actions"], value: Array, u: Array) -> Int[Array, ""]:
        """Return the action that the uniform draw `u` selects. `value` is the maximum of `q`."""
        if len(q) > UNROLL:
            counts: Any = jnp.cumsum(self._best(q, value), dtype=jnp.int32)
        else:
            counts = list(itertools.accumulate(self._best(x, value).astype(jnp.int32) for x in q))
        if self.epsilon is None:
            # With a NaN there is no best action, and the last one stands in.
            return count_up_to(counts[:-1], (u * counts[-1]).astype(jnp.int32))
        greedy = jnp.asarray(counts[:-1], u.dtype) / counts[-1]
        uniform = jnp.arange(1, len(q), dtype=u.dtype) / len(q)
        return count_up_to(greedy + self.epsilon * (uniform - greedy), u)
