"""`run`: one run as a pure function.

It is a JAX primitive, so that it learns of every `vmap` around it before anything is laid out. The
runs are shared among the caller's devices, and each device's go through the same loop, in the same
tiles, as a sweep's would on one core.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.sharding import AbstractMesh
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from lsvi_jax.backends import internals, layouts
from lsvi_jax.blocks.protocol import Algorithm, map_reals, traced_fields
from lsvi_jax.checks import whole_number, whole_numbers
from lsvi_jax.models.host import hosting
from lsvi_jax.models.prepare import is_model, prepared
from lsvi_jax.models.simulator import Simulator
from lsvi_jax.models.stepping import without_causes
from lsvi_jax.primitives import meshes
from lsvi_jax.primitives.digest import Memo
from lsvi_jax.primitives.precision import float64_scope, in_float64, is_traced, packed, unpacked
from lsvi_jax.primitives.pytrees import is_key, signature, without_keys
from lsvi_jax.results.pieces import estimated_regret
from lsvi_jax.runs import derivative
from lsvi_jax.runs.footprint import Footprint, footprint
from lsvi_jax.runs.interaction import (
    PADDING,
    Function,
    Records,
    Run,
    hosts_in,
    models_in,
)
from lsvi_jax.runs.loop import in_units, is_episodic
from lsvi_jax.sweeps.driver import Resources
from lsvi_jax.sweeps.engine import first_state
from lsvi_jax.sweeps.problems import Problem, as_interaction, check_agent, is_family, ready
from lsvi_jax.sweeps.request import Observe, observer_of, require_accuracy
from lsvi_jax.sweeps.tiling import EAGER, Job, Machine, choose_tiling

_REMEDY = "Record less, with record_at, or use lj.sweep, which can be given more memory"
_SLOPES_ON_A_CPU = 2**28  # bytes for a tile's backward pass; more would gain no speed


def run(
    env: Problem,
    agent: Algorithm,
    key: PRNGKeyArray,
    *,
    episodes: int,
    record_at: ArrayLike | Sequence[int] | None = None,
    observe: Observe = None,
) -> dict[str, Array]:
    """Play one run. It works under any nesting of `jit`, `vmap` and `shard_map`.

    Those may map over env, agent and key. If the keys are sharded, each device plays its own.

    On finite models, `jax.grad` gives the derivative at this key: the states and actions drawn stay
    fixed, while the regressions, backups and exact regrets move. The policy must not be greedy.

    Args:
        env: a model or an `Interaction`.
        agent: any algorithm.
        key: decides every draw. `jax.random.key(s)` gives a sweep's run of seed s on instance 0.
        episodes: the length of the run.
        record_at: the episodes to record, by default all. The last is always recorded.
        observe: as in `sweep`.

    Returns:
        Arrays over the recorded episodes, under a sweep's names: `regret`, `cumulative_reward` and
        what was observed, or an interaction's own measures. They are NaN once the run has failed,
        and if a traced model or field is invalid.
    """
    found = run_with(Resources(), env, agent, key, episodes, record_at, observe)
    if (fine := _in_range(agent)) is True:
        return found
    return map_reals(lambda x: x * jnp.where(fine, 1, jnp.nan), found)  # so a slope is NaN too


def _in_range(agent: Algorithm) -> Any:
    """Say whether the fields that could not be checked are valid, in inner agents too."""
    fine: Any = True
    for name, field in traced_fields(agent).items():
        for x in jax.tree.leaves(getattr(agent, name), is_leaf=lambda x: isinstance(x, Algorithm)):
            if isinstance(x, Algorithm):
                fine &= _in_range(x)
            elif is_traced(x) and not field.any_shape:
                fine &= jnp.all(field.valid.holds(x))
    return fine


def run_with(
    resources: Resources,
    env: Problem,
    agent: Algorithm,
    key: PRNGKeyArray,
    episodes: int,
    record_at: ArrayLike | Sequence[int] | None = None,
    observe: Observe = None,
) -> Records:
    for name, value in (("episodes", episodes), ("record_at", record_at)):
        if is_traced(value):
            raise TypeError(
                f"{name} sets the shape of the result, so it cannot be traced. Pass it to jit as "
                f"static_argnames={name!r}, or fix it with functools.partial"
            )
    episodes = whole_number("episodes", episodes)
    if record_at is not None:
        record_at = np.union1d(whole_numbers("record_at", record_at, 1, episodes), [episodes])
    if is_family(env):
        raise ValueError("run takes one env, not a family. Map it over a stack with jax.vmap")
    env = as_interaction(env)
    check_agent(agent, [env])
    observer = observer_of(observe, is_episodic(env))
    # A traced finite model is prepared later, in float64. A simulator gives up what it closes over.
    known = jax.tree.map(
        lambda x: x if is_traced(x) and not isinstance(x, Simulator) else ready(x),
        env,
        is_leaf=is_model,
    )
    known = without_keys(known)
    require_accuracy(agent, {}, models_in(known) if is_episodic(env) else [])
    given = Run(known, ready(agent.replace()), _stream(one_key(key)), observer)
    given = jax.tree.map(lambda x: x if is_traced(x) else packed(x), given)
    leaves, structure = jax.tree.flatten(packed(given))
    with internals.on_one_device(), float64_scope():
        shapes = jax.eval_shape(lambda *x: _inside(structure.unflatten(x)), *map(_shape, leaves))
    size, x64 = footprint(shapes, frozenset(), episodes), jax.enable_x64.value
    marks = None if record_at is None else tuple(record_at.tolist())
    identity = size.program, signature(leaves), episodes, marks, resources, x64
    call = _Call(identity, structure, shapes, size, marks, resources, x64)
    return dict(zip(call.results, _played(call, jax.tree.leaves(given)), strict=True))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _played(call: "_Call", leaves: list[Array]) -> list[Array]:
    """Traced numbers are packed only behind this rule: bits have the derivative 0."""
    return _primitive()(*jax.tree.leaves(packed(leaves)), call=call, axes=0)


def one_key(key: Any) -> PRNGKeyArray:
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not is_key(key):
        raise TypeError(f"key must be a random key such as jax.random.key(0), not {key!r:.60}")
    if key.ndim:
        raise ValueError(f"key must be one key, not shape {key.shape}. Use vmap for several")
    return key


def _stream(key: PRNGKeyArray) -> Array:
    words = jax.random.key_data(key)
    words = words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
    return jnp.minimum(words, np.array([PADDING - 1, 2**32 - 1], np.uint32))


def _shape(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _inside(given: Run) -> Run:
    """Return one run's inputs as a sweep would have them. Needs float64 enabled."""
    env, agent, stream, observer = unpacked(given)
    agent = map_reals(lambda x: x.astype(jnp.float64), agent)
    return in_units(Run(prepared(env), agent, stream, observer))


@dataclasses.dataclass(frozen=True)
class _Call:
    """All of a call but its arrays. Calls that trace alike are equal, and share a compilation."""

    identity: Any
    structure: Any = dataclasses.field(compare=False, repr=False)
    shapes: Run = dataclasses.field(compare=False, repr=False)
    size: Footprint = dataclasses.field(compare=False, repr=False)
    record_at: tuple[int, ...] | None = dataclasses.field(compare=False, repr=False)
    resources: Resources = dataclasses.field(compare=False, repr=False)
    x64: bool = dataclasses.field(compare=False, repr=False)

    @property
    def records(self) -> int:
        return len(self.record_at) if self.record_at else self.size.loop.episodes

    @property
    def recorded(self) -> np.ndarray:
        return np.array(self.record_at or np.arange(1, self.records + 1), np.int32)

    @property
    def estimates_regret(self) -> bool:
        model = self.shapes.env.env if is_episodic(self.shapes.env) else None
        return isinstance(model, Simulator) and model.optimal_value is not None

    @property
    def results(self) -> dict[str, jax.ShapeDtypeStruct]:
        found = self.size.loop.of_state | self.size.loop.of_episode
        found |= {"regret": found["cumulative_reward"]} if self.estimates_regret else {}
        with jax.enable_x64(self.x64):
            dtypes = {name: jax.dtypes.canonicalize_dtype(x.dtype) for name, x in found.items()}
        shapes = {name: (self.records, *found[name].shape) for name in sorted(found)}
        return {name: jax.ShapeDtypeStruct(shape, dtypes[name]) for name, shape in shapes.items()}


def _batch_shape(arrays: Any, axes: int) -> tuple[int, ...]:
    return np.broadcast_shapes((1,) * axes, *(x.shape[:axes] for x in jax.tree.leaves(arrays)))


def _places(shape: tuple[int, ...], batch: tuple[int, ...]) -> np.ndarray:
    """Return the row that each run reads of an array with these leading axes."""
    return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), batch).ravel()


def _rows(batch: tuple[int, ...], x: Array, runs: Array) -> Array:
    lead = x.shape[: len(batch)]
    rows = x.reshape(math.prod(lead), *x.shape[len(batch) :])
    if len(rows) == 1:
        return jnp.broadcast_to(rows[0], (*runs.shape, *rows.shape[1:]))
    return rows[jnp.asarray(_places(lead, batch))[runs]]


def _over_tiles(*leaves: Array, call: _Call, axes: int, platform: str) -> list[Array]:
    """Play every run. Each array has `axes` leading axes, of length 1 where it does not vary."""
    batch = _batch_shape(leaves, axes)
    if not (count := math.prod(batch)):
        return [jnp.zeros(batch + x.shape, x.dtype) for x in call.results.values()]
    if isinstance(call, _Slopes):
        return _slopes_over_tiles(leaves, call, batch, platform)
    given, read = call.structure.unflatten(leaves), functools.partial(_rows, batch)
    # A tile has one observer, so where observers differ its runs must share their problem too.
    problems, observers = (
        _batch_shape(x, axes) for x in ((given.env, given.observer), given.observer)
    )
    each = count // math.prod(problems)
    job = Job(
        call.shapes,
        call.size,
        count,
        each,
        call.records,
        stacked=True,
        tailored=True,
        remedy=_REMEDY,
    )
    if math.prod(observers) > 1:
        job = dataclasses.replace(job, count=each)
    machine = Machine.single(platform)
    budget = call.resources.max_memory or machine.memory
    tiling = choose_tiling(job, machine, call.resources.layout, budget, 0)
    recorded = call.recorded
    tile, stops = 1 if tiling.layout == "serial" else tiling.tile, min(tiling.stops, len(recorded))
    order = np.argsort(_places(problems, batch), kind="stable").reshape(
        -1, each if tiling.shared else count
    )
    tiles = np.pad(order, ((0, 0), (0, -order.shape[1] % tile)), "edge").reshape(-1, tile)
    edges = np.pad(recorded, (0, -len(recorded) % stops), "edge").reshape(-1, stops)
    edges = np.column_stack([np.append(np.int32(0), edges[:-1, -1]), edges])
    turns = np.minimum(stops, len(recorded) - stops * np.arange(len(edges))).astype(np.int32)

    def play_tile(advance: Function, runs: Array) -> Records:
        which: Any = runs[0] if tiling.shared else runs, runs, runs, runs[0]
        parts = (
            jax.tree.map(lambda x, i=i: read(x, i), part)
            for part, i in zip(given, which, strict=True)
        )
        in_axes: Any = None if tiling.shared else 0, 0, 0, None
        inputs = jax.vmap(_inside, (Run(*in_axes),), Run(*in_axes))(Run(*parts))
        first = first_state(call.size.loop, tiling, inputs)
        _, blocks = lax.scan(functools.partial(advance, inputs), first, (turns, edges))
        found = {
            k: lax.collapse(x.swapaxes(0, 1), 1, 3)[:, : len(recorded)] for k, x in blocks.items()
        }
        if is_episodic(inputs.env):
            found["cumulative_reward"] = without_causes(found["cumulative_reward"])
        if call.estimates_regret:
            best = jnp.asarray(inputs.env.env.optimal_value, jnp.float64)
            found["regret"] = estimated_regret(best, recorded, found["cumulative_reward"])
        return {name: _within(name, found[name], x.dtype) for name, x in call.results.items()}

    def play_all(advance: Function, options: Any = None) -> Records:
        return lax.map(functools.partial(play_tile, advance), jnp.asarray(tiles, jnp.int32))

    with float64_scope(), call.size.tracing(tiling.layout):
        if tiling.layout == EAGER:
            found = play_all(layouts.in_python(call.size.loop.advance, tiling.shared))
        else:
            how = tiling.layout, tiling.shared, platform
            found = layouts.build(play_all, call.size.loop.advance, *how)
        rows = np.unique(tiles.ravel(), return_index=True)[1]
        return [
            lax.collapse(found[k], 0, 2)[rows].reshape(batch + x.shape)
            for k, x in call.results.items()
        ]


def _within(name: str, x: Array, dtype: np.dtype) -> Array:
    """Return `x` in the caller's type. A whole number has no NaN, so one that wraps must raise."""

    def refuse(wrapped: Array) -> np.ndarray:
        if wrapped:  # under vmap, cond takes both ways
            raise OverflowError(
                f"{name!r} has a whole number that {dtype} cannot hold. Record it as a float, or "
                "turn on jax_enable_x64"
            )
        return zero

    narrow, zero = x.astype(dtype), np.zeros((), dtype)
    if x.dtype == dtype or not jnp.issubdtype(dtype, jnp.integer):
        return narrow
    wrapped = (narrow != x).any()
    refusal = functools.partial(jax.pure_callback, refuse, zero, wrapped, vmap_method="sequential")
    return narrow + lax.cond(wrapped, refusal, lambda: zero)


# The derivative


@dataclasses.dataclass(frozen=True)
class _Slopes(_Call):
    """A call's backward pass. Its arrays are the call's, and then the weights of some records."""

    moving: tuple[tuple[int, jax.ShapeDtypeStruct], ...]  # the arrays to differentiate in
    weighted: tuple[str, ...]

    @property
    def results(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {str(i): x for i, x in self.moving}

    def inputs(self, arrays: Sequence[Array]) -> Run:
        return unpacked(self.structure.unflatten(arrays[: self.structure.num_leaves]))

    def total(self, point: list[Array], arrays: Sequence[Array]) -> Array:
        leaves, structure = jax.tree.flatten(self.inputs(arrays))
        moved = dict(enumerate(leaves)) | dict(zip(dict(self.moving), point, strict=True))
        weights = dict(zip(self.weighted, arrays[len(leaves) :], strict=True))
        inside = _inside(structure.unflatten(moved.values()))
        return derivative.weighted_sum(self.size.loop, inside, self.recorded, weights)


_unreached: Memo[list[str]] = Memo(256)
_Saved = tuple[list[Array], dict[int, None]]  # a call's arrays, and the places of those that move


def _forward(call: _Call, leaves: list[CustomVJPPrimal]) -> tuple[list[Array], _Saved]:
    if call.shapes.simulated:
        raise TypeError(
            "a run on a simulator has no derivative, since its regret is not exact. Differentiate "
            "lj.expected_regret, or put jax.lax.stop_gradient on the arguments of lj.run"
        )
    values = [jnp.asarray(x.value) for x in leaves]  # an eager grad hands over Python's numbers
    moving = (i for i, x in enumerate(leaves) if x.perturbed)
    return _played(call, values), (values, dict.fromkeys(moving))


def _backward(call: _Call, saved: _Saved, weights: list[Array]) -> tuple[list[Array | None]]:
    leaves, named = saved[0], zip(call.results, weights, strict=True)
    used = {k: x for k, x in named if not isinstance(x, SymbolicZero) and x.dtype.kind == "f"}
    moving = tuple((i, _shape(leaves[i])) for i in saved[1] if leaves[i].dtype.kind == "f")
    found = {}
    if used and moving:
        slopes = _Slopes(**vars(call), moving=moving, weighted=tuple(used))
        _require_slopes(slopes, leaves, used)
        found = dict(zip(dict(moving), _pulled(slopes, [*leaves, *used.values()]), strict=True))
    for i, x in found.items():  # under shard_map, the devices' slopes of a shared array add up
        own, shared = (internals.varies_over(jax.typeof(y)) for y in (x, leaves[i]))
        found[i] = lax.psum(x, tuple(own - shared))
    return ([found.get(i) for i in range(len(leaves))],)


_played.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pulled(call: _Slopes, arrays: list[Array]) -> list[Array]:
    count = call.structure.num_leaves
    return _primitive()(
        *jax.tree.leaves(packed(arrays[:count])), *arrays[count:], call=call, axes=0
    )


@_pulled.defjvp
def _(*_: object) -> NoReturn:
    raise TypeError("lj.run has no second derivative. Take differences of its gradient")


def _require_slopes(call: _Slopes, leaves: list[Array], weights: Records) -> None:
    """Refuse an argument whose slope would be 0 whatever its value. Regret is judged alone."""
    if "regret" in weights and not jax.tree.leaves(call.shapes.observer):
        call, weights = (
            dataclasses.replace(call, weighted=("regret",)),
            {"regret": weights["regret"]},
        )
    arrays = list(
        map(_shape, (*jax.tree.leaves(jax.eval_shape(packed, leaves)), *weights.values()))
    )

    def unreached() -> list[str]:
        with internals.on_one_device(), float64_scope(), call.size.tracing("slopes"):
            moves = derivative.moves_with(call.total, list(call.results.values()), arrays)
        paths = [path for path, _ in jax.tree.leaves_with_path(call.structure.unflatten(leaves))]
        names = [_field(paths[i]) for i, _ in call.moving]
        return sorted({*names} - {name for name, yes in zip(names, moves, strict=True) if yes})

    if still := _unreached.get(call, unreached):
        raise TypeError(
            f"at one key, {' and '.join(weights)} cannot move with {', '.join(still)}, so that "
            "slope would be 0. If the policy is greedy, give the agent a temperature=, or your "
            "own a soft policy. What depends only on the draws, as the rewards received and the "
            "times of plans do, needs lj.expected_regret. Or hold it still with "
            "jax.lax.stop_gradient"
        )


def _field(path: jax.tree_util.KeyPath) -> str:
    """Name the agent's field or the model's array. A network's arrays have one name."""
    names = [x.name for x in path if isinstance(x, jax.tree_util.GetAttrKey) and x.name[0] != "_"]
    return ".".join(names[:3] if names[0] == "env" else names[:2]).replace("env.env", "env")


def _slopes_over_tiles(
    arrays: Sequence[Array], call: _Slopes, batch: tuple[int, ...], platform: str
) -> list[Array]:
    def one(run: Array) -> list[Array]:
        own = [_rows(batch, x, run) for x in arrays]
        leaves = jax.tree.leaves(call.inputs(own))
        point = [leaves[i].astype(x.dtype) for i, x in call.moving]  # no weak type
        return derivative.slopes(call.total, point, own)

    count, budget = math.prod(batch), Machine.single(platform).memory
    budget = min(budget, _SLOPES_ON_A_CPU) if platform == "cpu" else budget
    turns = min(count, math.ceil(count * derivative.bytes_held(call.size) / budget))
    tiles = np.pad(np.arange(count, dtype=np.int32), (0, -count % turns), "edge").reshape(turns, -1)
    with float64_scope(), call.size.tracing("slopes"):
        found = lax.map(jax.vmap(one), jnp.asarray(tiles))
        return [lax.collapse(x, 0, 2)[:count].reshape(batch + x.shape[2:]) for x in found]


# The primitive's rules


def _results(*leaves: Any, call: _Call, axes: int) -> list[jax.ShapeDtypeStruct]:
    batch, sharding = _batch_shape(leaves, axes), meshes.sharding_of(leaves, axes)
    shaped = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    return [shaped(batch + x.shape, x.dtype) for x in call.results.values()]


def _batched(leaves: Any, dims: Any, *, call: _Call, axes: int) -> tuple[Any, list[int]]:
    moved = [
        x[None] if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(leaves, dims, strict=True)
    ]
    if not all(isinstance(x.shape[0], int) for x in moved):
        raise TypeError(
            "lj.run lays out its runs when it is compiled, so their number cannot be symbolic. "
            "Export it for a fixed number of runs"
        )
    results = _primitive()(*moved, call=call, axes=axes + 1)
    return results, [0] * len(results)


def _split(*leaves: Array, call: _Call, axes: int, mesh: AbstractMesh) -> list[Array]:
    share = functools.partial(_primitive(), call=call, axes=axes)
    keys = _batch_shape(call.structure.unflatten(leaves[: call.structure.num_leaves]).stream, axes)
    return meshes.split(share, leaves, _batch_shape(leaves, axes), keys, mesh)


@functools.partial(jax.jit, static_argnames=("call", "axes"))
def _compiled(*leaves: Array, call: _Call, axes: int) -> list[Array]:
    return _primitive()(*leaves, call=call, axes=axes)


def _eager(*leaves: Array, call: _Call, axes: int) -> list[Array]:
    with hosting(hosts := hosts_in(call.shapes.env)):
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return _over_tiles(*map(jnp.asarray, leaves), call=call, axes=axes, platform="cpu")
        results = _compiled(*leaves, call=call, axes=axes)
        return jax.block_until_ready(results) if hosts else results


@meshes.on_any_mesh
@functools.partial(jax.jit, static_argnames=("call", "axes"))
def _plain(*leaves: Array, call: _Call, axes: int) -> list[Array]:
    """Play one run without the primitive, and leave any more to the caller's own vmap."""
    call = dataclasses.replace(call, resources=dataclasses.replace(call.resources, layout="plain"))
    return in_float64(functools.partial(_over_tiles, call=call, axes=axes, platform="cpu"))(*leaves)


@functools.cache
def _primitive() -> Callable[..., list[Array]]:
    try:
        internals.try_primitive()
    except Exception as error:
        layouts.warn_of_plain("of lj.run", error)
        return _plain
    rules = {"shapes": _results, "batched": _batched, "split": _split, "lowered": _over_tiles}
    return internals.primitive("lsvi_run", eager=_eager, **rules)
