"""Carry a piece forward, a tile at a time."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lsvi_jax.backends.plain import PADDING
from lsvi_jax.primitives.precision import float64_scope
from lsvi_jax.primitives.pytrees import signature
from lsvi_jax.results.pieces import Piece, join
from lsvi_jax.rollout import Run
from lsvi_jax.sweeps.footprint import capacity, footprint
from lsvi_jax.sweeps.program import Program, Settings, program_for
from lsvi_jax.sweeps.request import Request
from lsvi_jax.sweeps.resuming import resumed_state
from lsvi_jax.sweeps.states import Named
from lsvi_jax.sweeps.tiling import EAGER, Tiling, balanced


def tile_program(
    request: Request, tiling: Tiling, runs: np.ndarray, devices: Sequence[Any] | None = None
) -> tuple[Program, Run]:
    """Return the program for a tile that holds `runs`, and its inputs on the host."""
    padded = np.pad(runs, (0, tiling.width - len(runs)), mode="edge")
    inputs, size = request.inputs(padded, shared=tiling.shared), footprint(request, runs[0])
    inputs.stream[len(runs) :, 0] = PADDING
    state = {
        k: jax.ShapeDtypeStruct((len(padded), *x.shape), x.dtype) for k, x in size.shapes.items()
    }
    devices = tuple(devices or jax.local_devices(backend=tiling.platform)[: tiling.devices])
    keep = frozenset(request.config.keep) - {"state"}
    settings = Settings(tiling.layout, tiling.shared, devices, tiling.stops, keep)
    key = signature(inputs), signature(state), size.structure
    return program_for(
        key, settings, inputs, state, capacity(inputs, request.config.episodes)
    ), inputs


def fitted(request: Request, tiling: Tiling, run: int, **where: Any) -> Tiling:
    """Return `tiling`, with smaller tiles if the compiled program needs more than it may take."""
    while (
        used := tile_program(request, tiling, np.array([run]), **where)[0].memory()
    ) > tiling.memory:
        if tiling.tile == 1:
            raise ValueError(
                f"one run needs {used:,} bytes of memory and may take {tiling.memory:,}, its "
                "thread's part of the budget. Raise max_memory, or record or keep less"
            )
        tile = balanced(tiling.tile, max(1, tiling.tile * tiling.memory // used))
        tiling = dataclasses.replace(tiling, tile=tile)
    return tiling


def _placed(request: Request, program: Program, inputs: Run) -> Run:
    """Put a tile's inputs on the devices. What all runs share stays there for the next tile."""
    if not program.settings.shared:
        return program.place(inputs, program.specs[0])
    source, mesh, kept = request.on_device.get("world", (None, None, ()))
    if source is not inputs.world or mesh != program.mesh:
        kept = program.place((inputs.world, inputs.observer), program.whole)
        request.on_device["world"] = inputs.world, program.mesh, kept
    agent, stream = program.place((inputs.agent, inputs.stream), program.split)
    return Run(kept[0], agent, stream, kept[1])


def _state_of(piece: Piece, request: Request, program: Program, inputs: Run) -> Named:
    """Return a tile's state on the devices, in memory that a call may consume."""
    owner, spare = request.on_device.pop(threading.get_ident(), (None, None))

    @functools.cache
    def first() -> Named:
        blank = spare
        if owner is not program:
            zeros = {name: np.zeros(x.shape, x.dtype) for name, x in program.state.items()}
            blank = program.place(zeros, program.split, may_alias=False)
        return program.start(inputs, blank, capacity(inputs, request.config.episodes))

    if not piece.done:
        return first()
    state = resumed_state(request, piece, program.state, first)
    return program.place(state, program.split, may_alias=False)  # the original may yet be saved


def _advance_tile(request: Request, tiling: Tiling, piece: Piece, until: int) -> Piece:
    config, count = request.config, len(piece.runs)
    program, inputs = tile_program(request, tiling, piece.runs)
    inputs = _placed(request, program, inputs)
    state = _state_of(piece, request, program, inputs)

    first, last = np.searchsorted(config.recorded, [piece.done, until], side="right")
    edges = np.unique([piece.done, *config.recorded[first:last], until])
    parts, waiting = [], None
    for at in range(0, len(edges) - 1, tiling.stops):
        state, part = program.advance(inputs, state, edges[at : at + tiling.stops + 1])
        # One call's records travel to the host while the next call runs.
        parts += [] if waiting is None else [jax.device_get(waiting)]
        waiting = part
    parts.append(jax.device_get(waiting))
    # The slices drop padding, and the stop at `until` if that is not a recorded episode.
    records = {
        name: np.concatenate([part[name][:count] for part in parts], axis=1)[
            :, : last - first
        ].copy()
        for name in parts[0]
    }
    if until < config.episodes:
        return Piece(piece.runs, until, records, state=state)
    finals = (
        program.finish(inputs, state, until) if {"q_values", "weights"} & {*config.keep} else {}
    )
    kept = state if "state" in config.keep else {}
    if not kept:
        request.on_device[threading.get_ident()] = program, state
    return Piece(piece.runs, until, records, finals, kept).on_host()


def advance(request: Request, tiling: Tiling, piece: Piece, until: int) -> Piece:
    """Return `piece` at episode `until`, with only the records made on the way there."""
    with float64_scope(), jax.disable_jit(tiling.layout == EAGER):
        size = footprint(request, piece.runs[0])
        if (key := (tiling, size.structure, signature(size.shapes))) not in request.on_device:
            request.on_device[key] = fitted(request, tiling, piece.runs[0])
        tiling, tiles = request.on_device[key], [piece]
        if len(piece.runs) > tiling.width:
            piece, starts = piece.on_host(), range(0, len(piece.runs), tiling.width)
            tiles = [piece.rows(slice(at, at + tiling.width)) for at in starts]
        return join([_advance_tile(request, tiling, tile, until) for tile in tiles])
