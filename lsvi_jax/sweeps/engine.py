"""Compile a tile of runs, and carry a piece forward through it."""

import functools
import threading
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from lsvi_jax import rollout
from lsvi_jax.envs.world import FiniteWorld
from lsvi_jax.kernels.compilation import float64_scope, single_kernel
from lsvi_jax.kernels.indexing import put, take
from lsvi_jax.results.pieces import Arrays, Piece, join
from lsvi_jax.rollout import Run, RunState
from lsvi_jax.sweeps.layout import Layout, history_capacity, signature
from lsvi_jax.sweeps.request import Request

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Higher levels unroll short loops into scalar code before they can be vectorised.
    "xla_backend_optimization_level": 1,
    # Every core already has its own chunk; splitting operations further only adds waiting.
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
_PADDING = 2**32 - 1  # the instance number of the runs that fill up a tile
_compiling = threading.Lock()


def over_runs(function: Callable[..., Any], kind: str, shared: bool) -> Callable[..., Any]:
    """Turn `function(run, own, common)` of one run into a function of a stack of runs."""
    if kind != "serial":
        axes: Any = Run(None if shared else 0, 0, 0)  # pyright: ignore[reportArgumentType]
        return jax.vmap(function, (axes, 0, None))

    def serial(runs: Run, own: Any, common: Any) -> Any:
        def one(i: jax.Array) -> Any:
            return function(_one_run(runs, i, shared), _row(own, i), common)

        return jax.lax.map(one, jnp.arange(len(runs.stream)))

    return serial


def _row(tree: Any, i: Any) -> Any:
    return jax.tree.map(lambda x: take(x, i), tree)


def _one_run(runs: Run, i: Any, shared: bool) -> Run:
    world = runs.world if shared else _row(runs.world, i)
    return Run(world, _row(runs.agent, i), _row(runs.stream, i))


def _in_turn(function: Callable[..., Any], shared: bool) -> Callable[..., Any]:
    """Like the serial `over_runs`, but each new state takes the place of the old one."""

    def serial(runs: Run, states: RunState, common: Any) -> Any:
        def one(states: RunState, i: jax.Array) -> Any:
            state, records = function(_one_run(runs, i, shared), _row(states, i), common)
            return jax.tree.map(lambda rows, row: put(rows, row, i), states, state), records

        return jax.lax.scan(one, states, jnp.arange(len(runs.stream)))

    return serial


class _Program:
    """The compiled functions for tiles of one shape."""

    def __init__(
        self, kind: str, shared: bool, devices: int, keep: frozenset[str], capacity: int
    ) -> None:
        self.kind, self.shared, self.keep, self.capacity = kind, shared, keep, capacity
        self.mesh = jax.make_mesh(
            (devices,), ("runs",), (AxisType.Auto,), devices=jax.local_devices()[:devices]
        )
        self.split, whole = PartitionSpec("runs"), PartitionSpec()
        runs: Any = Run(whole if shared else self.split, self.split, self.split)  # pyright: ignore[reportArgumentType]
        self.specs = (runs, self.split, whole)
        self._compiled: dict[str, Any] = {}

    def place(self, tree: Any, specs: Any) -> Any:
        return jax.device_put(tree, jax.tree.map(lambda s: NamedSharding(self.mesh, s), specs))

    def __call__(self, name: str, runs: Run, own: Any, common: Any) -> Any:
        """Call a method for a tile. `runs` and `own` must have been placed."""
        arguments = runs, own, self.place(common, self.specs[2])
        with _compiling:
            if name not in self._compiled:
                function = getattr(self, name)
                if name != "finish" and self.kind == "serial":
                    function = _in_turn(function, self.shared)
                else:
                    function = over_runs(function, self.kind, self.shared)
                if self.mesh.size > 1:
                    function = jax.shard_map(
                        function,
                        mesh=self.mesh,
                        in_specs=self.specs,
                        out_specs=self.split,
                        check_vma=False,
                    )
                options = _CPU_OPTIONS if jax.default_backend() == "cpu" else None
                jitted = jax.jit(
                    function,
                    out_shardings=NamedSharding(self.mesh, self.split),
                    donate_argnums=() if name == "finish" else 1,
                    keep_unused=True,
                    compiler_options=options,
                )
                self._compiled[name] = jitted.lower(*arguments).compile()
        return self._compiled[name](*arguments)

    def start(self, run: Run, spare: RunState | None, common: None) -> tuple[RunState, None]:
        """Return the first state, in the memory of a spare one: fresh pages are slow to touch."""
        return rollout.start(run, self.capacity), None

    def advance(self, run: Run, state: RunState, common: tuple[Any, Any]) -> Any:
        edges, stops = common

        def loop(stops: jax.Array, run: Run, state: RunState, edges: jax.Array) -> Any:
            return rollout.advance(run, state, edges, stops, self.keep)

        if self.kind != "serial":
            return loop(stops, run, state, edges)
        # One at a time, padding can simply be skipped.
        stops = jnp.where(run.stream[0] == np.uint32(_PADDING), 0, stops)
        return (single_kernel(loop) if is_native(run.world) else loop)(stops, run, state, edges)

    def finish(self, run: Run, state: RunState, done: jax.Array) -> Any:
        return rollout.final_records(run, state, done, self.keep)


def is_native(world: rollout.World) -> bool:
    """Say whether a run can be one kernel. A simulator's code may use any operation at all."""
    return isinstance(world, FiniteWorld) and jax.default_backend() == "cpu"


@functools.lru_cache(maxsize=128)
def _program(shapes: Any, stops: int, *settings: Any) -> _Program:
    return _Program(*settings)


def _named(state: RunState) -> Arrays:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _fit(array: Any, shape: tuple[int, ...]) -> Any:
    """Pad or cut a stored array: a tile may be wider, and a longer simulation has more history."""
    if array.shape == shape:
        return array
    fitted = np.zeros(shape, array.dtype)
    common = tuple(slice(min(sizes)) for sizes in zip(array.shape, shape, strict=True))
    fitted[common] = np.asarray(array)[common]
    return fitted


@functools.lru_cache(maxsize=128)
def _state_shapes(program: _Program, shapes: Any) -> Any:
    structure, leaves = shapes
    inputs = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    return jax.eval_shape(over_runs(program.start, "wide", program.shared), inputs, None, None)[0]


def _placed(request: Request, program: _Program, inputs: Run) -> Run:
    """Put a tile's inputs on the devices. A shared world stays there for the next tile."""
    specs = program.specs[0]
    if not program.shared:
        return program.place(inputs, specs)
    source, mesh, world = request.on_device.get("world", (None, None, None))
    if source is not inputs.world or mesh != program.mesh:
        world = program.place(inputs.world, specs.world)
        request.on_device["world"] = inputs.world, program.mesh, world
    return Run(cast(rollout.World, world), *program.place(inputs[1:], program.split))


def _state_of(
    piece: Piece, request: Request, program: _Program, inputs: Run, template: RunState
) -> RunState:
    """Return a tile's state on the devices, in memory that a call may consume."""
    sharding = NamedSharding(program.mesh, program.split)
    owner, spare = request.on_device.pop(threading.get_ident(), (None, None))
    if piece.done:
        leaves = [_fit(piece.state[name], x.shape) for name, x in _named(template).items()]
        state = jax.tree.unflatten(jax.tree.structure(template), leaves)
        return jax.device_put(state, sharding, may_alias=False)  # the original may yet be saved
    if owner is not program:
        spare = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=sharding), template)
    return program("start", inputs, spare, None)[0]


def _advance_tile(request: Request, layout: Layout, piece: Piece, until: int) -> Piece:
    config, count = request.config, len(piece.runs)
    keep = frozenset(config.keep) - {"state"}
    runs = np.pad(piece.runs, (0, layout.width - count), mode="edge")
    inputs = request.inputs(runs, shared=layout.shared)
    inputs.stream[count:, 0] = _PADDING
    shapes, settings = signature(inputs), (layout.kind, layout.shared, layout.devices, keep)
    with _compiling:
        program = _program(shapes, layout.stops, *settings, history_capacity(request))
    inputs = _placed(request, program, inputs)
    state = _state_of(piece, request, program, inputs, _state_shapes(program, shapes))

    first, last = np.searchsorted(config.recorded, [piece.done, until], side="right")
    edges = np.unique([piece.done, *config.recorded[first:last], until]).astype(np.int32)
    parts = []
    for at in range(0, len(edges) - 1, layout.stops):
        some = edges[at : at + layout.stops + 1]
        padded = np.pad(some, (0, layout.stops + 1 - len(some)), mode="edge")
        state, part = program("advance", inputs, state, (padded, np.int32(len(some) - 1)))
        parts.append(part)
    # The slice drops padding, and the stop at `until` if that is not a recorded episode.
    records = {
        name: np.concatenate([np.asarray(p[name])[:count] for p in parts], axis=1)[
            :, : last - first
        ]
        for name in parts[0]
    }
    records = {name: x.copy() for name, x in records.items()}
    if until < config.episodes:
        return Piece(piece.runs, until, records, state=_named(state))
    finals = {}
    if keep & {"q_values", "weights"}:
        finals = program("finish", inputs, state, np.int32(until))
    kept = _named(state) if "state" in config.keep else {}
    if not kept:
        request.on_device[threading.get_ident()] = program, state
    return Piece(piece.runs, until, records, finals, kept).on_host()


def advance(request: Request, layout: Layout, piece: Piece, until: int) -> Piece:
    """Return `piece` at episode `until`, with only the records made on the way there."""
    tiles = [piece]
    if len(piece.runs) > layout.width:
        piece, starts = piece.on_host(), range(0, len(piece.runs), layout.width)
        tiles = [piece.rows(slice(at, at + layout.width)) for at in starts]
    with float64_scope():
        return join([_advance_tile(request, layout, tile, until) for tile in tiles])
