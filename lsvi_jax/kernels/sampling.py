"""Draws that never land on an outcome of probability zero."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.kernels.arrays import take


def open_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Return float64 draws strictly inside (0, 1), from 32 random bits each."""
    return (jax.random.bits(key, shape, jnp.uint32).astype(jnp.float64) + 0.5) * 2.0**-32


def invert_cdf(cdf: Callable[[Array], Array], size: int, u: Array) -> Int[Array, ""]:
    """Return the first i with cdf(i) > u · cdf(size − 1), by bisection."""
    last = jnp.int32(size - 1)
    target, position = u * cdf(last), jnp.int32(0)
    for power in reversed(range((size - 1).bit_length())):
        probe = jnp.minimum(position + (2**power - 1), last)
        position = jnp.where(cdf(probe) <= target, probe + 1, position)
    return jnp.minimum(position, last)


def draw(cdf: Float[Array, " outcomes"], u: Array) -> Int[Array, ""]:
    """Return an outcome from cumulative weights, which need not end at one."""
    return invert_cdf(lambda i: take(cdf, i), len(cdf), u)
