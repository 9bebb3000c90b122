"""Sums by next state that give a state its row on first arrival, so the rows in use lie together.

`arrivals[h, i]` is the state of step h's row i, or `FREE`.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from lsvi_jax.primitives.indexing import gather, take
from lsvi_jax.primitives.products import vecmat
from lsvi_jax.primitives.replaceable import replaceable

FREE = -1


def arrive(
    arrivals: Int[Array, "steps states"], states: Int[Array, " steps"]
) -> tuple[Int[Array, "steps states"], Int[Array, " steps"]]:
    """Return the arrivals with each step's next state, and that state's row."""
    states, numbers = states.astype(jnp.int32)[:, None], jnp.arange(arrivals.shape[1], dtype="i4")
    rows = jnp.where((arrivals == states) | (arrivals == FREE), numbers, len(numbers)).min(axis=1)
    return jnp.where(numbers == rows[:, None], states, arrivals), rows


def values_at(arrivals: Array, values: Float[Array, " states"]) -> Array:
    """Return V of each row's state. A free row's sums are zero, so any state's will do."""
    return gather(values, jnp.maximum(arrivals, 0)).astype(jnp.float64)


@replaceable
def arrived_sums(
    values: Float[Array, " states"],
    sums: Float[Array, "steps states dim"],
    arrivals: Int[Array, "steps states"],
    h: Array,
) -> Float[Array, " dim"]:
    """Return Σ_i V(arrivals[h, i])·sums[h, i]."""
    return vecmat(values_at(take(arrivals, h), values), sums, h)
