"""What we ask of XLA beyond its documented behaviour. Only the tuned layouts import this."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from lsvi_jax.backends.internals import CALLS, ELEMENTWISE, is_tracer, traced, with_xla_metadata
from lsvi_jax.primitives.indexing import gather
from lsvi_jax.primitives.pytrees import as_key_like, key_words
from lsvi_jax.primitives.replaceable import replaceable

CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Higher levels unroll short loops into scalar code before they can be vectorised.
    "xla_backend_optimization_level": 1,
    # Every core already has its own chunk; splitting operations further only adds waiting.
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # Operations that share memory must take turns, as `natively` asks of large ones.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# What a native loop is known to hold. On a scatter, a sort or a matrix product XLA aborts.
_OTHERS = """argmax argmin bitcast_convert_type broadcast_in_dim concatenate cond cummax cummin
    cumprod cumsum custom_vmap_call dynamic_slice dynamic_update_slice gather iota name
    optimization_barrier pad random_bits random_fold_in random_seed random_split random_unwrap
    random_wrap reduce_and reduce_max reduce_min reduce_or reduce_sum reshape reshard rev scan slice
    split squeeze stack tile transpose unstack while xla_metadata_value"""
_NATIVE = frozenset((*ELEMENTWISE, *CALLS, *_OTHERS.split()))


@replaceable
def fusion_barrier(values: PyTree) -> PyTree:
    """Return `values`. A layout may have them computed once, not again inside each reader."""
    return values


def after(first: jax.Array, value: jax.Array) -> jax.Array:
    """Return `value`, so that its readers wait for `first`, as `natively` asks of large arrays."""
    return fusion_barrier(value + 0 * first[(0,) * first.ndim])


def once_known(values: PyTree, index: jax.Array) -> jax.Array:
    """Return `index` by a detour through `values`, which orders reads as `natively` asks."""
    for x in [x for x in jax.tree.leaves(values) if np.size(x)][:1]:
        first = jnp.ravel(x)[0]
        index = jnp.minimum(index, index + (first != first).astype(index.dtype))
    return index


def moveaxis(x: jax.Array, source: int, destination: int) -> jax.Array:
    """Do as `jnp.moveaxis` by gathering, which takes a third to a tenth as long to compile."""
    if x.ndim < 2 or not 0 < x.size < 2**31:
        return jnp.moveaxis(x, source, destination)
    places = lax.iota(np.uint32, x.size).reshape(x.shape)
    return gather(x.ravel(), jnp.moveaxis(places, source, destination))


_opaque = jax.jit(jax.lax.optimization_barrier)


@jax.custom_batching.custom_vmap
def _barrier(values: PyTree) -> PyTree:
    # JAX 0.10 drops a plain barrier before it fuses, but not one inside a call that stays a call.
    return with_xla_metadata(_opaque(values), inlineable="false")


@_barrier.def_vmap
def _(size: int, batched: list[PyTree], values: PyTree) -> tuple[PyTree, PyTree]:
    return _barrier(values), batched[0]


# An algorithm may differentiate through the building blocks.
cpu_barrier = jax.custom_jvp(lambda values: _barrier(values))
cpu_barrier.defjvp(lambda primals, tangents: (cpu_barrier(*primals), *tangents))


def _fits(name: str, operands: list[jax.ShapeDtypeStruct]) -> bool:
    if name.startswith("reduce_") and jax.__version_info__ < (0, 12):
        # These versions hand a large reduction to a library, which a native loop cannot call.
        return name in _NATIVE and (operands[0].size < 4096 or operands[0].dtype.kind != "f")
    return name in _NATIVE


def natively(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Have XLA's CPU backend compile a loop, `function(turns, *arguments)`, as one native function.

    Otherwise each operation is dispatched on its own, which costs more than a small model's
    arithmetic. A loop with an operation that is not known to be safe is left as it is. The result
    must not be put under vmap or grad. From JAX 0.12.2, XLA also leaves a loop as it is if two of
    its operations that each read and write 256 KiB or more could run at the same time.
    """

    def call(*arguments: PyTree) -> PyTree:
        program, leaves = traced(function, arguments), jax.tree.leaves(arguments)
        if not all(_fits(*operation) for operation in program.operations()):
            return program(*leaves)

        # XLA aborts on an empty argument and, in JAX 0.10 and 0.11, on an unused one.
        given = [*leaves, *program.captured]
        needed = [True, *program.reads[1:], *map(is_tracer, program.captured)]
        passed = [i for i, x in enumerate(given) if x.size and needed[i]]
        outputs, structure = jax.tree.flatten(program.shapes)

        @jax.jit
        def kernel(turns: jax.Array, *others: PyTree) -> PyTree:
            if jax.__version_info__ < (0, 12):
                reads = [(x[(0,) * x.ndim] == 0).astype(turns.dtype) for x in others]
                turns += sum(reads) // (len(reads) + 1)  # zero, but it uses every argument
            inside = dict(zip(passed, (turns, *others), strict=True))
            values = [
                _restored(x, inside.get(i)) if i in inside or i < len(leaves) or not x.size else x
                for i, x in enumerate(given)
            ]
            results = program._replace(captured=values[len(leaves) :])(*values[: len(leaves)])
            # Without the barrier an unchanged argument skips the call, and would misplace the tags.
            return jax.lax.optimization_barrier(list(map(_numbers, jax.tree.leaves(results))))

        operands = [_numbers(given[i]) for i in passed]
        if jax.__version_info__ < (0, 12):  # a constant would be copied in, and so become unused
            operands = _barrier(operands)
        results = kernel(*operands)
        # The attributes land on the call that produced the tagged values.
        results = with_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")
        return structure.unflatten(map(_restored, outputs, results))

    return call


def _numbers(x: jax.Array) -> jax.Array | None:
    """Return what crosses into or out of a native loop: a key's words, and no empty array."""
    return key_words(x) if x.size else None


def _restored(like: jax.Array, numbers: jax.Array | None) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype) if numbers is None else as_key_like(like, numbers)
