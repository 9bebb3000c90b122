"""Choose a layout for some runs, and cut them into tiles that fit the memory.

A tile is the runs of one compiled call. docs/performance.md describes the layouts.
"""

import dataclasses

import jax
import numpy as np

from lsvi_jax.primitives.pytrees import nbytes
from lsvi_jax.sweeps.footprint import Footprint, footprint
from lsvi_jax.sweeps.machine import Machine
from lsvi_jax.sweeps.request import Request
from lsvi_jax.task import Task

EAGER = "eager"  # under jax.disable_jit, whatever was asked for
_CPU_TILE = 16
_WIDE_TILE = 16384
_LANES = 16  # float32 numbers in the widest vector
_MOST_LANES = 64
_CACHE_BYTES = 640_000  # what a usual second-level cache holds beside everything else


@dataclasses.dataclass(frozen=True)
class Tiling:
    layout: str
    platform: str
    shared: bool  # whether a chunk's runs are all of one instance
    tile: int  # runs in one call, on each device
    devices: int
    stops: int  # records in one call
    threads: int  # chunks at work at once
    chunk: int  # runs in a chunk: several tiles if runs are short
    memory: int  # that one call may take on each device
    episode_seconds: float  # a first guess at one episode of one run

    @property
    def width(self) -> int:
        return self.tile * self.devices

    def cut(self, runs: np.ndarray) -> list[np.ndarray]:
        """Return `runs` in chunks."""
        count = -(-len(runs) // self.chunk)
        if self.layout == "serial" and count > self.threads:
            # A serial tile's padding is skipped, so equal chunks let all threads finish together.
            return np.array_split(runs, min(len(runs), count + -count % self.threads))
        return [runs[at : at + self.chunk] for at in range(0, len(runs), self.chunk)]


def balanced(runs: int, most: int) -> int:
    """Return the size of the fewest equal tiles of at most `most` that hold `runs`."""
    return -(-runs // -(-runs // most))


def _power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _cpu_layout(task: Task, lane: int, runs: int, each: int, hands: int, observed: bool) -> str:
    """Choose for `runs` that take `lane` bytes each, on `hands` threads. `each` share a model.

    It is judged on the whole sweep, so that a resumed one rounds exactly as it began.
    """
    if task.states is None:
        return "serial"
    # A vector of runs costs as much as 8 to 10 serial ones in a tiny model, and 16 in one that
    # fills the cache. An observer's own products would keep a serial run out of its native loop.
    tiny = lane * 2 * _LANES <= _CACHE_BYTES
    worth = 2 if observed else _LANES if not tiny else 8 if task.tabular else 10
    least = max(worth * hands, 4 if observed else _LANES)
    if lane * _LANES <= 1.6 * _CACHE_BYTES and runs >= least:
        return "lanes"
    large = task.features is not None and 2 * task.features.columns[0].nbytes > _CACHE_BYTES
    return "tiled" if large and each >= 8 else "serial"


def _run_seconds(task: Task, size: Footprint, layout: str) -> float:
    """Guess the time of one episode of one run from the bytes that it reads."""
    read = (
        size.state
        + size.plan
        + (task.features is not None) * nbytes(task.features) * task.horizon * 3 // 5
    )
    if layout == "wide":
        return read / 1e12
    return read / 1e10 + (0 if layout == "lanes" else task.horizon * 5e-7)


def choose_tiling(
    request: Request,
    first: int,
    count: int,
    machine: Machine,
    layout: str | None,
    budget: int,
    chunk_seconds: float,
) -> Tiling:
    """Lay out `count` runs like run number `first`: one agent, on models of one structure."""
    config, size = request.config, footprint(request, first)
    task = request.models[request.model_of(np.array([first]))[0]].task
    each = config.runs // (len(request.agents) * len(request.models))
    if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        layout = EAGER
    elif layout is None and machine.backend != "cpu":
        layout = "wide"
    elif layout is None:
        lane = size.state + size.world * (config.family and each < _LANES)
        hands = machine.threads * machine.devices * machine.workers
        layout = _cpu_layout(task, lane, count, each, hands, request.observer is not None)
    enough = {"wide": 4096, "lanes": _LANES}.get(layout, 8)
    shared = not config.family or not config.exact_regret or each >= enough

    stops = 1 << max(0, (2**13 // size.record).bit_length() - 1)
    if layout in ("wide", EAGER):
        stops = min(stops, _power_of_two_above(config.records))
    # On a CPU a state exists as a call's input, its working copy, its output and the last
    # checkpoint. This is a first guess: the engine asks the compiled program.
    copies = 4 * size.state + 3 * size.plan if machine.backend == "cpu" else size.state
    working = copies + 2 * stops * size.record + 2 * size.world * (not shared)
    need = working + 3 * size.output(config.records) * (machine.backend == "cpu")
    fixed = 2 * (size.world * shared + nbytes(request.observer))
    if budget < need + fixed:
        raise ValueError(
            f"one run needs about {need + fixed:,} bytes of memory and the budget is {budget:,}. "
            "Raise max_memory, or record or keep less"
        )
    devices = 1 if layout == EAGER else min(machine.devices, budget // (need + fixed))
    threads = 1 if layout == EAGER else min(machine.threads, budget // (devices * (need + fixed)))
    memory = budget // (threads * devices)
    room = (memory - fixed) // need
    # A GPU's second thread only keeps it busy while the first copies records to the host.
    hands = machine.workers * devices * (threads if machine.backend == "cpu" else 1)
    whole, threads = each if shared else count, threads * machine.workers
    if layout == "serial":
        tile = min(
            _CPU_TILE,
            max(1, 2**25 // working),
            room,
            -(-config.runs // devices) if devices > 1 else room,
        )
    elif layout == "lanes":
        vectors = min(_MOST_LANES, max(_LANES, _CACHE_BYTES // size.state)) // _LANES
        tile = min(room, _LANES * balanced(-(-min(whole, -(-count // hands)) // _LANES), vectors))
    else:
        most = {"wide": _WIDE_TILE, EAGER: 1}.get(layout, _CPU_TILE)
        tile = balanced(-(-whole // hands), min(most, room))

    seconds = _run_seconds(task, size, layout)
    tiles = int(chunk_seconds / (seconds * tile * config.episodes))
    chunk = tile * devices * max(1, min(tiles, room // tile, count // (8 * threads * tile)))
    if layout == "serial":
        chunk = min(chunk, -(-count // threads))
    sizes = tile, devices, stops, threads, chunk, memory
    return Tiling(layout, machine.backend, shared, *sizes, seconds / devices)
