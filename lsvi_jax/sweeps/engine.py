"""Carry runs of one agent, on problems of one structure, forward a tile at a time."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lsvi_jax.backends.plain import PADDING
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.results.pieces import Piece, join
from lsvi_jax.runs.interaction import Run
from lsvi_jax.runs.loop import Named
from lsvi_jax.sweeps.machine import local_devices
from lsvi_jax.sweeps.program import SPLIT, WHOLE, Program
from lsvi_jax.sweeps.resuming import resumed_state
from lsvi_jax.sweeps.table import RunTable
from lsvi_jax.sweeps.tiling import EAGER, Tiling, balanced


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
        self.states: list[tuple[Program, Named]] = []
        self.shared: tuple[Hashable, Any] = None, None  # a group and problem, and their inputs

    def state_for(self, program: Program | None) -> Named | None:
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
        self.program = Program(self._run, self.size, tiling, self._devices)
        self._fitting, self._spare, self._saved = threading.Lock(), spare or Spare(), saved
        self._group = group

    def compile(self) -> Program:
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
                self.program = Program(self._run, self.size, tiling, self._devices)
            return self.program

    def advance(self, piece: Piece, until: int) -> Piece:
        """Return `piece` at episode `until`, with only the records made on the way there."""
        tiling, tiles = self.compile().tiling, [piece]
        if len(piece.runs) > tiling.width:
            piece, starts = piece.on_host(), range(0, len(piece.runs), tiling.width)
            tiles = [piece.rows(slice(at, at + tiling.width)) for at in starts]
        with float64_scope(), jax.disable_jit(tiling.layout == EAGER):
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
