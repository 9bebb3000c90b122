"""Indexing with indices known to be in range, and branching, both cheap under vmap.

An axis of length one answers every index, so a table that is the same at every step, or pooled
over the steps, needs no copy for each.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from lsvi_jax.primitives.precision import is_traced
from lsvi_jax.primitives.replaceable import replaceable

T = TypeVar("T")
Index = ArrayLike | slice | None  # a scalar, a fixed slice, or None to keep an axis whole
_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def check_index(name: str, index: ArrayLike, size: int, *, from_end: bool = False) -> None:
    """Refuse a concrete index that is out of range. JAX would take the nearest that is not."""
    low = -size * from_end
    if not is_traced(index) and np.any((np.asarray(index) < low) | (np.asarray(index) >= size)):
        raise IndexError(f"{name} must be between {low:,} and {size - 1:,}, not {index}")


def _window(array: Array, index: tuple[Any, ...]) -> tuple[list[Any], list[int], list[int]]:
    """Return the corner of array[index], and its shape with and without the indexed axes."""
    corner, sizes, shape = [], [], []
    for size, i in itertools.zip_longest(array.shape, index):
        if i is None or isinstance(i, slice):
            span = range(size)[i or slice(None)]
            i, size = span.start, len(span)
            shape.append(size)
        else:
            if size > 1 and isinstance(i, int | np.integer):
                check_index("a step or a state", i, size)
            i, size = 0 if size == 1 else i, 1
        corner.append(np.int32(i) if isinstance(i, int) else lax.convert_element_type(i, np.int32))
        sizes.append(size)
    return corner, sizes, shape


def take(array: Array, *index: Index) -> Array:
    """Return array[index]."""
    corner, sizes, shape = _window(array, index)
    return lax.reshape(lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False), shape)


def gather(array: Array, indices: Array) -> Array:
    """Return array[indices]."""
    return array.at[indices].get(**_IN_RANGE)


def argmax(x: Array) -> Array:
    """Over the first axis. In the float64 scope, `jnp.argmax` fails under a caller's own jit."""
    return lax.argmax(x, 0, jnp.int32)


def put(array: Array, value: ArrayLike, *index: Index) -> Array:
    """Return `array` with array[index] replaced, indexed as in `take`."""
    corner, sizes, _ = _window(array, index)
    block = jnp.asarray(value, array.dtype).reshape(sizes)
    # Only one may lie on a mesh, if a user's code closes over an array from inside `jax.set_mesh`.
    if len(meshes := {jax.typeof(x).sharding.mesh for x in (array, block)}) > 1:
        whole = jax.NamedSharding(max(meshes, key=lambda mesh: mesh.size), jax.P())
        array, block = jax.reshard((array, block), whole)
    return lax.dynamic_update_slice(array, block, corner, allow_negative_indices=False)


def add(array: Array, value: ArrayLike, *index: Index) -> Array:
    """Return `array` with `value` added to array[index]."""
    return put(array, take(array, *index) + value, *index)


def _by_step(table: Array, index: tuple[Array | None, ...]) -> Any:
    count = next(len(i) for i in index if i is not None)
    steps = np.arange(count, dtype=np.int32) % len(table)
    return jnp.asarray(table).at[steps, *(slice(None) if i is None else i for i in index)]


def take_each(table: Array, *index: Array | None) -> Array:
    """Return table[h, index[0][h], index[1][h], …] for each step h. None keeps an axis whole."""
    return _by_step(table, index).get(**_IN_RANGE)


@replaceable
def add_each(table: Array, values: Array, *index: Array | None) -> Array:
    """Return `table` with values[h] added where `take_each` reads step h."""
    distinct = len(table) == len(values)
    return _by_step(table, index).add(values, unique_indices=distinct, **_IN_RANGE)


@replaceable
def usually_shared(function: Callable[[Array], T], indices: Array) -> T:
    """Return `function(indices)`, for indices of a run's own that as a rule are every run's."""
    return function(indices)


@replaceable
def once_known(values: PyTree, index: ArrayLike) -> ArrayLike:
    """Return `index`. A layout may have whatever is read there wait for `values`."""
    return index


@replaceable
def when(condition: ArrayLike, change: Callable[[T], T], value: T) -> T:
    """Return `change(value)` if `condition` holds, else `value`.

    It is a loop of at most one turn: unlike cond, vmap can skip it when no run needs it.
    """
    first = jnp.asarray(condition), value
    return lax.while_loop(lambda c: c[0], lambda c: (jnp.asarray(False), change(c[1])), first)[1]
