"""Compile the functions that a tile of runs goes through."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from lsvi_jax import rollout
from lsvi_jax.kernels.compilation import single_kernel
from lsvi_jax.kernels.indexing import put, take
from lsvi_jax.rollout import Run, RunState
from lsvi_jax.worlds.finite import FiniteWorld

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Higher levels unroll short loops into scalar code before they can be vectorised.
    "xla_backend_optimization_level": 1,
    # Every core already has its own chunk; splitting operations further only adds waiting.
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
PADDING = 2**32 - 1  # the instance number of the runs that fill up a tile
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


class Program:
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
        stops = jnp.where(run.stream[0] == np.uint32(PADDING), 0, stops)
        return (single_kernel(loop) if is_native(run.world) else loop)(stops, run, state, edges)

    def finish(self, run: Run, state: RunState, done: jax.Array) -> Any:
        return rollout.final_records(run, state, done, self.keep)


def is_native(world: rollout.World) -> bool:
    """Say whether a run can be one kernel. A simulator's code may use any operation at all."""
    return isinstance(world, FiniteWorld) and jax.default_backend() == "cpu"


@functools.lru_cache(maxsize=128)
def _program(shapes: Any, stops: int, *settings: Any) -> Program:
    return Program(*settings)


@functools.lru_cache(maxsize=128)
def state_shapes(program: Program, shapes: Any) -> Any:
    structure, leaves = shapes
    inputs = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
    return jax.eval_shape(over_runs(program.start, "wide", program.shared), inputs, None, None)[0]


def program_for(shapes: Any, stops: int, *settings: Any) -> Program:
    """Return the one `Program(*settings)` for inputs of these shapes."""
    with _compiling:
        return _program(shapes, stops, *settings)
