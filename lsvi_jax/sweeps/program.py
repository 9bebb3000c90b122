"""The compiled functions that a tile of runs goes through."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from lsvi_jax.backends import executables, layouts, plain
from lsvi_jax.backends.plain import Function
from lsvi_jax.primitives.control import when
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.runs.footprint import Footprint
from lsvi_jax.runs.interaction import Records, Run
from lsvi_jax.runs.loop import Loop, Named
from lsvi_jax.sweeps.tiling import EAGER, Tiling

SPLIT, WHOLE = PartitionSpec("runs"), PartitionSpec()


def _over_runs(function: Function, tiling: Tiling) -> Function:
    return (plain.in_python if tiling.layout == EAGER else plain.vmapped)(function, tiling.shared)


def first_state(loop: Loop, tiling: Tiling, runs: Run) -> Named:
    """Return the state of a tile of runs before their first round."""
    return _over_runs(lambda run, *_: (loop.start(run), {}), tiling)(runs, {}, None)[0]


class Program:
    """For tiles of runs that are shaped as `run`. Making one compiles nothing yet."""

    def __init__(self, run: Run, size: Footprint, tiling: Tiling, devices: Sequence[Any]) -> None:
        def rows(tree: Any) -> Any:
            shaped = jax.ShapeDtypeStruct
            return jax.tree.map(lambda x: shaped((tiling.width, *x.shape), x.dtype), tree)

        self.size, self.tiling, self.devices = size, tiling, tuple(devices)
        self.state: Named = rows(size.loop.state)
        env = run.env if tiling.shared else rows(run.env)
        self._runs = Run(env, rows(run.agent), rows(run.stream), run.observer)
        parts: Any = WHOLE if tiling.shared else SPLIT, SPLIT, SPLIT, WHOLE
        self.specs = Run(*parts), SPLIT, WHOLE

    @functools.cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("runs",), axis_types=(AxisType.Auto,))

    def _sharding(self, spec: PartitionSpec) -> Any:
        return NamedSharding(self._mesh, spec)

    def place(self, tree: Any, spec: PartitionSpec, **options: Any) -> Any:
        return jax.device_put(tree, self._sharding(spec), **options)

    def advance(
        self, runs: Run, state: Named, edges: np.ndarray, *, fresh: bool
    ) -> tuple[Named, Records]:
        """Play on to each of at most `stops` further edges. The call consumes `state`.

        With `fresh` the runs start anew, and `state` only lends its memory.
        """
        loop, common = self.size.loop, self._stretch(edges, fresh)
        results = loop.state, loop.of_state | loop.of_episode
        return self._call("advance", (runs, state, common), results)

    def finish(self, runs: Run, state: Named, done: int) -> Records:
        return self._call("finish", (runs, state, np.int32(done)), ({}, self.size.loop.finals))[1]

    def memory(self) -> int:
        """Compile `advance`, and return the bytes that a call of it takes on each device."""
        eager = self.tiling.layout == EAGER
        return 0 if eager else executables.executable(self.recipe("advance")).memory

    def compiled(self) -> Any:
        """Return `advance` as JAX's own object, to read what the compiler made of it."""
        return executables.inspectable(self.recipe("advance"))

    def is_compiled(self) -> bool:
        return self.tiling.layout == EAGER or executables.is_ready(self.recipe("advance"))

    def _stretch(self, edges: np.ndarray, fresh: bool) -> Any:
        padded = np.pad(edges, (0, self.tiling.stops + 1 - len(edges)), mode="edge")
        return np.bool_(fresh), (np.int32(len(edges) - 1), padded.astype(np.int32))

    def _call(self, name: str, arguments: tuple[Run, Named, Any], results: Any) -> Any:
        if self.tiling.layout == EAGER:
            return self._function(name, None)(*self.place(arguments, WHOLE))
        arrays = executables.executable(self.recipe(name)).call(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), arrays)

    def _function(self, name: str, advance: Function | None) -> Function:
        """Return a function of a tile, given `advance` in some layout."""
        loop, tiling = self.size.loop, self.tiling
        if name == "finish":
            return _over_runs(loop.finish, tiling)

        def start_and_advance(runs: Run, state: Named, common: Any) -> Any:
            state = when(common[0], lambda _: first_state(loop, tiling, runs), state)
            return (advance or _over_runs(loop.advance, tiling))(runs, state, common[1])

        return start_and_advance

    def recipe(self, name: str) -> executables.Recipe:
        size, tiling = self.size, self.tiling
        layout = tiling.layout if name == "advance" else "plain"

        def built(compiling: bool) -> tuple[Any, bool]:
            tries = []

            def finish(advance: Function, options: dict[str, Any]) -> Any:
                tries.append(advance)
                lowered = self._lowered(name, advance)
                return lowered.compile(options) if compiling else lowered

            how = layout, tiling.shared, tiling.platform
            with float64_scope(), size.tracing(layout):
                # A layout that fell back to `plain` is not stored, so that it says so again.
                return layouts.build(finish, size.loop.advance, *how), len(tries) == 1

        key = name, *size.program, layout, tiling.shared, tiling.width, tiling.stops
        steps = functools.partial(built, False), functools.partial(built, True)
        return executables.Recipe(key, self.devices, *steps, not (size.effects or size.opaque))

    def _lowered(self, name: str, advance: Function) -> Any:
        function = self._function(name, advance)
        if len(self.devices) > 1:
            specs = {"in_specs": self.specs, "out_specs": SPLIT}
            function = jax.shard_map(function, mesh=self._mesh, **specs, check_vma=False)  # pyright: ignore[reportCallIssue, reportArgumentType]
        common = self._stretch(np.zeros(1), False) if name == "advance" else np.int32(0)
        arguments = self._runs, self.state, common
        leaves, structure = jax.tree.flatten(arguments)
        specs = jax.tree.leaves(jax.tree.broadcast(self.specs, arguments))
        first = len(jax.tree.leaves(self._runs))
        # On flat arguments the program holds no class of the user's, which may be defined again.
        jitted = jax.jit(
            lambda *arrays: jax.tree.leaves(function(*structure.unflatten(arrays))),
            out_shardings=self._sharding(SPLIT),
            donate_argnums=range(first, first + len(self.state)) if name == "advance" else (),
            keep_unused=True,
        )
        return jitted.lower(
            *(
                jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding(spec))
                for x, spec in zip(leaves, specs, strict=True)
            )
        )
