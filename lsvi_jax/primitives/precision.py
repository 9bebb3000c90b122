"""Float64 around our own code, whatever the caller's JAX settings and without changing them."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, UInt32

from lsvi_jax.backends.internals import is_tracer, user_context
from lsvi_jax.primitives.pytrees import pytree, static

T = TypeVar("T")
_inside = user_context(False)  # which jit's cache sees


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """Enable float64 in this thread, and pin the other settings that our results depend on."""
    with (
        _inside(True),
        jax.enable_x64(True),
        jax.threefry_partitionable(True),
        jax.default_prng_impl("threefry2x32"),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def in_scope() -> bool:
    """Say whether the library's own loop is the caller."""
    return _inside.value


def as_numpy(array: np.ndarray | Array | None) -> np.ndarray:
    """Tell a type checker that there is an array, and that it is not traced."""
    return cast(np.ndarray, array)


def as_jax(array: np.ndarray | Array | None) -> Array:
    """Tell a type checker that there is an array, which compiled code will get as JAX's."""
    return cast(Array, array)


def unshared(tree: T) -> T:
    """Return NumPy arrays that the caller can reach as new objects over the same memory.

    JAX remembers its conversion of an array by identity, whatever the float64 setting. One that
    a jit without float64 has closed over would stay float32 with it, and the other way round.
    """
    return jax.tree.map(lambda x: x.view() if isinstance(x, np.ndarray) else x, tree)


def is_traced(tree: PyTree) -> bool:
    return any(is_tracer(leaf) for leaf in jax.tree.leaves(tree))


def namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any of the arrays is JAX's, and else `numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def in_float64(function: Callable[..., T]) -> Callable[..., T]:
    """Run `function` with float64 enabled, under the caller's jit and vmap in any order.

    A vmap applied to traced code would re-create its operations outside the scope, in float32.
    So the caller's vmap is answered by one inside the scope. There is no derivative.
    """

    @jax.custom_batching.custom_vmap
    def scoped(*arguments: PyTree) -> T:
        with float64_scope():
            return function(*arguments)

    @scoped.def_vmap
    def _(size: int, batched: list[PyTree], *arguments: PyTree) -> tuple[T, PyTree]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        result = in_float64(jax.vmap(function, axes, axis_size=size))(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    return scoped


def narrowed(tree: T) -> T:
    """Return `tree` with float32 in the place of float64."""
    leaves = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.float64 else x, leaves)


@pytree
class _Bits:
    halves: UInt32[Array, "... 2"]
    dtype: np.dtype = static()


def packed(tree: PyTree) -> PyTree:
    """Turn 64-bit arrays into raw bits, to cross code without float64, which would round them."""

    def pack(x: Any) -> Any:
        if getattr(x, "dtype", None) not in (np.float64, np.int64, np.uint64):
            return x
        if isinstance(x, jax.Array):
            return _Bits(lax.bitcast_convert_type(x, jnp.uint32), x.dtype)
        return _Bits(np.ascontiguousarray(x[..., None]).view(np.uint32), x.dtype)  # pyright: ignore[reportArgumentType]

    return jax.tree.map(pack, tree)


def is_packed(tree: PyTree) -> bool:
    return jax.tree.structure(tree) != jax.tree.structure(tree, lambda x: isinstance(x, _Bits))


def unpacked(tree: PyTree, *, on_host: bool = False) -> PyTree:
    """Undo `packed`. Needs float64 enabled, unless it is done `on_host` by NumPy."""

    def unpack(x: Any) -> Any:
        if not isinstance(x, _Bits):
            return x
        if on_host:
            return np.ascontiguousarray(x.halves).view(x.dtype)[..., 0]
        return lax.bitcast_convert_type(x.halves, x.dtype)

    return jax.tree.map(unpack, tree, is_leaf=lambda x: isinstance(x, _Bits))


@functools.lru_cache(maxsize=256)
def on_bits(
    function: Callable[..., PyTree], *fixed: Hashable, no_derivative: str
) -> Callable[..., PyTree]:
    """Compile `function(*fixed, *arguments)` in float64, for a caller that has float64 off.

    The arguments may be `packed`, and so is any result that `function` has not `narrowed`. Bits
    would have the derivative 0, so asking for one raises the message `no_derivative`.
    """
    wide = jax.custom_jvp(in_float64(lambda *given: packed(function(*fixed, *unpacked(given)))))

    @wide.defjvp
    def _(primals: PyTree, tangents: PyTree) -> NoReturn:
        raise TypeError(no_derivative)

    return jax.jit(wide)
