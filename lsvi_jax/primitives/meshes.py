"""Let code that is written for one device work on a caller's mesh of several."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from lsvi_jax.backends.internals import is_tracer, mesh_of, varies_over, with_varying
from lsvi_jax.primitives.precision import is_traced

P = ParamSpec("P")
T = TypeVar("T")
Spec = tuple[tuple[str, ...], ...]  # for each axis of a batch, the mesh's axes that it lies along


def on_any_mesh(function: Callable[P, T]) -> Callable[P, T]:
    """Hide from `function` what the types of traced arguments say about devices.

    JAX would ask each gather for its sharding along explicit axes and, under `shard_map`, each loop
    for a carry that varies from the start. The results vary wherever an argument does.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        leaves, structure = jax.tree.flatten((args, kwargs), lambda x: not is_traced(x))
        avals = [jax.typeof(x) for x in leaves if is_tracer(x)]
        mesh, axes = mesh_of(avals), frozenset().union(*map(varies_over, avals))
        if not avals or not (axes or mesh.explicit_axes):
            return function(*args, **kwargs)

        def plain(x: Array) -> Array:
            # A shared value is first cast in earnest, so that its slopes are summed over devices.
            x = jax.lax.pcast(x, tuple(axes - varies_over(jax.typeof(x))), to="varying")
            return with_varying(x, frozenset())

        def hidden(*tracers: Array) -> Any:
            own = map(plain, tracers)
            given = structure.unflatten([next(own) if is_tracer(x) else x for x in leaves])
            found = function(*given[0], **given[1])  # pyright: ignore[reportCallIssue]
            return jax.tree.map(lambda x: with_varying(x, axes), found)

        with jax.sharding.use_abstract_mesh(mesh):
            whole: Any = jax.jit(hidden)
            if mesh.explicit_axes:
                automatic = {"axes": mesh.explicit_axes, "out_sharding": PartitionSpec()}
                whole = jax.sharding.auto_axes(_mapped_afresh(whole), **automatic)
            return whole(*filter(is_tracer, leaves))

    return call


def _mapped_afresh(function: Callable[..., T]) -> Callable[..., T]:
    """Answer the caller's vmap with one that knows no explicit axis.

    Code that was traced away from the mesh, as a simulator's plan may be, cannot follow one.
    """
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def _(size: int, batched: list[bool], *arrays: Array) -> tuple[T, Any]:
        found = _mapped_afresh(jax.vmap(function, [0 if x else None for x in batched]))(*arrays)
        return found, jax.tree.map(lambda _: True, found)

    differentiable = jax.custom_jvp(lambda *arrays: mapped(*arrays))
    differentiable.defjvp(functools.partial(jax.jvp, function))
    return differentiable


def _explicit(avals: Sequence[Any], axes: int) -> Spec:
    """Return how the first axes of some arrays are sharded, as far as their types say."""
    entries = (next(filter(None, (x.sharding.spec[i] for x in avals)), ()) for i in range(axes))
    return tuple((names,) if isinstance(names, str) else names for names in entries)


def sharding_of(avals: Sequence[Any], axes: int) -> NamedSharding:
    """Return the sharding of a result whose first axes are the arrays' batch."""
    return NamedSharding(mesh_of(avals), PartitionSpec(*_explicit(avals, axes)))


def split(
    function: Callable[..., list[Array]],
    arrays: Sequence[Array],
    batch: tuple[int, ...],
    keys: tuple[int, ...],
    mesh: AbstractMesh,
) -> list[Array]:
    """Have each device apply `function` to its own part of a batch.

    The arrays lead with the batch's axes, each of length 1 where an array does not vary. Only the
    compiler knows how automatic axes are used, so each of them takes the first axis of the batch
    that it divides, and sooner one of those along which the `keys` vary.
    """
    explicit = _explicit(list(map(jax.typeof, arrays)), len(batch))
    spec, order = list(explicit), sorted(range(len(batch)), key=lambda i: keys[i] == 1)
    for name in mesh.auto_axes:
        for i in order:
            if batch[i] % math.prod(mesh.shape[x] for x in (*spec[i], name)) == 0:
                spec[i] += (name,)
                break

    def own(spec: Sequence[tuple[str, ...]], x: Array) -> PartitionSpec:
        return PartitionSpec(*(spec[i] if x.shape[i] == n else () for i, n in enumerate(batch)))

    if mesh.explicit_axes:
        arrays = [jax.reshard(x, own(explicit, x)) for x in arrays]
    specs = {"in_specs": tuple(own(spec, x) for x in arrays), "out_specs": PartitionSpec(*spec)}
    free = {*mesh.auto_axes, *mesh.explicit_axes}
    return jax.shard_map(function, mesh=mesh, axis_names=free, check_vma=False, **specs)(*arrays)
