"""`sweep`: instances × grid × seeds, in memory or through a directory."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import re
import shutil
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from tqdm import tqdm

from lsvi_jax.checks import Seeds, whole_number
from lsvi_jax.primitives.pytrees import nbytes
from lsvi_jax.progress import own_or_shared_bar
from lsvi_jax.results.config import Config
from lsvi_jax.results.dataset import Collector, open_netcdf
from lsvi_jax.results.directory import Directory, IncompleteSweepError, shard_runs
from lsvi_jax.results.pieces import Piece, join
from lsvi_jax.runs.footprint import unchanging_code
from lsvi_jax.sweeps.driver import Driver, Resources
from lsvi_jax.sweeps.problems import Env, with_defaults_of
from lsvi_jax.sweeps.replay import replay
from lsvi_jax.sweeps.request import Agents, Observe, Request, advise, make_request, names_in
from lsvi_jax.sweeps.tiling import Machine, free_memory
from lsvi_jax.sweeps.workers import Threads, compiling_pool

if TYPE_CHECKING:
    from distributed import Client

Shard = tuple[int, int] | str


@unchanging_code()
def sweep(
    env: Env,
    agent: Agents,
    *,
    episodes: int,
    seeds: Seeds,
    grid: Mapping[str, ArrayLike] | None = None,
    record_at: ArrayLike | None = None,
    keep: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    progress: bool | tqdm = True,
    max_memory: int | None = None,
    client: Client | None = None,
    shard: Shard | None = None,
    layout: str | None = None,
    same_code: bool = False,
    observe: Observe = None,
    device: str | None = None,
) -> xr.Dataset:
    """Run every agent on every instance, grid point and seed.

    Args:
        env: a model or an `Interaction`; a sequence or a stack of equally shaped ones, which adds
            the dimension `instance`; or a function that makes either from named parameters.
        agent: an agent, or a mapping from names to agents, which adds the dimension `agent`.
        episodes: the length of each run.
        seeds: a count (0 … n−1) or a sequence of integers in [0, 2³²).
        grid: values for the agent's traced fields, and for env's parameters or fields. Each adds
            a dimension.
        record_at: the episodes to record, by default about 1,000. The last is always recorded.
        keep: any of "trajectories", "q_values", "snapshots", "weights", "switches" and "state".
        out: a directory for the results. The same call resumes an interrupted sweep there.
        progress: whether to show a progress bar, or a tqdm bar of episodes to add to.
        max_memory: the bytes that runs in progress may take, on each worker of a cluster.
        client: a `dask.distributed.Client` whose workers do the runs.
        shard: (I, N) or "I/N" to do one of N parts into `out`. I may count from 0 or from 1.
            The result is empty until the last share is done.
        layout: "plain", "serial", "lanes", "tiled" or "wide", to override how runs are laid on
            the hardware.
        same_code: declare that the code still computes the runs stored in `out`. Without it, an
            edit is refused, and after an upgrade a few of those runs are replayed to find out.
        observe: a function from an episode to named arrays, which are recorded too, or an
            `Observer`.
        device: "cpu" or "gpu"; by default a GPU if JAX has one.

    Returns:
        `regret` and `cumulative_reward` over (agent?, instance?, *grid, seed, episode),
        `optimal_value`, `failed`, and whatever was kept. An interaction gives its own measures.
    """
    directory = None if out is None else Directory(out)
    stored = directory and directory.stored()
    if stored and "state" in stored.keep:  # or a longer sweep would throw the states away
        keep = ["state", *names_in(keep)]
    with with_defaults_of(stored):
        request = make_request(env, agent, episodes, seeds, grid, record_at, keep, observe)
    resources = Resources(max_memory, client, layout, device)
    config = request.traced
    if out is None and (shard is not None or "state" in config.keep):
        raise ValueError("shard= and keep=['state'] need a directory: pass out=")
    share, owner = _share(config, shard)
    _require_room(request, directory)
    advise(request)
    driver = Driver(request.table, resources, saved=out is not None)
    config = request.solved(config)

    def bar(begun: int) -> contextlib.AbstractContextManager[tqdm]:
        total = len(share) * config.episodes
        return own_or_shared_bar(progress, total=total, unit="episodes", initial=begun)

    if directory is None:
        collector = Collector(config)
        with bar(0) as shown:
            driver.run([Piece(np.arange(config.runs))], collector.accept, shown)
        return _reported(collector.dataset())

    visible = not progress.disable if isinstance(progress, tqdm) else progress
    again = functools.partial(replay, request.table, resources, visible)
    with directory.claimed(config, owner, None if same_code else request.code_at, again) as config:
        survey, wanted = directory.survey(config), np.zeros(config.runs, bool)
        wanted[share.start : share.stop] = True
        begun = int(survey.done[wanted].sum())
        wanted &= survey.done < config.episodes

        def unfinished() -> Iterator[Piece]:
            yield from survey.pieces(config, wanted, state=True)
            yield Piece(np.flatnonzero(wanted & (survey.done == 0)))

        saver = Saver(directory, config, owner, driver.budget)
        try:
            agents = np.flatnonzero(wanted.reshape(len(config.agents), -1).any(axis=1))
            with bar(begun) as shown:
                driver.run(unfinished(), saver.accept, shown, agents)
        finally:
            saver.flush()
        try:
            directory.join(config)
        except IncompleteSweepError as error:
            if shard is None:
                raise
            return xr.Dataset(attrs={"incomplete": str(error)})
    return _reported(open_netcdf(directory.results))


@contextlib.contextmanager
def compiling_ahead(requests: Sequence[Request], resources: Resources) -> Iterator[None]:
    """Compile the programs of sweeps that are to come, on every core, while the body runs."""

    def compile_one(request: Request) -> None:
        with jax.default_device(chosen):  # which JAX keeps for each thread
            driver = Driver(request.table, resources)
        assert isinstance(driver.workers, Threads)
        for group in driver.groups:
            driver.workers.engine(group).compile()

    if resources.client is not None or jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        yield
        return
    chosen = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    pool = compiling_pool(resources.max_memory or Machine.local(device=resources.device).memory)
    try:
        for request in requests:  # a mistake is raised when its own sweep comes
            pool.submit(contextvars.copy_context().run, compile_one, request)
        yield
    finally:
        pool.shutdown(cancel_futures=True)


def _share(config: Config, shard: Shard | None) -> tuple[range, str]:
    """Return the runs to do, and a name for their files."""
    if shard is None:
        return range(config.runs), "all"
    index, count = shard_of(shard)
    return shard_runs(config.runs, index, count), f"shard{index}of{count}"


def shard_of(shard: Shard) -> tuple[int, int]:
    """Return a shard's index, counted from 0, and the number of shards."""
    if isinstance(shard, str) and (match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", shard)):
        shard = int(match[1]), int(match[2])
    if isinstance(shard, str) or np.shape(shard) != (2,):
        raise ValueError(f"shard must look like 0/4 or (0, 4), not {shard!r}")
    count = whole_number("the number of shards", shard[1], high=10**5)
    # Job arrays count from 0 or from 1; this way both cover every share.
    return whole_number("the shard's index", shard[0], 0, count) % count, count


def _require_room(request: Request, directory: Directory | None) -> None:
    config, loops = request.config, [x.loop for row in request.traces().values() for x in row]
    # Every run has room for each array that any run gives.
    records = {k: x for loop in loops for k, x in (loop.of_state | loop.of_episode).items()}
    finals = {k: x for loop in loops for k, x in loop.finals.items()}
    needed = config.runs * (config.records * nbytes(records) + nbytes(finals))
    if directory is None:
        room, place, remedy = free_memory() * 3 // 4, "memory", "Pass out= to use the disk"
    else:
        # The pieces are kept beside the joined file.
        alike = request.table.problems.alike
        counts = [int(row[group].sum()) for row in request.table.counts() for group in alike]
        states = sum(n * nbytes(loop.state) for n, loop in zip(counts, loops, strict=True))
        needed = 2 * needed + states * ("state" in config.keep)
        path = directory.path.absolute()
        room = shutil.disk_usage(next(filter(Path.exists, (path, *path.parents)))).free
        stored = (*directory.pieces.glob("*.npz"), *path.glob("results.nc"))
        room += sum(map(_file_size, stored))
        place, remedy = f"space on the disk of {directory.path}", "Free some"
    if needed > room:
        raise ValueError(
            f"the output needs {needed / 2**30:,.2f} GiB and there are {room / 2**30:,.2f} GiB of "
            f"{place}. {remedy}, record fewer episodes (record_at), keep less or use fewer seeds"
        )


def _file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # another shard has just replaced its checkpoint
        return 0


def _reported(result: xr.Dataset) -> xr.Dataset:
    failed = result["failed"].values
    if failed.any():
        first = zip(result["failed"].dims, np.argwhere(failed)[0], strict=True)
        where = ", ".join(f"{dim}={result[dim].values[i]}" for dim, i in first)
        warnings.warn(
            f"{failed.sum():,} of {failed.size:,} runs met a NaN or an overflow, the first at "
            f"{where}. They are flagged in `failed`, and their curves are NaN from there on. "
            "Look for extreme hyperparameters, rewards or features, a policy whose rows are "
            "not probabilities, or a simulator that pays more than its max_reward",
            RuntimeWarning,
            stacklevel=4,
        )
    return result


SAVE_SECONDS = 10.0
_FILE_BYTES = 2**25


class Saver:
    """Keeps the newest piece of each chunk, and writes those that changed every few seconds."""

    def __init__(self, directory: Directory, config: Config, owner: str, budget: int) -> None:
        self.directory, self.config, self.owner = directory, config, owner
        self.limit = min(_FILE_BYTES, budget // 8)
        # Chunks are known by their first run.
        self.unsaved: dict[int, Piece] = {}
        self.checkpoints: dict[int, Path] = {}
        self.finished_bytes, self.saved_at = 0, time.monotonic()

    def accept(self, piece: Piece) -> None:
        self.unsaved[int(piece.runs[0])] = piece
        if piece.done == self.config.episodes:
            self.finished_bytes += piece.nbytes
        if self.finished_bytes > self.limit or time.monotonic() - self.saved_at > SAVE_SECONDS:
            self.flush()

    def flush(self) -> None:
        batch, self.unsaved, self.finished_bytes = self.unsaved, {}, 0
        outdated = [self.checkpoints.pop(chunk) for chunk in batch if chunk in self.checkpoints]
        finished = defaultdict(list)
        for chunk, piece in sorted(batch.items()):
            if piece.done == self.config.episodes:
                finished[piece.kind].append(piece)
            else:
                self.checkpoints[chunk] = self.directory.save(piece, self.config, self.owner)
        for alike in finished.values():
            self.directory.save(join(alike), self.config, self.owner)
        for path in outdated:
            path.unlink(missing_ok=True)
        self.saved_at = time.monotonic()
