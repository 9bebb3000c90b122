"""Control over how JAX compiles our loops, without changing any of the caller's settings."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """Enable float64 in this thread, and pin the other settings that our results depend on."""
    with (
        jax.enable_x64(True),
        jax.threefry_partitionable(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def unshared(tree: Any) -> Any:
    """Return NumPy arrays that the caller can reach as new objects over the same memory.

    JAX remembers its conversion of an array by identity, whatever the float64 setting. One that
    a jit without float64 has closed over would stay float32 with it, and the other way round.
    """
    return jax.tree.map(lambda x: x.view() if isinstance(x, np.ndarray) else x, tree)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def vmap_axes(batched: Any) -> Any:
    """Turn the flags that a `custom_vmap` rule is given into `vmap`'s `in_axes`."""
    return jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))


_opaque = jax.jit(jax.lax.optimization_barrier)


@jax.custom_batching.custom_vmap
def barrier(values: Any) -> Any:
    """Have `values` computed once and stored, not fused into each of their readers."""
    if jax.default_backend() != "cpu":
        return jax.lax.optimization_barrier(values)
    # JAX 0.10 drops a plain barrier before it fuses, but not one inside a call that stays a call.
    return set_xla_metadata(_opaque(values), inlineable="false")


@barrier.def_vmap
def _(size: int, batched: list[Any], values: Any) -> tuple[Any, Any]:
    return barrier(values), batched[0]


def single_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have XLA's CPU backend compile a loop, `function(turns, *arguments)`, as one native function.

    Otherwise each operation is dispatched on its own, which costs more than a small model's
    arithmetic. `function` must not scatter, sort, multiply two matrices or call LAPACK, and the
    result must not be put under vmap or grad. From JAX 0.12.2, a loop is left as it is if two of
    its operations on arrays of 256 KiB or more could run at the same time.
    """

    @jax.jit
    def kernel(turns: jax.Array, *arguments: Any) -> Any:
        # XLA aborts on an unused argument (JAX 0.10 and 0.11), so add a zero that reads them all.
        reads = [(x[(0,) * x.ndim] == 0).astype(turns.dtype) for x in jax.tree.leaves(arguments)]
        turns += sum(reads) // (len(reads) + 1)
        # Without the barrier an unchanged argument skips the call, and would misplace the tags.
        return jax.lax.optimization_barrier(function(turns, *arguments))

    def call(turns: jax.Array, *arguments: Any) -> Any:
        # The attributes land on the call that produced the tagged values.
        tags = {"xla_cpu_small_call": "true", "inlineable": "false"}
        return set_xla_metadata(kernel(turns, *arguments), **tags)

    return call


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` with float64 enabled, under the caller's jit and vmap in any order.

    A vmap applied to traced code would re-create its operations outside the scope, in float32.
    So vmap is answered here, by a loop inside the scope. There is no derivative.
    """

    @jax.custom_batching.custom_vmap
    def scoped(*arguments: Any) -> Any:
        with float64_scope():
            return function(*arguments)

    @scoped.def_vmap
    def _(size: int, batched: list[Any], *arguments: Any) -> tuple[Any, Any]:
        flags = jax.tree.leaves(batched)

        def loop(*arguments: Any) -> Any:
            leaves, tree = jax.tree.flatten(arguments)

            def one(i: jax.Array) -> Any:
                chosen = [x[i] if flag else x for x, flag in zip(leaves, flags, strict=True)]
                return function(*jax.tree.unflatten(tree, chosen))

            return jax.lax.map(one, jax.numpy.arange(size))

        result = in_float64(loop)(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    return scoped
