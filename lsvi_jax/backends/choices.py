"""Forms of the policy and of the draws that go action by action, so that they fuse."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, PRNGKeyArray

from lsvi_jax.backends.products import UNROLL, rows_of
from lsvi_jax.backends.xla import stored
from lsvi_jax.kernels import policy, sampling
from lsvi_jax.kernels.policy import WORD, Greedy
from lsvi_jax.kernels.ties import least_tying
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.replaceable import as_written


def capped(q: Array, cap: Array) -> Array:
    return jnp.where(q > cap, cap, q)  # keeps a NaN, as minimum does, but in one instruction


def greedy(q: Array, tolerance: Array) -> Greedy:
    q = stored(q.reshape(-1)).reshape(q.shape)  # one long loop, however short the rows
    if len(q) > WORD:
        return as_written(policy.greedy)(q, tolerance)
    values = stored(functools.reduce(jnp.maximum, rows := rows_of(q)))
    least = least_tying(values, tolerance)
    bits = (jnp.where(row >= least, np.uint32(1 << a), np.uint32(0)) for a, row in enumerate(rows))
    return Greedy(q, values, functools.reduce(jnp.bitwise_or, bits))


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


def padded_uniforms(key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    # Whole vectors hash faster than a remainder, and padding does not change the first draws.
    counters = jnp.arange(-(-count // UNROLL) * UNROLL, dtype=jnp.uint32)
    high, low = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(counters), counters)
    return sampling.unit_interval(high)[:count], sampling.unit_interval(low)[:count]
