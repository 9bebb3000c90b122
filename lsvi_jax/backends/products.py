"""Products and reductions for a CPU, written so that every JAX version vectorises them.

XLA's own matrix-vector product copies a slice out before reading it, and in JAX 0.12.2 it is
scalar code past 16 terms. Unrolled sums of whole rows have neither fault.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from lsvi_jax.backends.xla import fusion_barrier
from lsvi_jax.primitives.indexing import take

# Past these lengths, unrolling costs more in compile time than it saves.
UNROLL, FOLD = 16, 32
_LANES = 8  # float64 numbers in the widest vector
_SCALAR_ROW = 40  # a row this short is summed faster number by number


def add_up(terms: list[Array]) -> Array:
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
        partial = fusion_barrier(add_up([part(i * size, size) for i in range(parts)]))
        terms, done = [_contract(None, partial, (), axis)], parts * size
    return add_up(terms + [lax.squeeze(part(i, 1), (axis,)) for i in range(done, count)])


def _product(weights: Array, stack: Array, index: tuple[Array, ...], axis: int = 0) -> Array:
    # Unless they are stored, XLA computes the weights, and the result, again for each reader.
    return fusion_barrier(_contract(fusion_barrier(weights), stack, index, axis))


def vecmat(weights: Array, rows: Array, *index: Any) -> Array:
    flat = rows.reshape(*rows.shape[: len(index) + 1], -1)
    return _product(weights, flat, index).reshape(rows.shape[len(index) + 1 :])


def project(weights: Array, rows: Array, *index: Any) -> Array:
    return vecmat(weights.astype(rows.dtype), rows, *index)


def project_once(weights: Array, rows: Array, *index: Any) -> Array:
    """Left to fuse with its reader, whose square roots then overlap the wait for the rows."""
    return _contract(fusion_barrier(weights.astype(rows.dtype)), rows, index, 0)


def narrow(x: Array) -> Array:
    # LLVM fills only half of each vector in a float32 loop that reads one float64.
    return fusion_barrier(x.astype(jnp.float32))


def matvec(matrices: Array, vector: Array, *index: Any) -> Array:
    return _product(vector.astype(matrices.dtype), matrices, index, 1)


def inner(left: Array, right: Array) -> Array:
    if len(left) > UNROLL:
        return matvec(left[None], right)[0]
    terms = [a * b for a, b in zip(left, right, strict=True)]
    while len(terms) > 1:  # in pairs, as what follows has to wait for the result
        terms = [add_up(terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return fusion_barrier(terms[0])


def rows_of(x: Array) -> list[Array]:
    return [lax.index_in_dim(x, i, keepdims=False) for i in range(len(x))]


def _fold(step: Callable[[Array, Array], Array], whole: Callable[..., Array], x: Array) -> Array:
    # XLA vectorises an unrolled reduction over the leading axis far better than a real one.
    return whole(x, axis=0) if len(x) > FOLD else functools.reduce(step, rows_of(x))


def largest(x: Array) -> Array:
    return _fold(jnp.maximum, jnp.max, x)


def total(x: Array) -> Array:
    return _fold(jnp.add, functools.partial(jnp.sum, dtype=x.dtype), x)
