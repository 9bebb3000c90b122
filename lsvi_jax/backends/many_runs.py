"""Forms for runs that lie side by side: all steps at once, and masks in the place of indices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from lsvi_jax.backends.draws import together
from lsvi_jax.backends.hardware import cache_bytes
from lsvi_jax.backends.products import UNROLL, add_up, rows_of
from lsvi_jax.backends.xla import fusion_barrier
from lsvi_jax.kernels import policy, ridge
from lsvi_jax.kernels.policy import WORD, Greedy
from lsvi_jax.kernels.units import least_tying
from lsvi_jax.primitives import indexing, products
from lsvi_jax.primitives.indexing import take
from lsvi_jax.primitives.products import FeatureTable, dot, project
from lsvi_jax.primitives.replaceable import as_written

_FEW = 8  # a sum of this many terms is written out
_MASKED = 64  # a step's rows this few are quicker to pass over than to index run by run


def add_each(table: Array, values: Array, *index: Array) -> Array:
    """The indexed axes become one, so that each run's write has one index to move into range."""
    steps, rest = len(table), table.shape[1 + len(index) :]
    flat, rows = jnp.int32(0), table.reshape(steps, -1, *rest)
    for size, i in zip(table.shape[1:], index, strict=False):
        flat = flat * size + i.astype(jnp.int32)
    if not rest or table.size // steps > _MASKED:
        flat += jnp.arange(len(values), dtype=jnp.int32) % steps * rows.shape[1]
        places, values = rows.reshape(-1, *rest).at[flat], values.astype(table.dtype)
        return places.add(values, mode="clip", wrap_negative_indices=False).reshape(table.shape)
    flat, values = fusion_barrier((flat, values))
    hit = flat[:, None] == jnp.arange(rows.shape[1], dtype=jnp.int32)
    change = jnp.where(hit.reshape(*hit.shape, *(1,) * len(rest)), values[:, None], 0)
    if steps < len(values):
        change = change.sum(axis=0, dtype=table.dtype)
    return table + change.reshape(table.shape)


def expected(weights: Array, successors: Array | None, step: Array, values: Array) -> Array:
    """Each slot reads whole vectors of runs. Many slots go in groups, which compile quicker."""
    if successors is None:
        return as_written(products.expected)(weights, successors, step, values)
    slots, values = weights.shape[1], fusion_barrier(values)
    size = -(-slots // (groups := -(-slots // UNROLL)))

    def term(b: Array | int) -> Array:
        reached = indexing.gather(values, take(successors, step, b).astype(np.uint32))
        return take(weights, step, b).astype(values.dtype) * reached

    def add_group(g: Array, sofar: Array) -> Array:
        group = [g * size + i for i in range(size)]
        return sofar + add_up([jnp.where(b < slots, term(b), 0) for b in group])

    if groups == 1:
        return functools.reduce(jnp.add, map(term, range(slots)))
    zeros = jnp.zeros(weights.shape[2:], values.dtype)
    return lax.fori_loop(jnp.int32(0), jnp.int32(groups), add_group, zeros)


def shrink_variances(table: Array, gains: Array, features: FeatureTable) -> Array:
    """Under vmap, one matrix product serves all steps of all runs, in blocks that fit the cache."""
    if len(features.columns) > 1 or len(table) < len(gains):
        return as_written(ridge.shrink_variances)(table, gains, features)
    blocks = table.shape[1] // features.block

    def shrink(table: Array, gains: Array, columns: Array) -> Array:
        most = max(1, cache_bytes() // (2 * table.dtype.itemsize * len(table) * features.block))
        joined = max(n for n in range(1, most + 1) if blocks % n == 0)

        def one_block(b: Array, table: Array) -> Array:
            size = joined * features.block
            at = {"start_index": b * size, "axis": 1, "allow_negative_indices": False}
            block = functools.partial(lax.dynamic_slice_in_dim, slice_size=size, **at)
            shrunk = block(table) - dot(gains, block(columns)) ** 2
            return lax.dynamic_update_slice_in_dim(table, shrunk, **at)

        return lax.fori_loop(jnp.int32(0), jnp.int32(blocks // joined), one_block, table)

    def over_runs(runs: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
        table, gains, columns = arrays
        if list(batched) != [True, True, False]:
            return jax.vmap(shrink, [0 if x else None for x in batched])(*arrays), True
        # More runs are only more rows. vmap itself would turn the update into a scatter.
        rows, gains = (x.reshape(-1, x.shape[2]) for x in (table, gains))
        return shrink(rows, gains, columns).reshape(table.shape), True

    function = jax.custom_batching.custom_vmap(shrink)
    function.def_vmap(over_runs)
    return function(table, gains, fusion_barrier(features.exact_columns())[0])


def table_variances(root: Array, columns: Array) -> Array:
    def add_row(sofar: Array, row: Array) -> tuple[Array, None]:
        return sofar + project(row, columns) ** 2, None

    return lax.scan(add_row, jnp.zeros_like(columns[0]), root.astype(columns.dtype))[0]


def greedy(q: Array, tolerance: Array) -> Greedy:
    """V and the best actions leave in one word, so that a GPU reads a long Q only once."""
    if not _FEW < len(q) <= WORD:
        return as_written(policy.greedy)(q, tolerance)
    values = functools.reduce(jnp.maximum, rows := rows_of(q))
    least = least_tying(values, tolerance)
    bits = (jnp.where(row >= least, np.uint32(1 << a), np.uint32(0)) for a, row in enumerate(rows))
    halves = lax.bitcast_convert_type(values, jnp.uint32), functools.reduce(jnp.bitwise_or, bits)
    high, best = together(*halves, fusion_barrier)
    return Greedy(q, lax.bitcast_convert_type(high, values.dtype), best)


def project_written_out(weights: Array, rows: Array, *index: Array) -> Array:
    """A short sum fuses into its reader, where a matrix product would be stored and read again."""
    if len(weights) > UNROLL or rows.shape[-1] <= 2 * UNROLL:
        return as_written(project)(weights, rows, *index)
    weights = fusion_barrier(weights.astype(rows.dtype))
    if len(weights) <= _FEW:
        return add_up([weight * take(rows, *index, i) for i, weight in enumerate(rows_of(weights))])
    # Of more weights, each slice would be a kernel of its own, so the product is sliced instead.
    return add_up(rows_of(weights[:, None] * take(rows, *index)))
