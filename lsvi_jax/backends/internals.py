"""Every name of JAX's that a release may move. This module imports nothing of ours.

Each is looked up when it is used, so a missing one reaches only its callers. docs/architecture.md
says how they do without it.
"""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

# JAX's record of traced code, one operation in it, an operand or result, and that one's type.
Jaxpr = Any
Eqn = Any
Var = Any
Aval = Any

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
_NO_MESH = jax.sharding.AbstractMesh((), ())


@functools.cache
def _core(name: str) -> Any:
    # Importing `jax.extend` lengthens jit's key, as a user context does.
    for home in ("jax._src.core", "jax.core", "jax.extend.core"):
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(home), name)
    raise ImportError(f"JAX {jax.__version__} has no {name}. Install an earlier version")


def is_tracer(value: object) -> bool:
    """Say whether `value` stands for an array under jit, vmap or grad."""
    return isinstance(value, _core("Tracer"))


def eval_context() -> contextlib.AbstractContextManager[None]:
    """Compute with concrete values, even inside a caller's jit."""
    return _core("eval_context")()


@contextlib.contextmanager
def on_one_device() -> Iterator[None]:
    """Leave the caller's mesh as well."""
    with eval_context(), jax.sharding.use_abstract_mesh(_NO_MESH):
        yield


def varies_over(aval: Aval) -> frozenset[str]:
    """Return the axes of a `shard_map` along which the devices hold different values."""
    return getattr(getattr(aval, "manual_axis_type", None), "varying", frozenset())


@functools.cache
def _retyping() -> Any:
    from jax.interpreters import ad, batching, mlir

    def typed(x: Aval, axes: frozenset[str]) -> Aval:
        sharding = x.sharding.update(mesh=mesh_of([x]))  # a constant's type names none
        return x.update(
            sharding=sharding, manual_axis_type=jax.sharding.ManualAxisType(varying=axes)
        )

    operation = _core("Primitive")("with_varying")
    operation.def_abstract_eval(typed)
    mlir.register_lowering(operation, lambda context, x, axes: [x])
    batching.defvectorized(operation)
    ad.deflinear2(operation, lambda slope, x, axes: [with_varying(slope, varies_over(x.aval))])
    return operation


def with_varying(x: Array, axes: frozenset[str]) -> Array:
    """Change only what the type of `x` says of those axes. No device learns of another's value."""
    return x if varies_over(jax.typeof(x)) == axes else _retyping().bind(x, axes=axes)


def mesh_of(avals: Sequence[Aval]) -> Any:
    """Return the mesh in force or else, if there is one, that which some arrays lie on."""
    meshes = jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in avals)
    return next((mesh for mesh in meshes if not mesh.empty), _NO_MESH)


class _Setting:
    """A user context, kept beside the meshes in a part of jit's key that JAX never reads."""

    def __init__(self, slot: Any, default: Hashable) -> None:
        self._slot, self._default = slot, default

    def _is_mine(self, entry: object) -> bool:
        return isinstance(entry, tuple) and entry[0] is self

    @property
    def value(self) -> Any:
        return next((x[1] for x in self._slot.value if self._is_mine(x)), self._default)

    @contextlib.contextmanager
    def __call__(self, value: Hashable) -> Iterator[None]:
        entries = {x for x in self._slot.value if not self._is_mine(x)}
        entries |= set() if value == self._default else {(self, value)}
        before = self._slot.swap_local(frozenset(entries) or ())
        try:
            yield
        finally:
            self._slot.set_local(before)


def user_context(default: Hashable = None) -> Any:
    """Do as `jax.make_user_context`, which lengthens jit's key, so that all code compiles again."""
    with contextlib.suppress(Exception):
        from jax._src.config import mesh_context_manager, trace_context

        setting, before = _Setting(mesh_context_manager, default), trace_context()
        with setting(object()):
            if trace_context() != before:
                return setting
    return jax.make_user_context(default)


def forget_conversion(array: object) -> None:
    """Have JAX convert the source of this constant again: it may have been written into since.

    JAX remembers its conversion of a NumPy array until a weak reference says that it has died.
    """
    for reference in weakref.getweakrefs(array) if type(array).__name__ == "TypedNdArray" else ():
        if reference.__callback__ is not None:
            reference.__callback__(reference)


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[PyTree], *leaves: PyTree) -> list[Array]:
    """Run traced code."""
    return _core("eval_jaxpr")(jaxpr, consts, *leaves)


def bind(eqn: Eqn, *inputs: Array) -> PyTree:
    """Apply one traced operation to `inputs`, under the settings that it was traced with."""
    with eqn.ctx.manager:
        return eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))


def is_literal(var: Var) -> bool:
    """Say whether an operand is a number written into the traced code, as `var.val`."""
    return hasattr(var, "val")


def hashes_counters(eqn: Eqn, keys: Array) -> bool:
    """Say whether an operation on keys uses JAX's default generator, in its default form."""
    unusual = eqn.params.keys() - {"shape", "bit_width", "num_streams", "out_sharding"}
    with eqn.ctx.manager:
        usual = jax.threefry_partitionable.value and len(eqn.outvars) == 1 and not unusual
    return usual and jax.random.key_impl(keys) == "threefry2x32"


def equations(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Yield every operation, also those inside loops and calls."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.tree.leaves(eqn.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


class TracedFunction(NamedTuple):
    """A traced function, which can be called with the leaves of its arguments."""

    jaxpr: Jaxpr
    captured: list[Array]  # the arrays that it read from its surroundings
    shapes: PyTree  # of what it returns
    reads: list[bool]  # for each leaf of the arguments, whether the result depends on it

    def __call__(self, *leaves: Array) -> PyTree:
        results = eval_jaxpr(self.jaxpr, self.captured, *leaves)
        return jax.tree.structure(self.shapes).unflatten(results)

    def operations(self) -> Iterator[tuple[str, list[Aval]]]:
        """Yield each operation's name and the types of its operands."""
        for eqn in equations(self.jaxpr):
            yield eqn.primitive.name, [var.aval for var in eqn.invars]


def make_jaxpr(function: Callable[..., PyTree], arguments: PyTree) -> tuple[Jaxpr, PyTree]:
    """Trace afresh. JAX would keep the arguments' structure, which may hold a user's simulator."""
    leaves, structure = jax.tree.flatten(arguments)
    return jax.make_jaxpr(lambda *x: function(*structure.unflatten(x)), return_shape=True)(*leaves)


def off_mesh(code: Jaxpr) -> Jaxpr:
    """Return traced code, or a parameter of it, as it would be if traced on one device."""
    if isinstance(code, jax.NamedSharding):
        return None
    if type(code) is tuple:
        return tuple(map(off_mesh, code))
    if not hasattr(code, "eqns"):
        return code
    if getattr(code, "jaxpr", code) is not code:
        return code.replace(jaxpr=off_mesh(code.jaxpr))
    known, eqns = {}, []

    def plain(var: Var) -> Var:
        aval = _core("ShapedArray")(var.aval.shape, var.aval.dtype, var.aval.weak_type)
        if is_literal(var):
            return type(var)(var.val, aval)
        return known.setdefault(var, type(var)(aval))

    def ends(owner: Jaxpr | Eqn, *names: str) -> dict[str, list[Var]]:
        return {name: list(map(plain, getattr(owner, name))) for name in names}

    with on_one_device():
        settings = _core("JaxprEqnContext")()
    for eqn in code.eqns:
        if eqn.primitive.name in ("pvary", "reshard", "sharding_constraint"):
            known[eqn.outvars[0]] = plain(eqn.invars[0])
        else:
            params = {name: off_mesh(x) for name, x in eqn.params.items()}
            eqns.append(eqn.replace(params=params, ctx=settings, **ends(eqn, "invars", "outvars")))
    kept = {"consts": code.consts} if hasattr(code, "consts") else {}
    return code.replace(eqns=eqns, **ends(code, "constvars", "invars", "outvars"), **kept)


def traced(function: Callable[..., PyTree], arguments: PyTree) -> TracedFunction:
    """Trace `function(*arguments)`, and drop whatever its result does not need."""
    closed, shapes = make_jaxpr(function, arguments)
    jaxpr = closed.jaxpr
    with contextlib.suppress(ImportError):  # XLA would drop it too, but later
        from jax.interpreters.partial_eval import dce_jaxpr

        jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    read = {id(var) for eqn in jaxpr.eqns for var in eqn.invars} | set(map(id, jaxpr.outvars))
    reads = [id(var) in read for var in jaxpr.invars]
    return TracedFunction(jaxpr, list(closed.consts), shapes, reads)


def with_xla_metadata(values: PyTree, **attributes: str) -> PyTree:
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
    shaped = functools.cache(_core("ShapedArray"))

    def placed(x: Any) -> Any:  # `jax.device_put` takes ten times as long
        if isinstance(x, jax.Array):
            return x
        return batched_device_put(shaped(x.shape, x.dtype), sharding, [x], [device])

    placed(np.zeros(1, np.float32))
    execute, split = runtime.execute_sharded, ExecuteResults.disassemble_into_single_device_arrays

    def call(*arguments: Any) -> list[Any]:
        return [shards[0] for shards in split(execute([*leading, *map(placed, arguments)]))]

    return call


def _as_int64(value: Any) -> Any:
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    return stablehlo.convert(ir.RankedTensorType.get((), ir.IntegerType.get_signless(64)), value)


def primitive(name: str, **rules: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Return a new operation with several results, from its rules. It has no derivative.

    `eager` runs it on concrete arrays, `shapes` gives those of its results, and `batched` answers
    vmap. `split` shares it among the devices of a `mesh`, and `lowered` writes out one device's
    share in JAX for a `platform`, as if there were no other.
    """
    from jax.interpreters import batching, mlir

    shaped = _core("ShapedArray")

    def abstract(*inputs: Any, **parameters: Any) -> list[Any]:
        varying = jax.sharding.ManualAxisType(varying=frozenset().union(*map(varies_over, inputs)))
        return [
            shaped(x.shape, x.dtype, sharding=x.sharding, manual_axis_type=varying)
            for x in rules["shapes"](*inputs, **parameters)
        ]

    def lowering(platform: str, context: Any, *inputs: Any, **parameters: Any) -> Any:
        # Exported code hands its platform and symbolic sizes to each function, as default integers.
        sizes = list(map(_as_int64, context.dim_var_values))
        mesh, context = mesh_of(context.avals_in), context.replace(dim_var_values=sizes)
        # With jit's `in_shardings` alone, no array's type tells of the devices.
        if mesh.empty and (n := getattr(context.module_context.axis_context, "num_devices", 1)) > 1:
            mesh = jax.sharding.AbstractMesh((n,), ("runs",), (jax.sharding.AxisType.Auto,))
        if not mesh.empty and not mesh.are_all_axes_manual:
            function = functools.partial(rules["split"], mesh=mesh, **parameters)
        else:
            function = functools.partial(rules["lowered"], platform=platform, **parameters)
            avals = [shaped(x.shape, x.dtype, x.weak_type) for x in context.avals_in]
            mesh, context = _NO_MESH, context.replace(avals_in=avals)
        with (
            jax.enable_x64(True),
            jax.threefry_partitionable(True),
            jax.sharding.use_abstract_mesh(mesh),
        ):
            return mlir.lower_fun(function, multiple_results=True)(context, *inputs)

    operation = _core("Primitive")(name)
    operation.multiple_results = True
    operation.def_impl(rules["eager"])
    operation.def_abstract_eval(abstract)
    mlir.register_lowering(operation, functools.partial(lowering, "cpu"), platform="cpu")
    mlir.register_lowering(operation, functools.partial(lowering, "gpu"))
    batching.primitive_batchers[operation] = rules["batched"]
    return operation.bind


def try_primitive() -> None:
    """Raise now whatever `primitive` would meet later, in a caller's vmap or compilation."""
    same = primitive(
        "same",
        eager=lambda x: [x],
        shapes=lambda x: [x],
        batched=lambda inputs, axes: (same(*inputs), axes),
        split=lambda x, mesh: [x],
        lowered=lambda x, platform: [x],
    )
    with on_one_device():
        jax.jit(jax.vmap(same)).lower(np.zeros(1, np.int32))
