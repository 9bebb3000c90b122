"""Draws that never land on an outcome of probability zero."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lsvi_jax.kernels.indexing import take
from lsvi_jax.kernels.products import UNROLL, combine


def open_uniforms(key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    """Return two vectors of float64 draws strictly inside (0, 1), from 32 random bits each."""
    # Whole vectors hash faster than a remainder, and padding does not change the first draws.
    counters = jnp.arange(-(-count // 16) * 16, dtype=jnp.uint32)
    # The halves of random.bits(key, dtype=uint64), which a caller without float64 cannot compile.
    high, low = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(counters), counters)
    return unit_interval(high)[:count], unit_interval(low)[:count]


def unit_interval(bits: Array) -> Array:
    return (bits.astype(jnp.float64) + 0.5) * 2.0**-32


def draw(cdfs: Float[Array, "... outcomes"], u: Array, *index: Array) -> Int[Array, ""]:
    """Return an outcome from the cumulative weights cdfs[index], which need not end at one."""
    last = cdfs.shape[-1] - 1
    target = u * take(cdfs, *index, last)
    # Zero, but it puts the reads in one order, as `compilation.single_kernel` asks.
    position = (target < 0).astype(jnp.int32)
    for power in reversed(range(last.bit_length())):
        probe = jnp.minimum(position + (2**power - 1), last)
        position = jnp.where(take(cdfs, *index, probe) <= target, probe + 1, position)
    return jnp.minimum(position, last)


def search_tree(cdfs: np.ndarray) -> list[np.ndarray]:
    """Arrange cumulative factors [steps,dim,outcomes] for `draw_mixed`.

    Each level is [steps, nodes, dim, children], and holds every child's last outcome.
    """
    size = cdfs.shape[-1]
    depth = max(1, -(-(size - 1).bit_length() // 4))
    fan, levels = 8 if size <= 8**depth else 16, []
    for span in (fan**power for power in reversed(range(depth))):
        nodes = -(-size // (span * fan))
        ends = np.minimum(np.arange(1, nodes * fan + 1) * span, size) - 1
        levels.append(cdfs[..., ends].reshape(*cdfs.shape[:2], nodes, fan).swapaxes(1, 2))
    return levels


def draw_mixed(tree: list[Array], h: Array, weights: Array, u: Array) -> Int[Array, ""]:
    """Return an outcome of Σ_i weights[i]·factor[h, i], comparing a whole vector at each level."""
    node, target = jnp.int32(0), None
    for level in tree:
        *below, last = combine(weights, level, h, node)
        target = u * last if target is None else target
        node = node * (len(below) + 1) + count_up_to(below, target)
    return node


def count_up_to(values: list[Array] | Array, limit: Array) -> Int[Array, ""]:
    if len(values) > UNROLL:
        return jnp.sum(jnp.asarray(values) <= limit, dtype=jnp.int32)
    return sum(((value <= limit).astype(jnp.int32) for value in values), jnp.int32(0))
