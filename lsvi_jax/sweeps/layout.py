"""How runs are laid out on the hardware, and how many fit in memory.

- serial: one run after another, each as one native loop that keeps its data in cache.
- tiled: a few runs under vmap, so that a large feature table is read once for all of them.
- wide: as many runs under vmap as memory allows, which is what a GPU wants.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from lsvi_jax import rollout
from lsvi_jax.kernels.compilation import float64_scope
from lsvi_jax.sweeps.machine import Machine
from lsvi_jax.sweeps.request import Request

LAYOUTS = ("serial", "tiled", "wide")
_CPU_TILE = 16
_WIDE_TILE = 16384
# Features in float32, beyond which a run on its own waits for them to come from memory.
_CACHE_BYTES = 2**19


def nbytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def signature(tree: Any) -> Any:
    """Return what a compilation depends on."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((x.shape, x.dtype) for x in leaves)


class Footprint(NamedTuple):
    """The bytes of one run."""

    world: int
    state: int
    plan: int
    record: int  # at one episode
    finals: int

    def output(self, records: int) -> int:
        return self.record * records + self.finals


_footprints: dict[Any, Footprint] = {}


def history_capacity(request: Request) -> int:
    """Return the episodes that a state must hold. A finite model's state holds none."""
    return 0 if request.config.exact_regret else request.config.episodes


def footprint(request: Request, run: int) -> Footprint:
    """Measure a run by tracing it, which compiles nothing."""
    stacked = request.inputs(np.array([run]), shared=True)
    agent, stream = jax.tree.map(lambda x: x[0], (stacked.agent, stacked.stream))
    inputs, keep = rollout.Run(stacked.world, agent, stream), frozenset(request.config.keep)
    key = signature(inputs), keep, history_capacity(request)

    def shapes(run: rollout.Run, k: jax.Array) -> Any:
        state = rollout.start(run, history_capacity(request))
        records = rollout.advance(run, state, jax.numpy.stack([k, k]), k, keep)[1]
        plan = rollout.fresh_plan(run, state, k)
        return run.world, state, plan, records, rollout.final_records(run, state, k, keep)

    if key not in _footprints:
        with float64_scope():
            _footprints[key] = Footprint(*map(nbytes, jax.eval_shape(shapes, inputs, np.int32(0))))
    return _footprints[key]


@dataclasses.dataclass(frozen=True)
class Layout:
    kind: str
    shared: bool  # whether a chunk's runs are all of one instance
    tile: int  # runs in one call, on each device
    devices: int
    stops: int  # records in one call
    threads: int  # chunks at work at once
    chunk: int  # runs in a chunk: several tiles if runs are short
    episode_seconds: float  # a first guess at one episode of one run

    @property
    def width(self) -> int:
        return self.tile * self.devices


def _power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _run_seconds(request: Request, size: Footprint, kind: str) -> float:
    """Guess the time of one episode of one run from the bytes that it reads."""
    task = request.models[0].task
    read = size.state + size.plan + 3 * task.horizon * nbytes(task.features) // 5
    return (read / 1e12) if kind == "wide" else (task.horizon * 5e-7 + read / 1e10)


def choose_layout(
    request: Request,
    first: int,
    count: int,
    machine: Machine,
    kind: str | None,
    budget: int,
    chunk_seconds: float,
) -> Layout:
    """Lay out `count` runs like run number `first`: one agent, on models of one structure."""
    config, size = request.config, footprint(request, first)
    task = request.models[config.position(np.array([first]), "instance")[0]].task
    each = config.runs // (len(request.agents) * len(request.models))
    if kind is None and machine.backend != "cpu":
        kind = "wide"
    shared = not config.family or not config.exact_regret or each >= (4096 if kind == "wide" else 8)
    if kind is None:
        # Judged on the whole sweep, so that a resumed one rounds exactly as it began.
        large = task.features is not None and task.features.columns.nbytes > _CACHE_BYTES
        kind = "tiled" if large and each >= 8 else "serial"

    stops = 1 << max(0, (2**13 // size.record).bit_length() - 1)
    if kind == "wide":
        stops = min(stops, _power_of_two_above(config.records))
    # A state exists as a call's input, its working copy, its output and the last checkpoint.
    working = (
        4 * size.state + 3 * size.plan + 2 * stops * size.record + 2 * size.world * (not shared)
    )
    need = working + 3 * size.output(config.records)
    fixed = 2 * size.world * shared
    if budget < need + fixed:
        raise ValueError(
            f"one run needs about {need + fixed:,} bytes of memory and the budget is {budget:,}. "
            "Raise max_memory, or record or keep less"
        )
    devices = min(machine.devices, budget // (need + fixed))
    threads = min(machine.threads, budget // (devices * (need + fixed)))
    room = (budget // (threads * devices) - fixed) // need
    threads *= machine.workers
    if kind == "serial":
        wanted = min(_CPU_TILE, max(1, 2**25 // working))
    else:
        whole = each if shared else count
        wanted = min(_WIDE_TILE if kind == "wide" else _CPU_TILE, -(-whole // (threads * devices)))
    if devices > 1:
        wanted = min(wanted, -(-config.runs // devices))
    tile = min(wanted, room)

    seconds = _run_seconds(request, size, kind)
    tiles = int(chunk_seconds / (seconds * tile * config.episodes))
    chunk = tile * devices * max(1, min(tiles, room // tile, count // (8 * threads * tile)))
    if kind == "serial":
        chunk = min(chunk, -(-count // threads))
    return Layout(kind, shared, tile, devices, stops, threads, chunk, seconds / devices)
