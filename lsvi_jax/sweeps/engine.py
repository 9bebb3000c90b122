"""Carry runs of one agent, on problems of one structure, through a program, a tile at a time."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from lsvi_jax.backends import executables, layouts
from lsvi_jax.models.host import hosting
from lsvi_jax.primitives.indexing import when
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.results.pieces import Piece, join
from lsvi_jax.runs.footprint import Footprint
from lsvi_jax.runs.interaction import PADDING, Function, Records, Run, hosts_in, vmapped
from lsvi_jax.runs.loop import Loop, Named
from lsvi_jax.sweeps.resuming import resumed_state
from lsvi_jax.sweeps.table import RunTable
from lsvi_jax.sweeps.tiling import EAGER, Tiling, balanced, local_devices

SPLIT, WHOLE = PartitionSpec("runs"), PartitionSpec()


def _over_runs(function: Function, tiling: Tiling) -> Function:
    return (layouts.in_python if tiling.layout == EAGER else vmapped)(function, tiling.shared)


def first_state(loop: Loop, tiling: Tiling, runs: Run) -> Named:
    """Return the state of a tile of runs before their first round."""
    return _over_runs(lambda run, *_: (loop.start(run), {}), tiling)(runs, {}, None)[0]


class TileProgram:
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

    def recipe(self, name: str) -> executables.Compilation:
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
        return executables.Compilation(key, self.devices, *steps, not (size.effects or size.opaque))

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


class Group(NamedTuple):
    """The runs that share one compilation."""

    agent: int
    problem: int  # one of theirs
    tiling: Tiling
    digest: str  # of their traced code


class Spare:
    """What tiles leave on the devices for the next ones. All the engines of a sweep share one.

    So a finished group keeps nothing there, and no more states exist than chunks are at work.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.states: list[tuple[TileProgram, Named]] = []
        self.shared: tuple[Hashable, Any] = None, None  # a group and problem, and their inputs

    def state_for(self, program: TileProgram | None) -> Named | None:
        """Give up one state, and return it if that program made it."""
        with contextlib.suppress(IndexError):
            maker, state = self.states.pop()
            return state if maker is program else None


class Engine:
    """Several threads may use one at once. A piece's state is consumed, unless it is `saved`."""

    def __init__(
        self,
        table: RunTable,
        group: Group,
        devices: Sequence[Any] | None = None,
        *,
        saved: bool = True,
        spare: Spare | None = None,
    ) -> None:
        self.table, self._run = table, table.outline(group.agent, group.problem)
        self._measure = functools.cache(functools.partial(table.footprint, *group[:2]))
        tiling, self.size = group.tiling, self._measure()
        self._devices = (devices or local_devices(tiling.platform))[: tiling.devices]
        self.program = TileProgram(self._run, self.size, tiling, self._devices)
        self._fitting, self._spare, self._saved = threading.Lock(), spare or Spare(), saved
        self._group, self.hosts = group, hosts_in(self._run.env)

    def compile(self) -> TileProgram:
        """Return the program, with smaller tiles if it needs more memory than it may take."""
        with self._fitting:
            while (used := self.program.memory()) > (tiling := self.program.tiling).memory:
                if tiling.tile == 1:
                    raise ValueError(
                        f"one run needs {used:,} bytes of memory and may take {tiling.memory:,}, "
                        "its thread's part of the budget. Raise max_memory, or record or keep less"
                    )
                tile = balanced(tiling.tile, max(1, tiling.tile * tiling.memory // used))
                tiling = dataclasses.replace(tiling, tile=tile)
                self.program = TileProgram(self._run, self.size, tiling, self._devices)
            return self.program

    def advance(self, piece: Piece, until: int) -> Piece:
        """Return `piece` at episode `until`, with only the records made on the way there."""
        tiling, tiles = self.compile().tiling, [piece]
        if len(piece.runs) > tiling.width:
            piece, starts = piece.on_host(), range(0, len(piece.runs), tiling.width)
            tiles = [piece.rows(slice(at, at + tiling.width)) for at in starts]
        with float64_scope(), jax.disable_jit(tiling.layout == EAGER), hosting(self.hosts):
            return join([self._advance_tile(tile, until) for tile in tiles])

    def _advance_tile(self, piece: Piece, until: int) -> Piece:
        table, program, count = self.table, self.program, len(piece.runs)
        first, last = np.searchsorted(table.recorded, [piece.done, until], side="right")
        edges = np.unique(np.concatenate([[piece.done], table.recorded[first:last], [until]]))
        stops = program.tiling.stops
        inputs = self._inputs(piece.runs, placed=len(edges) - 1 > stops)
        state = self._resumed(piece, inputs) if piece.done else self._blank()

        parts, waiting = [], None
        for at in range(0, len(edges) - 1, stops):
            state, part = program.advance(
                inputs, state, edges[at : at + stops + 1], fresh=not edges[at]
            )
            # One call's records travel to the host while the next call runs.
            parts += [] if waiting is None else [jax.device_get(waiting)]
            waiting = part
        parts.append(jax.device_get(waiting))

        def recorded(name: str) -> np.ndarray:
            """Drop the padding, and the stop at `until` if that is not a recorded episode."""
            rows = np.concatenate([part[name][:count, : last - first] for part in parts], axis=1)
            return np.ascontiguousarray(rows[:, : last - first])

        records = {name: recorded(name) for name in parts[0]}
        if until < table.episodes:
            return Piece(piece.runs, until, records, state=state)
        finals = program.finish(inputs, state, until) if self.size.loop.finals else {}
        if "state" not in table.keep:
            self._spare.states.append((program, state))
            state = {}
        return Piece(piece.runs, until, records, finals, state).on_host()

    def _inputs(self, runs: np.ndarray, *, placed: bool) -> Run:
        """Return a tile's inputs. What all runs share stays on the devices for the next tile.

        The rest is `placed` there for several calls. One call copies it sooner itself.
        """
        table, place, tiling = self.table, self.program.place, self.program.tiling
        inputs = table.inputs(
            np.pad(runs, (0, tiling.width - len(runs)), "edge"), shared=tiling.shared
        )
        inputs.stream[len(runs) :, 0] = PADDING
        problem = table.read(table.problem, runs[:1])[0] if tiling.shared else -1
        if (shared := self._spare.shared)[0] != (owner := (self._group, problem)):
            shared = self._spare.shared = None, None  # its memory is needed first
            common = inputs.env if tiling.shared else None, inputs.observer
            shared = self._spare.shared = owner, place(common, WHOLE)
        own = None if tiling.shared else inputs.env, inputs.agent, inputs.stream
        env, agent, stream = place(own, SPLIT) if placed else own
        return Run(shared[1][0] if tiling.shared else env, agent, stream, shared[1][1])

    def _blank(self) -> Named:
        """Return memory for a tile's state: that of the last one, as fresh pages are slow."""
        if (spare := self._spare.state_for(self.program)) is not None:
            return spare
        zeros = {name: np.zeros(x.shape, x.dtype) for name, x in self.program.state.items()}
        return self.program.place(zeros, SPLIT, may_alias=False)

    def _resumed(self, piece: Piece, inputs: Run) -> Named:
        @functools.cache
        def first() -> Named:
            return self.program.advance(inputs, self._blank(), np.zeros(1), fresh=True)[0]

        def shapes_at(episodes: int) -> Named:
            return self._measure(episodes).loop.state

        self._spare.state_for(None)  # gives way to this one
        state = resumed_state(self.table, piece, self.program.state, first, shapes_at)
        return self.program.place(state, SPLIT, may_alias=not self._saved)
