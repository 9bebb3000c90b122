"""Draws that never land on an outcome of probability zero."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.kernels.indexing import take


def open_uniforms(key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    """Return two vectors of float64 draws strictly inside (0, 1), from 32 random bits each."""
    # Whole vectors hash faster than a remainder, and padding does not change the first draws.
    counters = jnp.arange(-(-count // 16) * 16, dtype=jnp.uint32)
    # The halves of random.bits(key, dtype=uint64), which a caller without float64 cannot compile.
    high, low = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(counters), counters)
    return unit_interval(high)[:count], unit_interval(low)[:count]


def unit_interval(bits: Array) -> Array:
    return (bits.astype(jnp.float64) + 0.5) * 2.0**-32


def invert_cdf(cdf: Callable[[Array], Array], size: int, u: Array) -> Int[Array, ""]:
    """Return the first i with cdf(i) > u · cdf(size − 1), by bisection."""
    last = jnp.int32(size - 1)
    target = u * cdf(last)
    # Zero, but it puts the reads in one order, as `compilation.single_kernel` asks.
    position = (target < 0).astype(jnp.int32)
    for power in reversed(range((size - 1).bit_length())):
        probe = jnp.minimum(position + (2**power - 1), last)
        position = jnp.where(cdf(probe) <= target, probe + 1, position)
    return jnp.minimum(position, last)


def draw(cdf: Float[Array, " outcomes"], u: Array) -> Int[Array, ""]:
    """Return an outcome from cumulative weights, which need not end at one."""
    return invert_cdf(lambda i: take(cdf, i), len(cdf), u)
