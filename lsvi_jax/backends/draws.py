"""JAX's random numbers, bit for bit, from a hash that is written out, and draws by bisection."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.backends.xla import fusion_barrier
from lsvi_jax.kernels import sampling
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.replaceable import as_written

_WHOLE = 16  # whole vectors hash faster than a remainder, and padding changes no earlier draw
# Up to this many outcomes are quicker to compare than to search: in a row of a table, and alone.
_FEW, _SHARED = 8, 128


def threefry(first: Array, second: Array, counters: Array) -> tuple[Array, Array]:
    """Hash `counters` under a key's two words (Salmon et al., 2011). All have one shape.

    On a CPU, JAX's own is a loop of small steps, slow to run and to compile.
    """
    constant = np.uint32  # and lax's operations, which trace three times as fast as the operators
    words = first, second, lax.bitwise_xor(lax.bitwise_xor(first, second), constant(0x1BD11BDA))
    x, y = first, lax.add(counters, second)
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = lax.add(x, y)
            left = lax.shift_left(y, constant(turn))
            right = lax.shift_right_logical(y, constant(32 - turn))
            y = lax.bitwise_xor(x, lax.bitwise_or(left, right))
        x = lax.add(x, words[group % 3])
        y = lax.add(lax.add(y, words[(group + 1) % 3]), constant(group))
    return x, y


def joined(high: Array, low: Array) -> Array:
    return high.astype(jnp.uint64) << np.uint64(32) | low.astype(jnp.uint64)


def together(high: Array, low: Array, barrier: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Return two arrays of 32 bits from one loop. XLA would give each a loop with all the work."""
    word = barrier(joined(high, low))
    return (word >> np.uint64(32)).astype(jnp.uint32), word.astype(jnp.uint32)


def _hashes(key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    counters = jnp.arange(-(-count // _WHOLE) * _WHOLE, dtype=jnp.uint32)
    words = fusion_barrier(jax.random.key_data(key))
    return threefry(*jnp.broadcast_arrays(words[0], words[1], counters))


def random_words(key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    high, low = together(*_hashes(key, count), fusion_barrier)
    return high[:count], low[:count]


def normals(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    if jax.random.key_impl(key) != "threefry2x32":  # an algorithm's own key
        return as_written(sampling.normals)(key, shape)
    count = math.prod(shape)
    bits = fusion_barrier(jnp.bitwise_xor(*_hashes(key, count)))
    fraction = lax.bitcast_convert_type(bits >> 9 | np.float32(1).view(np.uint32), jnp.float32) - 1
    low = np.nextafter(np.float32(-1), np.float32(0))
    inside = jnp.maximum(low, fraction * (1 - low) + low)
    return fusion_barrier(np.float32(2**0.5) * lax.erf_inv(inside))[:count].reshape(shape)


def draw(cdfs: Array, u: Array, *index: Array, unroll: bool = True) -> Array:
    if cdfs.shape[-1] <= (_FEW if index else _SHARED):
        return as_written(sampling.draw)(cdfs, u, *index)
    last = cdfs.shape[-1] - 1
    target = u * take(cdfs, *index, last)

    def halve(position: Array, span: Array) -> tuple[Array, None]:
        probe = jnp.minimum(position + (span - 1), last)
        return jnp.where(take(cdfs, *index, probe) <= target, probe + 1, position), None

    spans = jnp.asarray(2 ** np.arange(last.bit_length())[::-1], jnp.int32)
    return jnp.minimum(lax.scan(halve, jnp.int32(0), spans, unroll=unroll)[0], last)
