"""Compile the functions that a tile of runs goes through."""

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from lsvi_jax import records, rollout
from lsvi_jax.backends import layouts, plain
from lsvi_jax.backends.plain import Function
from lsvi_jax.records import Records
from lsvi_jax.rollout import Run
from lsvi_jax.sweeps.states import Named, named, restored
from lsvi_jax.sweeps.tiling import EAGER

_compiling = threading.RLock()


class Settings(NamedTuple):
    layout: str
    shared: bool
    devices: Sequence[Any]
    stops: int
    keep: frozenset[str]


class Program:
    """The compiled functions for tiles of one shape. `runs` and `state` hold only shapes."""

    def __init__(self, settings: Settings, runs: Run, state: Named, episodes: int) -> None:
        self.settings, self.episodes = settings, episodes
        devices = np.array(settings.devices)
        self.mesh = jax.sharding.Mesh(devices, ("runs",), axis_types=(AxisType.Auto,))
        self.split, self.whole = PartitionSpec("runs"), PartitionSpec()
        parts: Any = (
            self.whole if settings.shared else self.split,
            self.split,
            self.split,
            self.whole,
        )
        self.specs = Run(*parts), self.split, self.whole
        self.state = self._placed_like(state, self.split)
        self._runs = self._placed_like(runs, self.specs[0])
        self._compiled: dict[Any, Any] = {}

    def _shardings(self, specs: Any) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def _placed_like(self, tree: Any, specs: Any) -> Any:
        def one(x: Any, sharding: Any) -> Any:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return jax.tree.map(one, tree, jax.tree.broadcast(self._shardings(specs), tree))

    def place(self, tree: Any, specs: Any, **options: Any) -> Any:
        return jax.device_put(tree, jax.tree.broadcast(self._shardings(specs), tree), **options)

    def start(self, runs: Run, spare: Named, episodes: int) -> Named:
        """Return the first states, in the memory of spare ones: fresh pages are slow to touch."""

        def start(run: Run, spare: Named, common: None) -> tuple[Named, None]:
            return named(rollout.start(run, episodes)), None

        return self._function(("start", episodes), start, None, "plain")(runs, spare, None)[0]

    def advance(self, runs: Run, state: Named, edges: np.ndarray) -> tuple[Named, Records]:
        """Play on to each of at most `stops` further edges. The call consumes `state`."""
        padded = np.pad(edges, (0, self.settings.stops + 1 - len(edges)), mode="edge")
        common = self.place((np.int32(len(edges) - 1), padded.astype(np.int32)), self.whole)
        return self.advancing()(runs, state, common)

    def advancing(self) -> Any:
        def advance(run: Run, arrays: Named, common: tuple[Any, Any]) -> tuple[Named, Records]:
            state, (stops, edges) = restored(arrays, run, self.episodes), common
            state, recorded = records.advance(run, state, edges, stops, self.settings.keep)
            return named(state), recorded

        common = np.int32(0), np.zeros(self.settings.stops + 1, np.int32)
        return self._function("advance", advance, common, self.settings.layout)

    def finish(self, runs: Run, state: Named, done: int) -> Records:
        def finish(run: Run, arrays: Named, done: jax.Array) -> tuple[Named, Records]:
            state = restored(arrays, run, self.episodes)
            return {}, records.final_records(run, state, done, self.settings.keep)

        function = self._function("finish", finish, np.int32(0), "plain", consumes=False)
        return function(runs, state, self.place(np.int32(done), self.whole))[1]

    def memory(self) -> int:
        """Return the bytes that a call of `advance` takes on each device."""
        return self._memory

    @functools.cached_property
    def _memory(self) -> int:  # asking takes as long as a small sweep
        found = None if self.settings.layout == EAGER else self.advancing().memory_analysis()
        if found is None:
            return 0
        arrays = found.argument_size_in_bytes + found.output_size_in_bytes
        return arrays - found.alias_size_in_bytes + found.temp_size_in_bytes

    def _function(
        self, name: Any, one: Function, common: Any, layout: str, consumes: bool = True
    ) -> Any:
        shared, platform = self.settings.shared, self.settings.devices[0].platform
        if self.settings.layout == EAGER:
            return plain.in_python(one, shared)

        def compiled(function: Function, options: dict[str, Any]) -> Any:
            if self.mesh.size > 1:
                specs = {"in_specs": self.specs, "out_specs": self.split}
                function = jax.shard_map(function, mesh=self.mesh, **specs, check_vma=False)  # pyright: ignore[reportCallIssue, reportArgumentType]
            jitted = jax.jit(
                function,
                out_shardings=self._shardings(self.split),
                donate_argnums=1 if consumes else (),
                keep_unused=True,
            )
            arguments = self._runs, self.state, self._placed_like(common, self.whole)
            return jitted.lower(*arguments).compile(options)

        with _compiling:
            if name not in self._compiled:
                self._compiled[name] = layouts.build(compiled, one, layout, shared, platform)
            return self._compiled[name]


@functools.lru_cache(maxsize=128)
def _slot(key: Hashable) -> list[Program]:
    return []


def program_for(
    key: Hashable, settings: Settings, runs: Run, state: Named, episodes: int
) -> Program:
    """Return the one `Program` for these settings and the shapes that `key` stands for."""
    with _compiling:
        if not (slot := _slot((key, settings))):
            slot.append(Program(settings, runs, state, episodes))
        return slot[0]
