"""Forms of the policy and of the draws that go action by action, so that they fuse."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.backends.products import rows_of
from lsvi_jax.backends.xla import fusion_barrier
from lsvi_jax.blocks import tables
from lsvi_jax.blocks.points import Points
from lsvi_jax.blocks.tables import Pairs
from lsvi_jax.kernels import policy, sampling
from lsvi_jax.kernels.policy import WORD, Greedy
from lsvi_jax.kernels.ties import least_tying
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.replaceable import as_written


def capped(q: Array, cap: Array) -> Array:
    return jnp.where(q > cap, cap, q)  # keeps a NaN, as minimum does, but in one instruction


def tabulate(q: Callable[[Points], Any], pairs: Pairs) -> Any:
    """An elementwise Q is one long loop over the pairs, however short the table's rows are."""
    if not isinstance(q, tables.Elementwise):
        return fusion_barrier(as_written(tables.tabulate)(q, pairs))
    return jax.tree.map(
        lambda row: pairs.table(fusion_barrier(row.astype(jnp.float32))), q(pairs.points)
    )


def _best_bits(rows: list[Array], values: Array, tolerance: Array) -> Array:
    least = least_tying(values, tolerance)
    bits = (jnp.where(row >= least, np.uint32(1 << a), np.uint32(0)) for a, row in enumerate(rows))
    return functools.reduce(jnp.bitwise_or, bits)


def greedy(q: Array, tolerance: Array) -> Greedy:
    if len(q) > WORD:
        return as_written(policy.greedy)(q, tolerance)
    values = fusion_barrier(functools.reduce(jnp.maximum, rows := rows_of(q)))
    return Greedy(q, values, _best_bits(rows, values, tolerance))


def greedy_in_one_pass(q: Array, tolerance: Array) -> Greedy:
    """V and the best actions leave in one word, so that a GPU computes both in one kernel."""
    if len(q) > WORD:
        return as_written(policy.greedy)(q, tolerance)
    values = functools.reduce(jnp.maximum, rows := rows_of(q))
    halves = lax.bitcast_convert_type(values, jnp.uint32), _best_bits(rows, values, tolerance)
    high, low = (half.astype(jnp.uint64) for half in halves)
    word = fusion_barrier(high << np.uint64(WORD) | low)
    values = lax.bitcast_convert_type((word >> np.uint64(WORD)).astype(jnp.uint32), values.dtype)
    return Greedy(q, values, word.astype(jnp.uint32))


def mean_over(best: Array, table: Array) -> Array:
    if len(table) > WORD:
        return as_written(policy.mean_over)(best, table)
    chosen = [jnp.where(best & np.uint32(1 << a) != 0, x, 0) for a, x in enumerate(rows_of(table))]
    return sum(chosen[1:], chosen[0]) / _size(best).astype(table.dtype)


def _size(best: Array) -> Array:
    return lax.population_count(best).astype(jnp.int32)


def running_count(best: Array, actions: int) -> list[Array] | Array:
    if actions > WORD:
        return as_written(policy.running_count)(best, actions)
    return list(itertools.accumulate((best >> a & 1).astype(jnp.int32) for a in range(actions)))


def count_up_to(values: list[Array] | Array, limit: Array) -> Array:
    if len(values) > WORD:
        return as_written(sampling.count_up_to)(values, limit)
    values = values if isinstance(values, list) else rows_of(values)
    return sum(((value <= limit).astype(jnp.int32) for value in values), jnp.int32(0))


def bisect(cdfs: Array, u: Array, *index: Array) -> Array:
    last = cdfs.shape[-1] - 1
    target = u * take(cdfs, *index, last)
    # Zero, but it puts the reads in one order, as `xla.natively` asks.
    position = (target < 0).astype(jnp.int32)
    for power in reversed(range(last.bit_length())):
        probe = jnp.minimum(position + (2**power - 1), last)
        position = jnp.where(take(cdfs, *index, probe) <= target, probe + 1, position)
    return jnp.minimum(position, last)


def _threefry(key: Array, counters: Array) -> tuple[Array, Array]:
    """JAX's hash (Salmon et al., 2011) written out: on a CPU its own is a loop of small steps."""
    words = *rows_of(key), key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    x, y = jnp.broadcast_to(words[0], counters.shape), counters + words[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x += y
            y = x ^ (y << np.uint32(turn) | y >> np.uint32(32 - turn))
        x, y = x + words[group % 3], y + words[(group + 1) % 3] + np.uint32(group)
    return x, y


def random_words(key: PRNGKeyArray, count: int, whole: int = 1) -> tuple[Array, Array]:
    # Whole vectors hash faster than a remainder, and padding does not change the first draws.
    counters = jnp.arange(-(-count // whole) * whole, dtype=jnp.uint32)
    high, low = _threefry(fusion_barrier(jax.random.key_data(key)), counters)
    return fusion_barrier(high)[:count], fusion_barrier(low)[:count]


def uniforms(key: PRNGKeyArray, count: int, whole: int = 1) -> tuple[Array, Array]:
    halves = random_words(key, -(-count // whole) * whole)
    high, low = (fusion_barrier(sampling.unit_interval(bits))[:count] for bits in halves)
    return high, low


def normals(key: PRNGKeyArray, shape: tuple[int, ...], whole: int = 1) -> Array:
    """The numbers of `jax.random.normal`, from the hash above."""
    if jax.random.key_data(key).shape != (2,):  # an algorithm's own key, of another generator
        return as_written(sampling.normals)(key, shape)
    count = math.prod(shape)
    counters = jnp.arange(-(-count // whole) * whole, dtype=jnp.uint32)
    bits = fusion_barrier(
        jnp.bitwise_xor(*_threefry(fusion_barrier(jax.random.key_data(key)), counters))
    )
    fraction = lax.bitcast_convert_type(bits >> 9 | np.float32(1).view(np.uint32), jnp.float32) - 1
    low = np.nextafter(np.float32(-1), np.float32(0))
    inside = jnp.maximum(low, fraction * (1 - low) + low)
    return fusion_barrier(np.float32(2**0.5) * lax.erf_inv(inside))[:count].reshape(shape)
