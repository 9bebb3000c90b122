"""Find out whether code computes a directory's stored runs, by playing a few of them again.

This is for when traces cannot be compared. Other rounding sends a run another way now and then,
while an edit does so to many runs, or to all those of some setting.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable

import numpy as np
from jaxtyping import Bool, Int

from lsvi_jax.progress import progress_bar
from lsvi_jax.results.config import Config
from lsvi_jax.results.directory import Directory
from lsvi_jax.results.pieces import Arrays, DamagedPieceError, Piece
from lsvi_jax.sweeps.driver import Driver, Resources
from lsvi_jax.sweeps.table import RunTable

FEW = 8  # runs of an agent; four times as many if only some of them agree
# Rounding alone stays within these shares: of a run's largest total, and of any other array.
_OF_TOTALS, _OF_OTHERS = 3e-6, 1e-3
Differs = Bool[np.ndarray, " runs"]


def is_rounding(differs: Differs, settings: Int[np.ndarray, " runs"]) -> bool:
    """Allow a quarter of the runs to differ, but not all three or more of one setting."""
    played, differing = np.bincount(settings), np.bincount(settings, differs)
    return 4 * differs.sum() <= len(differs) and not ((differing == played) & (played > 2)).any()


def replay(
    table: RunTable,
    resources: Resources,
    progress: bool,
    directory: Directory,
    stored: Config,
    agents: list[str],
) -> dict[str, Differs]:
    """Return those of `agents` whose stored runs `table` does not compute, and which differed."""
    with warnings.catch_warnings(action="ignore"):  # the sweep itself tells of damaged pieces
        survey = directory.survey(stored)

    def in_pieces(runs: np.ndarray) -> Iterable[Piece]:
        return survey.pieces(stored, np.bincount(runs, minlength=stored.runs) > 0, state=True)

    sources = [_Stored(stored, survey.done, in_pieces, resources, progress)]
    finished = directory.finished()
    if finished and (finished.episodes != stored.episodes or not survey.done.any()):
        done = np.full(finished.runs, finished.episodes)
        sources.append(_Stored(finished, done, directory.joined, resources, progress))
    for source in sources:
        length = source.config.episodes
        # The program of the runs to come serves, unless the code reads the number of episodes.
        refused = source.refused(table, max(table.episodes, length), agents)
        if refused and table.episodes > length:
            refused = source.refused(table, length, list(refused))
        if refused:
            return refused
    return {}


@dataclasses.dataclass(frozen=True)
class _Stored:
    config: Config
    done: np.ndarray  # the episodes stored of each run
    read: Callable[[np.ndarray], Iterable[Piece]]
    resources: Resources
    progress: bool

    def refused(self, table: RunTable, episodes: int, agents: list[str]) -> dict[str, Differs]:
        config, seeds, names = self.config, self.config.sizes["seed"], list(self.config.agents)
        # The stored sweep's own table also gives it the layout that it had.
        later = table.recorded[(table.recorded > config.episodes) & (table.recorded <= episodes)]
        table = dataclasses.replace(
            table,
            shape=tuple(config.sizes.values()),
            seed=config.seed_values.reshape(*(1,) * (len(table.shape) - 1), -1),
            episodes=episodes,
            record_at=np.append(config.recorded, later),
            keep=table.keep | {"state"},
        )
        done, first, spare = self.done.reshape(len(names), -1, seeds), [], []
        for i in map(names.index, agents):
            # A large sweep can afford a run of each setting.
            count = max(FEW, min(len(done[i]), np.count_nonzero(done[i]) // 100))
            order = i * done[i].size + _in_turn(done[i])
            first.append(order[:count])
            spare.append(order[count:])
        differs, second = self.differing(table, np.concatenate(first)), []
        for runs, others in zip(first, spare, strict=True):
            odd = [run // seeds for run in runs if differs.get(run)]
            others = others[np.argsort(~np.isin(others // seeds, odd), kind="stable")]
            second.append(others[: 3 * len(runs) * (0 < len(odd) < len(runs))])
        differs |= self.differing(table, np.concatenate(second))
        refused = {}
        for name in agents:
            runs = np.array([x for x in differs if x // done[0].size == names.index(name)], int)
            if not is_rounding(found := np.array([differs[x] for x in runs], bool), runs // seeds):
                refused[name] = found
        return refused

    def differing(self, table: RunTable, runs: np.ndarray) -> dict[int, bool]:
        """Play each run for as long as it is stored, and say whether it came out differently."""
        runs, differs = np.sort(runs), {}

        def accept(piece: Piece) -> None:
            if piece.done < self.done[piece.runs[0]]:
                return
            with contextlib.suppress(DamagedPieceError):  # a shard has replaced its checkpoint
                for old in self.read(piece.runs):
                    for i, run in enumerate(old.runs):
                        new = piece.rows(np.flatnonzero(piece.runs == run))
                        differs[run] = not _agree(self.config, old.rows(np.array([i])), new)

        if len(runs):
            ends, agents = self.done[runs], set(self.config.position(runs, "agent"))
            pieces, total = [Piece(runs[ends == end]) for end in np.unique(ends)], int(ends.sum())
            with progress_bar(self.progress, total=total, unit="episodes", desc="replay") as bar:
                driver = Driver(table, self.resources, saved=True)
                driver.run(pieces, accept, bar, agents, self.done)
        return differs


def _in_turn(done: Int[np.ndarray, "settings seeds"]) -> np.ndarray:
    """Order the stored runs: one of each setting in turn, and the furthest first."""
    seeds = np.argsort(-done, axis=1, kind="stable")[:, : 4 * FEW]
    # Evenly spaced settings could all have one value of some field.
    settings = np.lexsort((np.random.default_rng(0).random(len(done)), -done.max(axis=1)))
    runs = (settings[:, None] * done.shape[1] + seeds[settings]).T.ravel()
    return runs[done.ravel()[runs] > 0]


def _agree(config: Config, old: Piece, new: Piece) -> bool:
    """Compare one run's records and, since its checkpoint may be carried on, its state."""
    paths = {"regret": "regret", "cumulative_reward": "reward"}
    paths = paths if config.totals is None else {k: f"totals.{k}" for k in config.totals}
    # A `Regression` may hold the same data in another order, so only its summaries count.
    ours = tuple(k.removesuffix("ridge") for k in new.state if k.endswith(".ridge"))
    state = {k.replace(".statistics.", "."): x for k, x in old.state.items()}  # format 1's names
    learnt = [
        name
        for name, x in state.items()
        if name.startswith(("agent", "memory", "state")) and name in new.state
        if (x.shape, x.dtype) == (new.state[name].shape, new.state[name].dtype)  # or it has grown
        if not name.startswith(ours) or name.endswith((".episodes", ".log_det", ".roots"))
    ]

    def totals(piece: Piece) -> Arrays:
        found = {k: piece.records[k] for k in paths if k in new.records}
        if old.done not in config.recorded:
            found = {k: np.append(x, piece.state[paths[k]][:, None], 1) for k, x in found.items()}
        return {name: np.moveaxis(x, 1, -1) for name, x in found.items()}

    then, now = totals(old), totals(new)
    # A regret is a difference of values, so its rounding follows the reward.
    peaks = [_sizes(x).reshape(-1, x.shape[-1]).max(axis=0, initial=0) for x in then.values()]
    gap = _OF_TOTALS * np.maximum.accumulate(np.max(peaks or [[0]], axis=0))
    stored, played = old.records | old.finals, new.records | new.finals
    return (
        all(_close(then[k], now[k], gap) for k in then)
        and all(_close(stored[k], played[k]) for k in stored.keys() & played.keys() - then.keys())
        and all(_close(state[k], new.state[k]) for k in learnt)
    )


def _sizes(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), np.abs(x), 0)


def _close(old: np.ndarray, new: np.ndarray, gap: np.ndarray | None = None) -> bool:
    usual = _OF_OTHERS * _sizes(old).max(initial=0) * (old.dtype.kind not in "biu")
    within = usual if gap is None else gap
    return old.shape == new.shape and np.allclose(old, new, rtol=0, atol=within, equal_nan=True)
