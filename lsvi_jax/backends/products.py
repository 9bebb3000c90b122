"""Products and reductions for a CPU, written so that every JAX version vectorises them.

XLA's own matrix-vector product copies a slice out before reading it, and in JAX 0.12.2 it is
scalar code past 16 terms. Unrolled sums of whole rows have neither fault.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from lsvi_jax.backends.xla import after, fusion_barrier
from lsvi_jax.blocks import regression
from lsvi_jax.blocks.regression import Pairs, Points
from lsvi_jax.kernels.ridge import RootUpdate, add_outer
from lsvi_jax.primitives.indexing import Index, take
from lsvi_jax.primitives.products import FeatureTable
from lsvi_jax.primitives.replaceable import as_written

# Past these lengths, unrolling costs more in compile time than it saves.
UNROLL, FOLD = 16, 32
_LANES = 8  # float64 numbers in the widest vector
_SCALAR_ROW = 40  # a row this short is summed faster number by number
Merge = Callable[[Array, Array], Array]


def add_up(terms: list[Array]) -> Array:
    # Several chains, which the processor works on at once.
    chains = [functools.reduce(lax.add, terms[i::2]) for i in range(min(2, len(terms)))]
    return functools.reduce(lax.add, chains)


def _contract(weights: Array | None, stack: Array, index: tuple[Index, ...], axis: int) -> Array:
    """Sum the matrix stack[index] along an axis, a few long slices in each vectorised loop."""

    def part(start: int, size: int) -> Array:
        # Each term slices the stack itself: XLA copies out a slice that has many readers.
        block = take(stack, *index, *(None,) * axis, slice(start, start + size))
        if weights is None:
            return block
        factors = lax.slice_in_dim(weights, start, start + size)
        return lax.mul(
            lax.broadcast_in_dim(factors, block.shape, (axis,)), block.astype(factors.dtype)
        )

    count, terms, done = stack.shape[len(index) + axis], [], 0
    if count > (_SCALAR_ROW if axis else UNROLL):
        most = min(UNROLL, count // _LANES) if axis else UNROLL
        parts = min(range(most // 2 + 1, most + 1), key=lambda n: (count % n, -n))
        size = count // parts
        partial = fusion_barrier(add_up([part(i * size, size) for i in range(parts)]))
        terms, done = [_contract(None, partial, (), axis)], parts * size
    return add_up(terms + [lax.squeeze(part(i, 1), (axis,)) for i in range(done, count)])


def _product(weights: Array, stack: Array, index: tuple[Index, ...], axis: int = 0) -> Array:
    # Unless they are stored, XLA computes the weights, and the result, again for each reader.
    return fusion_barrier(_contract(fusion_barrier(weights), stack, index, axis))


def vecmat(weights: Array, rows: Array, *index: Index) -> Array:
    flat = rows.reshape(*rows.shape[: len(index) + 1], -1)
    return _product(weights, flat, index).reshape(rows.shape[len(index) + 1 :])


def project(weights: Array, rows: Array, *index: Index) -> Array:
    return vecmat(weights.astype(rows.dtype), rows, *index)


def predict(features: FeatureTable, weights: Array, h: Index) -> Array:
    """Left to fuse with its reader, whose square roots then overlap the wait for the rows."""
    return _contract(fusion_barrier(weights.astype(jnp.float32)), features.columns, (h,), 0)


def tabulate(q: Callable[[Points], PyTree], pairs: Pairs) -> PyTree:
    """An elementwise Q is one long loop over the pairs, however short the table's rows are."""
    if not isinstance(q, regression.Elementwise):
        return fusion_barrier(as_written(regression.tabulate)(q, pairs))
    return jax.tree.map(
        lambda row: pairs.table(fusion_barrier(row.astype(jnp.float32))), q(pairs.points)
    )


def update_roots(roots: Array, phi: Array) -> RootUpdate:
    """All steps at once, so that their square roots and divisions share vectors."""
    whitened = jax.vmap(matvec)(roots, phi)
    leverages = jax.vmap(inner)(whitened, whitened)
    length = fusion_barrier(jnp.sqrt(1 + leverages))
    shrink, step = (fusion_barrier(x)[:, None] for x in (1 / length, -1 / (1 + length)))
    gains = jax.vmap(vecmat)(whitened * shrink, roots)
    roots = add_outer(roots, fusion_barrier(whitened * step), gains)
    return RootUpdate(roots, after(roots, gains), leverages)


def shrink_variances(
    table: Array, gains: Array, features: FeatureTable, *, in_blocks: bool
) -> Array:
    """`in_blocks`, each block of features serves every step while it is in cache."""
    gains, size = fusion_barrier(gains), features.block

    def shrunk(table: Array, block: Callable[[Array], Array]) -> Array:
        parts = {"columns": block(features.columns), "remainders": block(features.remainders)}
        columns = fusion_barrier(dataclasses.replace(features, **parts).exact_columns())
        if in_blocks and gains.shape[1] > FOLD:
            steps = jnp.arange(len(gains), dtype=jnp.int32)
            drops = lax.map(lambda h: vecmat(take(gains, h), columns, h), steps) ** 2
        else:
            pairs = zip(rows_of(gains.T), rows_of(columns.swapaxes(0, 1)), strict=True)
            drops = add_up([gain[:, None] * row for gain, row in pairs]) ** 2
        return block(table) - (drops if len(drops) == len(table) else total(fusion_barrier(drops)))

    def one_block(b: Array, table: Array) -> Array:
        at = {"start_index": b * size, "axis": -1, "allow_negative_indices": False}
        block = functools.partial(lax.dynamic_slice_in_dim, slice_size=size, **at)
        return lax.dynamic_update_slice_in_dim(table, shrunk(table, block), **at)

    if not in_blocks:
        return shrunk(table, lambda whole: whole)
    return lax.fori_loop(jnp.int32(0), jnp.int32(table.shape[1] // size), one_block, table)


def narrow(x: Array) -> Array:
    # LLVM fills only half of each vector in a float32 loop that reads one float64.
    return fusion_barrier(x.astype(jnp.float32))


def matvec(matrices: Array, vector: Array, *index: Index) -> Array:
    return _product(vector.astype(matrices.dtype), matrices, index, 1)


def inner(left: Array, right: Array) -> Array:
    if len(left) > UNROLL:
        return matvec(left[None], right)[0]
    terms = [a * b for a, b in zip(left, right, strict=True)]
    while len(terms) > 1:  # in pairs, as what follows has to wait for the result
        terms = [add_up(terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return fusion_barrier(terms[0])


def rows_of(x: Array, axis: int = 0) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def fold(step: Merge, x: Array, axis: int, barrier: Callable[[Array], Array]) -> Array:
    """Reduce along an axis by writing out the terms: slices of it, or of a long one, blocks."""
    length = x.shape[axis]
    if length <= FOLD:
        return barrier(functools.reduce(step, rows_of(x, axis)))
    size = -(-length // UNROLL)
    blocks = [
        lax.slice_in_dim(x, i, min(i + size, length), 1, axis) for i in range(0, length, size)
    ]
    rest = [fold(step, blocks.pop(), axis, barrier)] if length % size else []
    whole = fold(step, barrier(functools.reduce(step, blocks)), axis, barrier)
    return functools.reduce(step, rest, whole)


def _reduced(step: Merge, whole: Callable[..., Array], x: Array) -> Array:
    # XLA vectorises an unrolled reduction over the leading axis far better than a real one.
    if 0 < len(x) <= FOLD:
        return functools.reduce(step, rows_of(x))
    return fold(step, x, 0, fusion_barrier) if len(x) and x.ndim > 1 else whole(x, axis=0)


def largest(x: Array) -> Array:
    return _reduced(jnp.maximum, jnp.max, x)


def total(x: Array) -> Array:
    return _reduced(jnp.add, functools.partial(jnp.sum, dtype=x.dtype), x)
