"""Every name of JAX's that a release may move. This module imports nothing of ours.

Each is looked up when it is used, so a missing one breaks only its callers. The `plain` layout
needs `is_tracer`, `eval_context` and `eval_jaxpr`; the rest serve the tuned layouts.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

_ELEMENTWISE = """abs add add_any and atan2 ceil clamp clz convert_element_type copy cos div eq erf
    erf_inv exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne
    neg not or population_count pow rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sqrt square stop_gradient sub tanh threefry2x32 xor"""
ELEMENTWISE = tuple(_ELEMENTWISE.split())
# Operations that only call other traced code, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# The last event of a compilation that JAX's disk cache did not answer: passed over, or stored.
CACHE_NOT_HIT = (
    "/jax/compilation_cache/compile_requests_use_cache",
    "/jax/compilation_cache/cache_misses",
)


def is_tracer(value: Any) -> bool:
    """Say whether `value` stands for an array under jit, vmap or grad."""
    return isinstance(value, jax.core.Tracer)


def eval_context() -> AbstractContextManager[None]:
    """Compute with concrete values, even inside a caller's jit."""
    return jax.core.eval_context()


def eval_jaxpr(jaxpr: Any, consts: Sequence[Any], *leaves: Any) -> list[Any]:
    """Run traced code."""
    return jax.core.eval_jaxpr(jaxpr, consts, *leaves)


def bind(eqn: Any, *inputs: Any) -> Any:
    """Apply one traced operation to `inputs`, under the settings that it was traced with."""
    with eqn.ctx.manager:
        return eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))


def is_literal(var: Any) -> bool:
    """Say whether an operand is a number written into the traced code, as `var.val`."""
    return hasattr(var, "val")


def hashes_counters(eqn: Any, keys: Any) -> bool:
    """Say whether an operation on keys uses JAX's default generator, in its default form."""
    unusual = eqn.params.keys() - {"shape", "bit_width", "num_streams", "out_sharding"}
    with eqn.ctx.manager:
        usual = jax.threefry_partitionable.value and len(eqn.outvars) == 1 and not unusual
    return usual and jax.random.key_impl(keys) == "threefry2x32"


def equations(jaxpr: Any) -> Iterator[Any]:
    """Yield every operation, also those inside loops and calls."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.tree.leaves(eqn.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


class Traced(NamedTuple):
    jaxpr: Any
    consts: list[Any]
    result: Any  # the structure of what the function returns
    reads: list[bool]  # for each leaf of the arguments, whether the result depends on it

    def __call__(self, *leaves: Any) -> Any:
        return self.result.unflatten(eval_jaxpr(self.jaxpr, self.consts, *leaves))


def make_jaxpr(function: Callable[..., Any], arguments: Any) -> tuple[Any, Any]:
    """Trace afresh. JAX would keep the arguments' structure, which may hold a user's simulator."""
    leaves, structure = jax.tree.flatten(arguments)
    return jax.make_jaxpr(lambda *x: function(*structure.unflatten(x)), return_shape=True)(*leaves)


def traced(function: Callable[..., Any], arguments: Any) -> Traced:
    """Trace `function(*arguments)`, and drop whatever its result does not need."""
    from jax.interpreters.partial_eval import dce_jaxpr

    closed, shapes = make_jaxpr(function, arguments)
    jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
    read = {id(var) for eqn in jaxpr.eqns for var in eqn.invars} | set(map(id, jaxpr.outvars))
    reads = [id(var) in read for var in jaxpr.invars]
    return Traced(jaxpr, list(closed.consts), jax.tree.structure(shapes), reads)


def with_xla_metadata(values: Any, **attributes: str) -> Any:
    """Return `values`, and put `attributes` on the operation that produced them."""
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(values, **attributes)


def compiler_target(device: Any) -> int:
    """Return a digest of what XLA compiles for. On a CPU, that is its model and instructions."""
    from jaxlib.xla_client import get_topology_for_devices

    return get_topology_for_devices([device]).fingerprint()


def serialized(compiled: Any) -> tuple[bytes, list[Any], bool]:
    """Return a program's machine code, its hoisted constants, and whether it calls a library.

    JAX's own `serialize_executable` would use pickle.
    """
    runtime, constants = compiled.runtime_executable(), compiled._params.const_args
    calls_out = any("custom_call_target" in module.to_string() for module in runtime.hlo_modules())
    constants = [
        jax.random.key_data(x) if jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in constants
    ]
    return runtime.serialize(), jax.device_get(constants), calls_out


def deserialized(code: bytes, constants: Sequence[Any], device: Any) -> Callable[..., list[Any]]:
    """Undo `serialized`, for a program of flat arguments and results on one device.

    A call consumes its arguments, so any name that it would miss is missed here first.
    """
    from jaxlib._jax import ExecuteResults
    from jaxlib.xla_client import DeviceList, batched_device_put

    runtime = device.client.deserialize_executable(code, DeviceList((device,)), None)
    with jax.enable_x64(True):  # or a float64 constant would be narrowed
        leading = jax.device_put(list(constants), device)

    sharding = jax.sharding.make_single_device_sharding(device)
    shaped = functools.cache(jax.core.ShapedArray)

    def placed(x: Any) -> Any:  # `jax.device_put` takes ten times as long
        if isinstance(x, jax.Array):
            return x
        return batched_device_put(shaped(x.shape, x.dtype), sharding, [x], [device])

    placed(np.zeros(1, np.float32))
    execute, split = runtime.execute_sharded, ExecuteResults.disassemble_into_single_device_arrays

    def call(*arguments: Any) -> list[Any]:
        return [shards[0] for shards in split(execute([*leading, *map(placed, arguments)]))]

    return call


def primitive(name: str, **rules: Callable[..., Any]) -> Any:
    """Return a new operation with several results, from its rules.

    `eager` runs it on concrete arrays, `shapes` gives those of its results, `batched` and `jvp`
    answer vmap and grad, and `lowered` writes it out in JAX for a `platform`.
    """
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def abstract(*inputs: Any, **parameters: Any) -> list[Any]:
        found = rules["shapes"](*inputs, **parameters)
        return [jax.core.ShapedArray(x.shape, x.dtype) for x in found]

    def lowering(context: Any, *inputs: Any, **parameters: Any) -> Any:
        platform = "cpu" if context.module_context.platforms[0] == "cpu" else "gpu"
        function = functools.partial(rules["lowered"], platform=platform, **parameters)
        with jax.enable_x64(True), jax.threefry_partitionable(True):
            return mlir.lower_fun(function, multiple_results=True)(context, *inputs)

    operation = Primitive(name)
    operation.multiple_results = True
    operation.def_impl(rules["eager"])
    operation.def_abstract_eval(abstract)
    mlir.register_lowering(operation, lowering)
    batching.primitive_batchers[operation] = rules["batched"]
    ad.primitive_jvps[operation] = rules["jvp"]
    return operation
