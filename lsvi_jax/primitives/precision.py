"""Float64 around our own code, whatever the caller's JAX settings and without changing them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from lsvi_jax.backends.internals import is_tracer, user_context
from lsvi_jax.primitives.pytrees import pytree, static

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


def unshared(tree: Any) -> Any:
    """Return NumPy arrays that the caller can reach as new objects over the same memory.

    JAX remembers its conversion of an array by identity, whatever the float64 setting. One that
    a jit without float64 has closed over would stay float32 with it, and the other way round.
    """
    return jax.tree.map(lambda x: x.view() if isinstance(x, np.ndarray) else x, tree)


def is_traced(tree: Any) -> bool:
    return any(is_tracer(leaf) for leaf in jax.tree.leaves(tree))


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` with float64 enabled, under the caller's jit and vmap in any order.

    A vmap applied to traced code would re-create its operations outside the scope, in float32.
    So the caller's vmap is answered by one inside the scope. There is no derivative.
    """

    @jax.custom_batching.custom_vmap
    def scoped(*arguments: Any) -> Any:
        with float64_scope():
            return function(*arguments)

    @scoped.def_vmap
    def _(size: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        result = in_float64(jax.vmap(function, axes, axis_size=size))(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    return scoped


def narrowed(tree: Any) -> Any:
    """Return `tree` with float32 in the place of float64."""
    leaves = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.float64 else x, leaves)


@pytree
class _Bits:
    halves: UInt32[Array, "... 2"]
    dtype: np.dtype = static()


def packed(tree: Any) -> Any:
    """Turn 64-bit arrays into raw bits, to cross code without float64, which would round them."""

    def pack(x: Any) -> Any:
        if getattr(x, "dtype", None) not in (np.float64, np.int64, np.uint64):
            return x
        if isinstance(x, jax.Array):
            return _Bits(lax.bitcast_convert_type(x, jnp.uint32), x.dtype)
        return _Bits(np.ascontiguousarray(x[..., None]).view(np.uint32), x.dtype)  # pyright: ignore[reportArgumentType]

    return jax.tree.map(pack, tree)


def is_packed(tree: Any) -> bool:
    return jax.tree.structure(tree) != jax.tree.structure(tree, lambda x: isinstance(x, _Bits))


def unpacked(tree: Any, *, on_host: bool = False) -> Any:
    """Undo `packed`. Needs float64 enabled, unless it is done `on_host` by NumPy."""

    def unpack(x: Any) -> Any:
        if not isinstance(x, _Bits):
            return x
        if on_host:
            return np.ascontiguousarray(x.halves).view(x.dtype)[..., 0]
        return lax.bitcast_convert_type(x.halves, x.dtype)

    return jax.tree.map(unpack, tree, is_leaf=lambda x: isinstance(x, _Bits))


def namespace(*arrays: Any) -> Any:
    """Return `jax.numpy` if any of the arrays is JAX's, and else `numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np
