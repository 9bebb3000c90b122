"""Cut a sweep into chunks of runs and blocks of episodes, and keep the workers busy with them."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lsvi_jax.primitives.pytrees import signature
from lsvi_jax.results.pieces import Piece
from lsvi_jax.sweeps.identity import library_versions
from lsvi_jax.sweeps.request import Request
from lsvi_jax.sweeps.tiling import Tiling, choose_tiling
from lsvi_jax.sweeps.workers import Workers

_LONGEST_BLOCK = 4.0  # seconds; the last block of a run may take twice that


class Group(NamedTuple):
    """The runs that share one compilation."""

    members: np.ndarray  # a mask over (agent, model)
    tiling: Tiling


def _pairs(request: Request, runs: np.ndarray) -> np.ndarray:
    """Number each run's (agent, model)."""
    return request.config.position(runs, "agent") * len(request.models) + request.model_of(runs)


def make_groups(request: Request, workers: Workers, layout: str | None, budget: int) -> list[Group]:
    machine, seconds = workers.machine, workers.task_seconds
    alike = defaultdict(list)
    for i in range(len(request.models)):
        alike[signature(request.world(i, solved=False))].append(i)
    shape = len(request.agents), len(request.models)
    each, groups = request.config.runs // (shape[0] * shape[1]), []
    for agent in range(shape[0]):
        for models in alike.values():
            members = np.zeros(shape, bool)
            members[agent, models] = True
            first, count = request.first_run(agent, models[0]), len(models) * each
            tiling = choose_tiling(request, first, count, machine, layout, budget, seconds)
            groups.append(Group(members.ravel(), tiling))
    return groups


def _chunks(
    request: Request, groups: list[Group], pieces: Iterable[Piece]
) -> Iterator[tuple[Tiling, Piece]]:
    for piece in pieces:
        pairs = _pairs(request, piece.runs)
        for members, tiling in groups:
            rows = np.flatnonzero(members[pairs])
            rows = rows[np.argsort(pairs[rows], kind="stable")]
            breaks = np.flatnonzero(np.diff(pairs[rows])) + 1 if tiling.shared else []
            for part in np.split(rows, breaks):
                for chunk in tiling.cut(part):
                    yield tiling, piece.rows(chunk)


def run_to_end(
    request: Request,
    groups: list[Group],
    pieces: Iterable[Piece],
    workers: Workers,
    accept: Callable[[Piece], None],
    count: Callable[[int], Any],
) -> None:
    """Carry `pieces` to the last episode. Every stage goes to `accept`, its episodes to `count`.

    A run's state is exact between blocks, so where they are cut never changes a result.
    """
    episodes, waiting = request.config.episodes, _chunks(request, groups, pieces)
    busy: dict[Any, tuple[Tiling, Piece]] = {}
    pace = {tiling: tiling.episode_seconds for _, tiling in groups}  # of one run
    known = set(library_versions().items())

    def submit(tiling: Tiling, piece: Piece) -> None:
        seconds = pace[tiling] * len(piece.runs)
        # A block begins by copying the state, so a costly one runs longer to make up for it.
        block = int(max(1, workers.task_seconds / seconds, min(100, _LONGEST_BLOCK / seconds)))
        left = episodes - piece.done
        until = episodes if left <= 2 * block else piece.done + block
        busy[workers.submit(tiling, dataclasses.replace(piece, records={}), until)] = tiling, piece

    try:
        while True:
            slots = min(workers.slots(tiling) for tiling in pace)
            while len(busy) < slots and (chunk := next(waiting, None)):
                submit(*chunk)
            if not busy:
                return
            for future in workers.wait(busy):
                (piece, seconds), (tiling, old) = future.result(), busy.pop(future)
                played = len(piece.runs) * (piece.done - old.done)
                # A task that had to compile says little about the next one.
                pace[tiling] = min(seconds / played, 2 * pace[tiling])
                if other := piece.libraries - known:
                    _warn_of_versions(other)
                    known |= other
                piece = _extended(old, piece)
                if piece.done < episodes:
                    submit(tiling, piece)
                accept(piece)
                count(played)
    finally:
        workers.close(busy)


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
