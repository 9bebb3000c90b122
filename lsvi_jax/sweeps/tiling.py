"""The hardware and its memory, and how runs are cut into tiles that fit it.

A tile is the runs of one compiled call. docs/performance.md describes the layouts.
"""

import contextlib
import dataclasses
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import joblib
import numpy as np
import proclimits
import psutil

from lsvi_jax.backends.hardware import cache_bytes, vector_lanes
from lsvi_jax.models.loop import FactoredDynamics
from lsvi_jax.primitives.pytrees import nbytes
from lsvi_jax.runs.footprint import Footprint
from lsvi_jax.runs.interaction import Run, hosts_in, models_in

_SMALL_CARD = 2**32  # bytes that nearly every GPU has


class Machine(NamedTuple):
    backend: str
    devices: int
    threads: int  # chunks at work at once
    memory: int  # the default budget, in bytes
    workers: int = 1  # processes like this one; the fields above describe each

    @classmethod
    def local(
        cls, cores: int | None = None, neighbours: int = 1, device: str | None = None
    ) -> "Machine":
        """Describe this process, which may share its host's memory with others like it."""
        devices = local_devices(device)
        host = free_memory() // (4 * neighbours)
        if devices[0].platform == "cpu":
            # XLA keeps a loop on one core, so each core is given its own chunk.
            threads = max(1, (cores or joblib.cpu_count()) // len(devices))
            return cls("cpu", len(devices), threads, min(host, threads * 2**31))
        cards = cls.accelerator(devices[0].platform, len(devices), min(map(_free_on, devices)))
        return cards._replace(memory=min(cards.memory, host))  # states and records pass through it

    @classmethod
    def single(cls, backend: str) -> "Machine":
        """Describe one device with one thread, for runs that stay there."""
        if backend == "cpu":
            return cls.local(1, device=backend)._replace(devices=1)
        free = _SMALL_CARD
        with contextlib.suppress(ValueError):  # a program may be made for a GPU that is not here
            free = min(map(_free_on, local_devices(backend)))
        return cls.accelerator(backend, 1, free)._replace(threads=1)

    @classmethod
    def accelerator(cls, backend: str, devices: int, free: int) -> "Machine":
        # One thread's chunk runs while the other's records travel to the host.
        return cls(backend, devices, 2, free * devices * 3 // 4)


def _free_on(card: Any) -> int:
    stats = card.memory_stats() or {}
    limit = stats.get("bytes_limit")  # an allocator without a limit reports 0, or nothing
    return max(0, limit - stats.get("bytes_in_use", 0)) if limit else _SMALL_CARD


def local_devices(device: str | None = None) -> list[Any]:
    """Return this process's devices of a kind: by default JAX's own choice, if that has float64.

    Inside `jax.default_device` that is the one device named, or all of the kind named.
    """
    chosen = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    device, chosen = (device or chosen, None) if isinstance(chosen, str) else (device, chosen)
    try:
        named = chosen is not None and device in (None, chosen.platform)
        devices: list[Any] = [chosen] if named else jax.local_devices(backend=device)
    except RuntimeError as error:
        remedy = '. Install the cuda extra: pip install ".[cuda]"' * (device == "gpu")
        raise ValueError(f"JAX has no {device or 'device'} to run on ({error}){remedy}") from error
    if device is not None or devices[0].platform in ("cpu", "gpu"):
        return devices
    warnings.warn(
        f"runs need float64, which JAX's {devices[0].platform} device is not known to have, so "
        "they use the CPU. Set the environment variable JAX_PLATFORMS=cpu to keep all else there",
        RuntimeWarning,
        stacklevel=2,
    )
    return local_devices("cpu")


def free_memory() -> int:
    """Return the bytes that are free on the host, and under a container's or a job's limit."""
    free, job = psutil.virtual_memory().available, proclimits.get_memory_budget()
    return free if job is None else min(free, job.limit, job.available + _active_page_cache())


def _active_page_cache() -> int:
    """Return the job's recently read files: proclimits counts them as used, yet they give way."""
    if (cgroup := proclimits.describe().memory_limit_level) is not None:
        with contextlib.suppress(OSError):  # a job on Windows has no such file
            counts = Path(cgroup, "memory.stat").read_text()
            # Version 1 of cgroups also has a total, which includes the groups below.
            sizes = re.findall(r"(?m)^(?:total_)?active_file (\d+)", counts)
            return max(map(int, sizes), default=0)
    return 0


EAGER = "eager"  # under jax.disable_jit, whatever was asked for
_CPU_TILE, _HOSTED_TILE = 16, 32
_USUAL_WIDE_TILE, _WIDEST_TILE = 1024, 16384
# One vector of runs should fit the second-level cache. A tile of several may spill into the third,
# since longer loops gain more than that loses.
_MOST_LANES, _VECTOR_IN_CACHES, _TILE_IN_CACHES = 32, 0.8, 4
_TABULAR_VECTOR_IN_CACHES = 2  # a table's short rows leave a serial run's vectors half empty
_SPARSE_VECTOR_BYTES = 2**24  # runs that share their successors gain even from the third-level one
# Padding a job to the usual tile may cost this much, since a program of its own would cost more.
_COMPILE_SECONDS = 1.0
_UNNOTICED_SECONDS, _CALL_SECONDS, _LONG_EPISODE_SECONDS = 0.1, 0.003, 4.0


@dataclasses.dataclass(frozen=True)
class Job:
    """Runs of one agent on problems of one structure."""

    run: Run  # one of them, for its shapes
    size: Footprint
    count: int
    each: int  # how many have the same problem
    records: int
    stacked: bool = False  # whether the problems are stacked already
    tailored: bool = False  # whether its program is its own anyway
    saved: bool = False  # whether its states are kept for checkpoints
    remedy: str = "Raise max_memory, or record or keep less"  # if a run does not fit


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


def _counts_in_slots(job: Job) -> bool:
    return all(model.task.slots is not None for model in models_in(job.run.env))


def _vector(job: Job) -> int:
    """Return the fewest runs side by side. With under 16, LLVM vectorises a sum of slots badly."""
    return max(vector_lanes(), 16 * _counts_in_slots(job))


def _cpu_layout(job: Job, workers: int | None) -> str:
    """Choose for a job on so many threads or, without them, for any job of this shape.

    It is judged on the whole sweep, so that a resumed one rounds exactly as it began.
    """
    if hosts_in(job.run.env):  # one call to Python then steps many runs
        return "tiled"
    # Runs side by side would all sit through each one's plans.
    if job.run.simulated or job.run.agent._rare_long_plans:
        return "serial"
    tasks = [model.task for model in models_in(job.run.env)]
    lanes, cache = _vector(job), cache_bytes() // 2  # the rest holds everything else
    # A model holds its tables in several forms, and a loop reads about half of them.
    lane = job.size.state + job.size.env // 2 * (job.each < min(lanes, job.count))
    # A vector of runs costs as much as 8 to 10 serial ones in a tiny model, and 16 in one that
    # fills the cache. A user's own products would keep a serial run out of its native loop.
    products = job.run.observer is not None or job.size.totals is not None
    tiny, tabular = lane * 2 * lanes <= cache, all(task.tabular for task in tasks)
    sparse = _counts_in_slots(job) and job.each >= min(lanes, job.count)
    cost = 8 if tiny and tabular else 10 if tiny or sparse else 16
    worth = 2 if products else lanes * cost // 16
    enough = workers is None or job.count >= max(worth * workers, 4 if products else lanes)
    room = (_TABULAR_VECTOR_IN_CACHES if tabular else _VECTOR_IN_CACHES) * cache_bytes()
    if lane * lanes <= (max(room, _SPARSE_VECTOR_BYTES) if sparse else room) and enough:
        return "lanes"
    tables = (x.columns for task in tasks if (x := task.features) is not None and x.own is None)
    # A tile reads the features once for all its runs. With few of them that saves little, unless
    # the regret reads them too, as with factors.
    nodes = jax.tree.leaves(job.run.env, is_leaf=lambda x: isinstance(x, FactoredDynamics))
    factored = any(isinstance(x, FactoredDynamics) for x in nodes)
    saved = (nbytes(x) // x.shape[0] * (1 if factored else min(x.shape[1] / 64, 1)) for x in tables)
    large = 2 * max(saved, default=0) > cache
    return "tiled" if large and (job.each >= 8 or workers is None) else "serial"


def _run_seconds(job: Job, layout: str) -> float:
    """Guess the time of one episode of one run from the bytes that it reads."""
    if hosts_in(job.run.env):  # Python may be slow, so the first block is one episode
        return _LONG_EPISODE_SECONDS
    tasks = [model.task for model in models_in(job.run.env)]
    features = sum(nbytes(task.features) * task.horizon * 3 // 5 for task in tasks)
    read, steps = job.size.state + job.size.plan + features, sum(task.horizon for task in tasks)
    if layout == "wide":
        return read / 1e12
    return max(1e-7, read / 1e10 + (0 if layout == "lanes" else steps * 5e-7))


def _usual_tile(job: Job, layout: str, backend: str) -> int:
    """Return the tile of a layout, which depends only on the shape of a run."""
    if layout == "lanes":
        fitting = _TILE_IN_CACHES * cache_bytes() // (job.size.state or 1)
        # A power of two leaves no core idle with the usual numbers of seeds.
        return max(_vector(job), min(_MOST_LANES, _power_of_two_above(fitting + 1) // 2))
    if layout == "wide" and backend != "cpu":
        return _USUAL_WIDE_TILE
    return 1 if layout == EAGER else _CPU_TILE


def _padding_seconds(job: Job, layout: str, backend: str, together: int) -> float:
    """Guess the time lost by padding each group of runs that go `together` to the usual tile."""
    tile = _usual_tile(job, layout, backend)
    # The padding of a run that prints would print too.
    if job.tailored or job.size.effects or (layout == "wide" and job.count > tile):
        return np.inf
    padding = -together % tile * (job.count // together)
    return padding * job.size.loop.episodes * _run_seconds(job, layout)


def _is_brief(job: Job, layout: str, backend: str) -> bool:
    """Say whether padding the job to the usual tile is quicker than compiling for it."""
    together = job.each if _shares_problem(job, layout, backend) else job.count
    return _padding_seconds(job, layout, backend, together) < _COMPILE_SECONDS


def _shares_problem(job: Job, layout: str, backend: str) -> bool:
    """Say whether each tile should have one problem, which it then reads once for all its runs."""
    enough = {"wide": 4096, "lanes": _usual_tile(job, layout, backend) * 3 // 4}.get(layout, 8)
    if job.each >= min(enough, job.count) or (job.run.simulated and not job.stacked):
        return True
    calls = job.count // job.each * _CALL_SECONDS
    return _padding_seconds(job, layout, backend, job.each) + calls < _UNNOTICED_SECONDS


def choose_tiling(
    job: Job, machine: Machine, layout: str | None, budget: int, chunk_seconds: float
) -> Tiling:
    """Lay out a job. Unless that wastes much time, its seeds and grid do not change the program."""
    size, count, on_cpu = job.size, job.count, machine.backend == "cpu"
    if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        layout = EAGER
    elif layout is None and not on_cpu:
        layout = "wide"
    elif layout is None and not _is_brief(job, layout := _cpu_layout(job, None), "cpu"):
        layout = _cpu_layout(job, machine.threads * machine.devices * machine.workers)
    shared = _shares_problem(job, layout, machine.backend)

    stops = 1 << max(0, (2**13 // size.record).bit_length() - 1)
    if layout in ("wide", EAGER):
        stops = min(stops, _power_of_two_above(job.records))
    # A checkpoint stays on the device until the next has taken its place. On a CPU a call also
    # works on a copy. This is a first guess: the engine asks the compiled program.
    checkpoints = 2 * size.state * job.saved
    copies = 4 * size.state + 3 * size.plan if on_cpu else size.state + checkpoints
    working = copies + 2 * stops * size.record + 2 * size.env * (not shared)
    need = working + 3 * size.output(job.records)
    fixed = 2 * (size.env * shared + nbytes(job.run.observer))
    if budget < need + fixed:
        raise ValueError(
            f"one run needs about {need + fixed:,} bytes of memory and the budget is {budget:,}. "
            f"{job.remedy}"
        )
    devices = 1 if layout == EAGER else min(machine.devices, budget // (need + fixed))
    threads = 1 if layout == EAGER else min(machine.threads, budget // (devices * (need + fixed)))
    hosts = hosts_in(job.run.env)
    # Python environments that share a generator, or remember episodes, must take turns.
    threads = threads if all(host.repeatable for host in hosts) else 1
    memory = budget // (threads * devices)
    room = (memory - fixed) // need
    # A GPU's second thread only keeps it busy while the first copies records to the host.
    workers = machine.workers * devices * (threads if on_cpu else 1)
    whole, threads = job.each if shared else count, threads * machine.workers
    tile = min(room, _usual_tile(job, layout, machine.backend))
    if layout == "serial":  # its padding is skipped
        tile = min(tile, max(1, 2**25 // working), -(-count // devices) if devices > 1 else tile)
    elif hosts:  # threads take turns in Python, so smaller tiles would only make more calls
        tile = balanced(-(-whole // (machine.workers * devices)), min(room, _HOSTED_TILE))
    elif _is_brief(job, layout, machine.backend):
        pass
    elif layout == "lanes":
        lanes = _vector(job)
        vectors = -(-min(whole, -(-count // workers)) // lanes)
        tile = min(room, lanes * balanced(vectors, max(1, tile // lanes)))
    else:
        tile = balanced(-(-whole // workers), min(room, _WIDEST_TILE) if layout == "wide" else tile)

    seconds = _run_seconds(job, layout)
    tiles = int(chunk_seconds / (seconds * tile * size.loop.episodes))
    chunk = tile * devices * max(1, min(tiles, room // tile, count // (8 * threads * tile)))
    if layout == "serial":
        chunk = min(chunk, -(-count // threads))
    sizes = tile, devices, stops, threads, chunk, memory - tile * checkpoints
    return Tiling(layout, machine.backend, shared, *sizes, seconds / devices)
