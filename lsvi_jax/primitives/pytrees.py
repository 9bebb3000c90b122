"""Frozen dataclasses that JAX can see through, and small tools for trees of arrays."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar, cast, dataclass_transform

import jax
import numpy as np
from jaxtyping import Array, PyTree, Real

Scalar = float | Real[Array, ""]  # a number, which may be traced
T = TypeVar("T")
_BLOCK_BYTES = 2**22


def static(**options: Any) -> Any:
    """Declare a field that shapes the code, such as a count or a choice of method.

    It stays a Python value, and changing it compiles again. `options` are `dataclasses.field`'s.
    """
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def nbytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def signature(tree: PyTree) -> tuple[Any, Hashable]:
    """Return what a compilation depends on."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((x.shape, x.dtype) for x in leaves)


def by_path(
    tree: PyTree, separator: str = ".", is_leaf: Callable[[Any], bool] | None = None
) -> dict[str, Any]:
    """Return the leaves under names such as "agent.visits"."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    return {jax.tree_util.keystr(path, simple=True, separator=separator): x for path, x in leaves}


def is_key(x: PyTree) -> bool:
    return hasattr(x, "dtype") and jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)


def key_words(x: Array) -> Array:
    """Return a random key's words, and any other array as it is."""
    return jax.random.key_data(x) if is_key(x) else x


def as_key_like(like: Array | jax.ShapeDtypeStruct, words: Array) -> Array:
    """Undo `key_words(like)`."""
    dtype = cast(str, like.dtype)
    return jax.random.wrap_key_data(words, dtype=dtype) if is_key(like) else words


@pytree
class _KeyData:
    words: Array
    impl: str = static()


def without_keys(tree: T) -> T:
    """Replace random keys by their words, which NumPy can hold and stack."""

    def words(x: Any) -> Any:
        return _KeyData(jax.random.key_data(x), str(jax.random.key_impl(x))) if is_key(x) else x

    return jax.tree.map(words, tree)


def with_keys(tree: T) -> T:
    """Undo `without_keys`."""

    def key(x: Any) -> Any:
        return jax.random.wrap_key_data(x.words, impl=x.impl) if isinstance(x, _KeyData) else x

    return jax.tree.map(key, tree, is_leaf=lambda x: isinstance(x, _KeyData))


def stacked(trees: Sequence[T]) -> T:
    """Join equally shaped pytrees of NumPy arrays along a new first axis."""
    return jax.tree.map(lambda *rows: np.stack(rows), *trees)


def in_blocks(function: Callable[[Any], T], stack: Any, pool: Executor) -> T:
    """Return `function(stack)` for NumPy code that treats each row of the leaves alone.

    It runs on blocks of rows, on the pool. Its temporaries then stay in cache, where whole ones
    would each need fresh pages, which cost more than the arithmetic.
    """
    count = len(jax.tree.leaves(stack)[0])
    size = max(1, count * _BLOCK_BYTES // nbytes(stack))

    def block(at: int) -> T:
        return function(jax.tree.map(lambda x: x[at : at + size], stack))

    def store(at: int, found: T) -> None:
        jax.tree.map(lambda x, rows: np.copyto(x[at : at + size], rows), whole, found)

    first = block(0)
    whole = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), first)
    store(0, first)
    list(pool.map(lambda at: store(at, block(at)), range(size, count, size)))
    return whole
