"""The one way in which a table of runs is carried out, for sweeps, studies and tuning alike.

It cuts the table into chunks of runs and blocks of episodes, and keeps the workers busy with them.
"""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from lsvi_jax.backends.layouts import LAYOUTS
from lsvi_jax.checks import whole_number
from lsvi_jax.models.host import hosting
from lsvi_jax.models.stepping import NO_ACTION, OVERPAID, OVERPAYS, without_causes
from lsvi_jax.progress import say_compiling
from lsvi_jax.results.pieces import Piece
from lsvi_jax.runs.interaction import hosts_in
from lsvi_jax.sweeps.engine import Group
from lsvi_jax.sweeps.identity import library_versions
from lsvi_jax.sweeps.table import RunTable
from lsvi_jax.sweeps.tiling import Job, Machine, choose_tiling
from lsvi_jax.sweeps.workers import Cluster, StaleCodeError, Threads, cluster_failures

_LONGEST_BLOCK = 4.0  # seconds; the last block of a run may take twice that


@dataclasses.dataclass(frozen=True)
class Resources:
    """Where runs are done, and in how much memory: the arguments of `sweep` with these names."""

    max_memory: int | None = None
    client: Any = None
    layout: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, *LAYOUTS):
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {self.layout!r}")
        if self.device not in (None, "cpu", "gpu"):
            raise ValueError(f"device must be 'cpu' or 'gpu', not {self.device!r}")
        if self.max_memory is not None:
            limit = whole_number("max_memory", self.max_memory, high=2**62)
            object.__setattr__(self, "max_memory", limit)


def lay_out(
    table: RunTable,
    machine: Machine,
    layout: str | None,
    budget: int,
    chunk_seconds: float = 0.5,
    saved: bool = False,
) -> tuple[list[Group], np.ndarray]:
    """Return the groups of runs that share a program, and the group of each agent and problem."""
    counts, groups = table.counts(), []
    group_of = np.full(counts.shape, -1)
    for (agent, row), alike in itertools.product(enumerate(counts), table.problems.alike):
        if not (used := alike[row[alike] > 0]).size:
            continue
        first, count = int(used[0]), int(row[used].sum())
        size, stacked = table.footprint(agent, first), table.problems.rows is not None
        run = table.outline(agent, first)
        job = Job(run, size, count, count // len(used), table.records, stacked, saved=saved)
        tiling = choose_tiling(job, machine, layout, budget, chunk_seconds)
        group_of[agent, used] = len(groups)
        groups.append(Group(agent, first, tiling, size.digest))
    return groups, group_of


class Driver:
    """Lays out a table's runs when it is made, and then runs them once."""

    def __init__(self, table: RunTable, resources: Resources, *, saved: bool = False) -> None:
        client, device = resources.client, resources.device
        self._table, self._client, self._saved = table, client, saved
        with cluster_failures(client, saved=saved):
            self.workers = (
                Threads(table, device, saved) if client is None else Cluster(table, client, device)
            )
        machine, seconds = self.workers.machine, self.workers.task_seconds
        self.budget = resources.max_memory or max(1, machine.memory)
        self.groups, self._group_of = lay_out(
            table, machine, resources.layout, self.budget, seconds, saved
        )

    def _chunks(self, pieces: Iterable[Piece]) -> Iterator[tuple[Group, Piece]]:
        for piece in pieces:
            pairs = self._table.pairs(piece.runs)
            for i, group in enumerate(self.groups):
                rows = np.flatnonzero((self._group_of == i).ravel()[pairs])
                rows = rows[np.argsort(pairs[rows], kind="stable")]
                breaks = np.flatnonzero(np.diff(pairs[rows])) + 1 if group.tiling.shared else []
                for part in np.split(rows, breaks):
                    for chunk in group.tiling.cut(part):
                        yield group, piece.rows(chunk)

    def run(
        self,
        pieces: Iterable[Piece],
        accept: Callable[[Piece], None],
        bar: tqdm,
        agents: Collection[int] | None = None,
        ends: np.ndarray | None = None,
    ) -> None:
        """Carry `pieces`, all of these `agents`, to the last episode or to their runs' `ends`.

        Every stage goes to `accept`, which may read an unfinished one's state only if it is
        `saved`. That state is exact, so where blocks are cut never changes a result.
        """
        episodes, workers, waiting = self._table.episodes, self.workers, self._chunks(pieces)
        busy: dict[Any, tuple[Group, Piece]] = {}
        pace = {group: group.tiling.episode_seconds for group in self.groups}  # of one run
        known = set(library_versions().items())

        def end(piece: Piece) -> int:
            return episodes if ends is None else int(ends[piece.runs[0]])

        def submit(group: Group, piece: Piece) -> None:
            seconds = pace[group] * len(piece.runs)
            # A block begins by copying the state, so a costly one runs longer to make up for it.
            block = int(max(1, workers.task_seconds / seconds, min(100, _LONGEST_BLOCK / seconds)))
            until = end(piece) if end(piece) - piece.done <= 2 * block else piece.done + block
            future = workers.submit(group, dataclasses.replace(piece, records={}), until)
            busy[future] = group, piece

        def collect(future: Any) -> None:
            group, old = busy.pop(future)
            try:
                piece, seconds = future.result()
            except StaleCodeError:
                workers.send_code()
                return submit(group, old)
            piece = _explained(piece) if self._table.problems.episodic else piece
            played = len(piece.runs) * (piece.done - old.done)
            pace[group] = seconds / played
            if other := piece.libraries - known:
                _warn_of_versions(other)
                known.update(other)
            if (piece := _extended(old, piece)).done < end(piece):
                submit(group, piece)
            accept(piece)
            bar.update(played)

        with cluster_failures(self._client, saved=self._saved), contextlib.ExitStack() as stack:
            stack.callback(workers.close, busy)
            stack.callback(say_compiling, bar, False)
            # It is left first, so that closing does not wait for Python environments.
            stack.enter_context(hosting(hosts_in(self._table.problems.members)))
            needed = [x for x in self.groups if agents is None or x.agent in agents]
            compiling = workers.compile(needed, self.budget)
            while True:
                say_compiling(bar, bool(compiling))
                slots = min(workers.slots(group.tiling) for group in self.groups)
                while len(busy) < slots and (chunk := next(waiting, None)):
                    submit(*chunk)
                if not busy:
                    return
                finished = workers.wait([*busy, *compiling])
                compiling = [future for future in compiling if not future.done()]
                for future in busy.keys() & finished:
                    collect(future)


def _explained(piece: Piece) -> Piece:
    """Tell why a simulator has failed a run, which its reward shows, and leave NaN there."""
    rewards = piece.records["cumulative_reward"]
    if (rewards == OVERPAID).any():
        raise ValueError(OVERPAYS)
    if not (rewards == NO_ACTION).any():
        return piece
    warnings.warn(
        "a run has failed because the simulator has no available action in a state that it met. "
        "Every state needs one, unless the step into it returns done",
        RuntimeWarning,
        stacklevel=2,
    )
    records = piece.records | {"cumulative_reward": without_causes(rewards)}
    return dataclasses.replace(piece, records=records)


def _warn_of_versions(other: frozenset[tuple[str, str]]) -> None:
    here = library_versions()
    listed = ", ".join(f"{name} {there} (here {here.get(name)})" for name, there in sorted(other))
    warnings.warn(
        f"a Dask worker has {listed}. The result's `versions` lists every version that computed "
        "a run. Install the same ones everywhere",
        RuntimeWarning,
        stacklevel=2,
    )


def _extended(old: Piece, new: Piece) -> Piece:
    earlier = {k: np.concatenate([x, new.records[k]], axis=1) for k, x in old.records.items()}
    libraries = old.libraries | new.libraries
    return dataclasses.replace(new, records=new.records | earlier, libraries=libraries)
