"""Indexing and products for the inner loops.

These use only operations that `compilation.single_kernel` accepts, and never TF32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

# Past this length, unrolling costs more in compile time than it saves.
UNROLL = 16


def _corner(array: Array, index: tuple[Any, ...]) -> list[Array]:
    index = index + (None,) * (array.ndim - len(index))
    return [
        jnp.asarray(0 if i is None or size == 1 else i, jnp.int32)
        for i, size in zip(index, array.shape, strict=True)
    ]


def _window(array: Array, index: tuple[Any, ...]) -> tuple[list[int], list[int]]:
    """Return the shape of array[index] with and without the indexed axes."""
    whole = [axis >= len(index) or index[axis] is None for axis in range(array.ndim)]
    pairs = list(zip(array.shape, whole, strict=True))
    return [size if keep else 1 for size, keep in pairs], [size for size, keep in pairs if keep]


def take(array: Array, *index: Any) -> Array:
    """Return array[index] for scalar indices; None keeps an axis whole.

    An axis of length one answers every index, so a stationary table needs no copy for each step.
    """
    sizes, shape = _window(array, index)
    corner = _corner(array, index)
    return lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False).reshape(shape)


def fetch(array: Array, step: Array) -> Array:
    """Return array[step] for use in a product, which needs it copied out.

    Copied flat it moves at full vector width; row by row, a short row is moved number by number.
    """
    if len(array) == 1:
        return array[0]
    flat = take(array.reshape(len(array), -1), step)
    return lax.optimization_barrier(flat).reshape(array.shape[1:])


def put(array: Array, value: Any, *index: Any) -> Array:
    """Return `array` with array[index] replaced, indexed as in `take`."""
    block = jnp.asarray(value, array.dtype).reshape(_window(array, index)[0])
    corner = _corner(array, index)
    return lax.dynamic_update_slice(array, block, corner, allow_negative_indices=False)


def add(array: Array, value: Any, *index: Any) -> Array:
    """Return `array` with `value` added to array[index]."""
    return put(array, take(array, *index) + value, *index)


def combine(weights: Array, rows: Array) -> Array:
    """Return Σ_i weights[i] · rows[i], in the rows' dtype."""
    flat = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    return jnp.matmul(weights.astype(rows.dtype), flat, precision="highest").reshape(rows.shape[1:])


def matvec(matrix: Array, vector: Array) -> Array:
    """Return matrix · vector, in the matrix's dtype."""
    return jnp.matmul(matrix, vector.astype(matrix.dtype), precision="highest")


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


def expected(weights: Array, successors: Array | None, values: Array) -> Array:
    """Return Σ_b weights[b] · values[successors[b]]. No successors means that slot b is state b."""
    if successors is None:
        return combine(values, weights.astype(values.dtype))
    reached = values.at[successors].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return total(weights.astype(values.dtype) * reached)
