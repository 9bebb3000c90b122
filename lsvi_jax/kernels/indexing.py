"""Scalar indexing for the inner loops, without the scatters that `single_kernel` refuses."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array


def _window(array: Array, index: tuple[Any, ...]) -> tuple[list[Any], list[int], list[int]]:
    """Return the corner of array[index], and its shape with and without the indexed axes."""
    corner, sizes, shape = [], [], []
    for size, i in itertools.zip_longest(array.shape, index):
        if i is None or isinstance(i, slice):
            span = range(size)[i or slice(None)]
            i, size = span.start, len(span)
            shape.append(size)
        else:
            i, size = 0 if size == 1 else i, 1
        corner.append(np.int32(i) if isinstance(i, int) else lax.convert_element_type(i, np.int32))
        sizes.append(size)
    return corner, sizes, shape


def take(array: Array, *index: Any) -> Array:
    """Return array[index] for scalar indices and fixed slices; None keeps an axis whole.

    An axis of length one answers every index, so a stationary table needs no copy for each step.
    """
    corner, sizes, shape = _window(array, index)
    return lax.reshape(lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False), shape)


def gather(array: Array, indices: Array) -> Array:
    """Return array[indices], for indices known to be in range."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(array: Array, value: Any, *index: Any) -> Array:
    """Return `array` with array[index] replaced, indexed as in `take`."""
    corner, sizes, _ = _window(array, index)
    block = jnp.asarray(value, array.dtype).reshape(sizes)
    return lax.dynamic_update_slice(array, block, corner, allow_negative_indices=False)


def add(array: Array, value: Any, *index: Any) -> Array:
    """Return `array` with `value` added to array[index]."""
    return put(array, take(array, *index) + value, *index)
