"""Products and reductions for the inner loops, written so that every JAX version vectorises them.

XLA's own matrix-vector product copies a slice out before reading it, and in JAX 0.12.2 it is
scalar code past 16 terms. Unrolled sums of whole rows have neither fault. They have no reverse
derivative, so the public kernels use `dot`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lsvi_jax.kernels.compilation import barrier, vmap_axes
from lsvi_jax.kernels.indexing import gather, take

# Past this length, unrolling costs more in compile time than it saves.
UNROLL = 16
_LANES = 8  # float64 numbers in the widest vector
_SCALAR_ROW = 40  # a row this short is summed faster number by number


def dot(left: Any, right: Any) -> Array:
    """Return the matrix product, never in TF32."""
    return jnp.matmul(left, right, precision="highest")


def _add_up(terms: list[Array]) -> Array:
    # Several chains, which the processor works on at once.
    chains = [functools.reduce(lax.add, terms[i::2]) for i in range(min(2, len(terms)))]
    return functools.reduce(lax.add, chains)


def _contract(weights: Array | None, stack: Array, index: tuple[Array, ...], axis: int) -> Array:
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
        partial = _add_up([part(i * size, size) for i in range(parts)])
        partial = barrier(partial)
        terms, done = [_contract(None, partial, (), axis)], parts * size
    return _add_up(terms + [lax.squeeze(part(i, 1), (axis,)) for i in range(done, count)])


def _product(weights: Array, stack: Array, index: tuple[Array, ...], axis: int = 0) -> Array:
    # Without the barriers XLA computes the weights, and the result, again for each reader.
    product = _contract(barrier(weights), stack, index, axis)
    return barrier(product)


_combine = jax.custom_batching.custom_vmap(lambda *arguments: _product(*arguments))


@_combine.def_vmap
def _combine_together(size: int, batched: list[Any], *arguments: Any) -> tuple[Array, bool]:
    weights, stack, index = arguments
    if not any(jax.tree.leaves(batched[1:])):  # rows that all runs share make one matrix product
        return dot(weights, take(stack, *index).astype(weights.dtype)), True

    def one(weights: Array, stack: Array, index: tuple[Array, ...]) -> Array:
        if any(batched[2]):  # one gather, not one for each term
            stack, index = take(stack, *index), ()
        return _product(weights, stack, index)

    return jax.vmap(one, vmap_axes(batched))(*arguments), True


def combine(weights: Array, rows: Array, *index: Any, dtype: Any = None) -> Array:
    """Return Σ_i weights[i] · rows[*index, i], by default in the rows' dtype."""
    flat = rows.reshape(*rows.shape[: len(index) + 1], -1)
    product = _combine(weights.astype(dtype or rows.dtype), flat, index)
    return product.reshape(rows.shape[len(index) + 1 :])


def matvec(matrices: Array, vector: Array, *index: Any) -> Array:
    """Return matrices[index] · vector, in the matrices' dtype."""
    return _product(vector.astype(matrices.dtype), matrices, index, 1)


def inner(left: Array, right: Array) -> Array:
    """Return the inner product of two vectors."""
    if len(left) > UNROLL:
        return matvec(left[None], right)[0]
    terms = [a * b for a, b in zip(left, right, strict=True)]
    while len(terms) > 1:  # in pairs, as what follows has to wait for the result
        terms = [_add_up(terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return barrier(terms[0])


def _fold(step: Callable[[Array, Array], Array], whole: Callable[..., Array], x: Array) -> Array:
    # XLA vectorises an unrolled reduction over the leading axis far better than a real one.
    if len(x) > UNROLL:
        return whole(x, axis=0)
    return functools.reduce(step, [x[i] for i in range(len(x))])


def largest(x: Array) -> Array:
    """Return the maximum over the first axis. A NaN wins."""
    return _fold(jnp.maximum, jnp.max, x)


def total(x: Array) -> Array:
    """Return the sum over the first axis."""
    return _fold(jnp.add, jnp.sum, x)


def expected(weights: Array, successors: Array | None, step: Array, values: Array) -> Array:
    """Return Σ_b weights[step, b] · values[successors[step, b]]; with none, slot b is state b."""
    if successors is None:
        return combine(values, weights, step, dtype=values.dtype)
    return total(take(weights, step).astype(values.dtype) * gather(values, take(successors, step)))
