"""Carry a piece forward, a tile at a time."""

import threading
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from lsvi_jax import rollout
from lsvi_jax.kernels.compilation import float64_scope
from lsvi_jax.results.pieces import Arrays, Piece, join
from lsvi_jax.rollout import Run, RunState
from lsvi_jax.sweeps.layout import Layout, history_capacity, signature
from lsvi_jax.sweeps.program import PADDING, Program, program_for, state_shapes
from lsvi_jax.sweeps.request import Request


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


def _placed(request: Request, program: Program, inputs: Run) -> Run:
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
    piece: Piece, request: Request, program: Program, inputs: Run, template: RunState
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
    inputs.stream[count:, 0] = PADDING
    shapes, settings = signature(inputs), (layout.kind, layout.shared, layout.devices, keep)
    program = program_for(shapes, layout.stops, *settings, history_capacity(request))
    inputs = _placed(request, program, inputs)
    state = _state_of(piece, request, program, inputs, state_shapes(program, shapes))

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
